"""Recognises secrets, and takes them out of text."""

import re
from collections.abc import Iterable

MASK = "***"

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|KEY|AUTH)(_|\d|$)"
    r"|(^|_)(PASS|PAT|PWD|DSN)(_|$)",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(
    r"(hf_|sk-|gh[pousr]_|github_pat_|xox[abp]-|AKIA|AIza)\S{8,}"  # a known prefix
    r"|\w+://[^/\s:]*:[^/\s]+@\S+"  # a URL with a password
    r"|(?=.*\d)(?=.*[A-Z])(?=.*[a-z])[A-Za-z\d+=]{32,}"  # a long run of random characters
)
# Masking a shorter value would blot out ordinary words and numbers.
_SHORTEST = 6


def looks_secret(name: str, value: str) -> bool:
    if len(value) < _SHORTEST:
        return False
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.fullmatch(value))


class Masker:
    """Masks secrets in a stream of text, however it is cut into pieces."""

    def __init__(self, secrets: Iterable[str]) -> None:
        # repr() is how a value with a newline or backslash appears in a printed dict.
        forms = {form for secret in secrets for form in (secret, repr(secret)[1:-1])}
        self._secrets = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, self._secrets)))
        self._held = ""

    def mask(self, text: str) -> str:
        return self._pattern.sub(MASK, text) if self._secrets else text

    def feed(self, text: str, *, final: bool = False) -> str:
        """The text that is safe to show now. An ending that may begin a secret is held back."""
        text = self._held + text
        cut = len(text) if final or not self._secrets else self._start_of_unfinished_secret(text)
        self._held = text[cut:]
        return self.mask(text[:cut])

    def _start_of_unfinished_secret(self, text: str) -> int:
        """A whole secret may itself be the start of a longer one."""
        for start in range(max(0, len(text) - len(self._secrets[0])), len(text)):
            ending = text[start:]
            may_go_on = any(one.startswith(ending) and one != ending for one in self._secrets)
            if may_go_on and not self._is_inside_a_secret(text, start):
                return start
        return len(text)

    def _is_inside_a_secret(self, text: str, index: int) -> bool:
        return any(match.start() < index < match.end() for match in self._pattern.finditer(text))
