"""Decodes the text files that users bring."""

import codecs


def decode(raw: bytes) -> str:
    """UTF-8, or UTF-16 with a byte-order mark, which is what PowerShell's `>` writes."""
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return raw.decode("utf-16" if wide else "utf-8-sig")
