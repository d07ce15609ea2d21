"""Recognises a token by its form alone."""

import re

# How each kind begins, and what follows. A search is quick only for text that begins literally.
_KINDS = {
    "hf_": r"(?:[A-Za-z0-9]{30,}|oauth_[\w.-]{30,})",
    "api_org_": r"[A-Za-z]{34}",
    "sk-": r"(?:(?:proj|ant|svcacct|admin|or-v1)-[\w-]{32,}|[A-Za-z0-9]{32,})",
    "sk_live_": r"[A-Za-z0-9]{24,}",
    "gh": r"[pousr]_[A-Za-z0-9]{36,}",
    "github_pat_": r"[A-Za-z0-9]{22}_[A-Za-z0-9]{50,}",
    "glpat-": r"[\w-]{20,}",
    "gsk_": r"[A-Za-z0-9]{48,}",
    "AKIA": r"[A-Z0-9]{16}(?![A-Za-z0-9+/])",
    "AIza": r"[\w-]{35}(?![\w+/-])",
    "GOCSPX-": r"[\w-]{28}",
    "ya29.": r"[\w.-]{50,}",
    "xox": r"[abeprs]-\d{8,}-[A-Za-z0-9-]{16,}",
    "pypi-AgE": r"[\w-]{50,}",
    "npm_": r"[A-Za-z0-9]{36,}",
    "dckr_pat_": r"[\w-]{27,}",
    "KGAT_": r"[0-9a-f]{32}",
    "wandb": r"(?:_v1_\w{60,}|(?:_api_key|\.login)[^\n]{1,12}?\b[0-9a-f]{40}\b)",
    "WANDB_API_KEY": r"[^\n]{1,12}?\b[0-9a-f]{40}\b",
}
_NO_EXAMPLE = r"(?![\w-]{0,40}(?:x{8}|X{8}|0{12}|EXAMPLE))"
# A password has a digit and a letter, is no template, and opens more than a made-up or local host.
_LOGIN = (
    r"://[\w.%+@-]{0,64}:(?!(?i:password|secret|pass|test)\d*@)(?=[^@]{0,200}\d)"
    r"(?=[^@]{0,200}[A-Za-z])(?!\$|%[(\w]\w*[)%]\w?@)[\w.%+=!~^&$-]{8,200}@"
    r"(?!localhost\b|127\.0\.0\.1|example\.(?:com|org|net)\b)[\w.-]+"
)


def _form(start: str, rest: str) -> str:
    start = re.escape(start)
    # In JSON or a repr, the n of a newline may come just before.
    return rf"{start}(?:(?<![A-Za-z0-9]{start})|(?<=\\[nt]{start})){_NO_EXAMPLE}{rest}"


FORMS = (*(_form(start, rest) for start, rest in _KINDS.items()), _LOGIN)
TOKEN = re.compile("|".join(FORMS), re.ASCII)
