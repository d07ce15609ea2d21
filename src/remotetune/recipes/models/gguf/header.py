"""Reads the start of a GGUF file, where the gguf package may not be installed."""

import struct
from pathlib import Path
from typing import BinaryIO

_MAGIC = b"GGUF"
# The magic, the version, and the numbers of tensors and keys.
_COUNTS = struct.Struct("<4sIQQ")
_STRING = struct.pack("<I", 8)


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def leading_strings(path: Path) -> dict[str, str]:
    """The metadata up to the first value that is no string."""
    found = {}
    with path.open("rb") as file:
        *_, keys = _COUNTS.unpack(file.read(_COUNTS.size))
        for _ in range(keys):
            key = _string(file)
            if file.read(len(_STRING)) != _STRING:
                break
            found[key] = _string(file)
    return found


def _string(file: BinaryIO) -> str:
    return file.read(int.from_bytes(file.read(8), "little")).decode()
