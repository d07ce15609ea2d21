"""Finds the encoding of the text files that users bring."""

import codecs
import io
import re
from dataclasses import dataclass
from typing import IO

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_LATIN = ("cp1252", "cp1250", "cp1254", "cp1257")
_WINDOWS = (*_LATIN, "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "big5")
_COMMON_SIGNS = "£€°±§©®™…•\u2018\u2019\u201c\u201d\u2013\u2014\xa0"
_CHUNK = 2**20
_SAMPLE = 2**16


@dataclass(frozen=True)
class Encoding:
    name: str
    # Nothing in a file says which of Windows' encodings it has. This is a word as the guess reads.
    guessed_word: str | None = None

    def caution(self, file: str) -> str:
        return f"{file} is not UTF-8, and is read as {self.name}, as in {self.guessed_word!r}."


def detect(file: IO[bytes]) -> Encoding:
    """Reads the whole file. UTF-8 with some damage stays UTF-8, so that the damage can be shown."""
    chunk = file.read(_CHUNK)
    if marked := next((name for mark, name in _MARKS.items() if chunk.startswith(mark)), None):
        return Encoding(marked)
    even, odd = chunk[::2].count(0), chunk[1::2].count(0)
    if 20 * abs(even - odd) > len(chunk):
        return Encoding("utf-16-be" if even > odd else "utf-16-le")
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    sample, valid, invalid = b"", 0, 0
    while chunk:
        if not (text := decoder.decode(chunk)).isascii():
            stray = len(text) - len(text.encode(errors="ignore").decode())
            valid += len(text) - len(text.encode("ascii", "ignore")) - stray
            invalid += stray
            if stray and len(sample) < _SAMPLE:
                sample += b"\n".join(line for line in chunk.splitlines() if not line.isascii())
        chunk = file.read(_CHUNK)
    return _guess(sample, valid, invalid) if invalid > valid else Encoding("utf-8")


def decode(raw: bytes) -> str:
    return raw.decode(detect(io.BytesIO(raw)).name)


def _guess(sample: bytes, valid: int, invalid: int) -> Encoding:
    import chardet

    start = max(0, next(i for i, byte in enumerate(sample) if byte > 127) - 100)
    sample = sample[start : start + _SAMPLE]
    found = chardet.detect(sample, include_encodings=_WINDOWS)["encoding"]
    name = codecs.lookup(found or "utf-8").name
    beyond_ascii = bytes(byte for byte in sample if byte > 127).decode("cp1252", "replace")
    if set(beyond_ascii) <= set(_COMMON_SIGNS):  # With no letter to go by, it is the commonest.
        name = "cp1252"
    word = re.search(r"\w{0,20}[^\x00-\x7f]\S{0,20}", sample.decode(name, "ignore"))
    # Latin letters hardly ever add up to UTF-8 by chance, so such a file mixes the two.
    if name not in _WINDOWS or not word or (name in _LATIN and 50 * valid > invalid):
        return Encoding("utf-8")
    return Encoding(name, word[0])
