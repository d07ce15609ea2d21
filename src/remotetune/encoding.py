"""Finds the encoding of the text files that users bring."""

import io
import itertools
import re
from dataclasses import dataclass
from typing import IO

_UNICODE = ("utf-8", "utf-8-sig", *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "le", "be")))
_LATIN = ("cp1252", "cp1250", "cp1254", "cp1257")
_WINDOWS = (*_LATIN, "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "big5")
_SIGNS = "£€°±§©®™…•\u2018\u2019\u201c\u201d\u2013\u2014\xa0".encode("cp1252")
_LINES_SAMPLED = 100


@dataclass(frozen=True)
class Encoding:
    name: str
    # Nothing in a file says which of Windows' encodings it has. This is a word as the guess reads.
    guessed_word: str | None = None

    def caution(self, file: str) -> str:
        return f"{file} is not UTF-8, and is read as {self.name}, as in {self.guessed_word!r}."


def detect(file: IO[bytes]) -> Encoding:
    """Raises UnicodeError for a file that is only in part UTF-8."""
    import chardet

    # Plain ASCII lines say nothing, and would drown out the others in chardet's statistics.
    # A line of UTF-16 has zeros, but its last one comes after the \n.
    lines = itertools.pairwise(itertools.chain(iter(lambda: file.readline(1024), b""), [b""]))
    telling = (line for line, after in lines if not line.isascii() or 0 in line or 0 in after[:1])
    sample = b"".join(itertools.islice(telling, _LINES_SAMPLED))
    found = chardet.detect(
        sample, include_encodings=_candidates(sample), no_match_encoding=None, compat_names=False
    )
    name = found["encoding"] or "utf-8"  # What then does not decode makes a bad row.
    if name.startswith("utf"):
        return Encoding(name)
    _refuse_damaged_utf8(sample, name)
    word = re.search(r"\w{0,20}[^\x00-\x7f]\S{0,20}", sample.decode(name, "ignore"))
    return Encoding(name, word[0] if word else None)


def decode(raw: bytes) -> str:
    return raw.decode(detect(io.BytesIO(raw)).name)


def _candidates(sample: bytes) -> tuple[str, ...]:
    """With no letter to go by, chardet takes a price list's £ for Polish as often as not."""
    if sample.isascii():
        return _UNICODE
    return _UNICODE + (("cp1252",) if sample.translate(None, _SIGNS).isascii() else _WINDOWS)


def _refuse_damaged_utf8(sample: bytes, guess: str) -> None:
    """One bad byte makes chardet rule UTF-8 out, and its guess would garble every other row."""
    readable = sample.decode("utf-8", "ignore")
    good, bad = len(re.findall(r"[^\x00-\x7f]", readable)), len(sample) - len(readable.encode())
    # Latin letters hardly ever add up to UTF-8 by chance, but those of other scripts do.
    if good and good * (50 if guess in _LATIN else 1) >= bad:
        raise UnicodeError("part of it is UTF-8, and part is damaged or in another encoding")
