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
        self._secrets = {form for secret in secrets for form in (secret, repr(secret)[1:-1])}
        self._longest = max(map(len, self._secrets), default=0)
        self._held = ""

    def mask(self, text: str) -> str:
        shown, position = [], 0
        for start, end in self._spans(text):
            shown += [text[position:start], MASK]
            position = end
        return "".join([*shown, text[position:]])

    def feed(self, text: str, *, final: bool = False) -> str:
        """The text that is safe to show now. An ending that may begin a secret is held back."""
        text = self._held + text
        cut = len(text) if final else self._start_of_unfinished_secret(text)
        self._held = text[cut:]
        return self.mask(text[:cut])

    def _start_of_unfinished_secret(self, text: str) -> int:
        """It may begin inside a whole secret, which then waits with it."""
        for index in range(max(0, len(text) - self._longest), len(text)):
            ending = text[index:]
            if any(one.startswith(ending) and one != ending for one in self._secrets):
                around = (start for start, end in self._spans(text) if start < index < end)
                return next(around, index)
        return len(text)

    def _spans(self, text: str) -> list[tuple[int, int]]:
        """Where the secrets are. Those that overlap count as one."""
        found = []
        for secret in self._secrets:
            start = -1
            while (start := text.find(secret, start + 1)) >= 0:
                found.append((start, start + len(secret)))
        spans: list[tuple[int, int]] = []
        for start, end in sorted(found):
            if spans and start < spans[-1][1]:
                spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
            else:
                spans.append((start, end))
        return spans
