"""Finds a row's images, audio and video. Without them, its text would teach a model to guess."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from remotetune.recipes.data.schemas.cell_values import BadRowError, decoded

_NAMES = {"image": "an image", "audio": "audio", "video": "a video"}
# As TRL, LLaVA, LLaMA-Factory and Ollama name a column, or a key of a message.
_KEYS = {
    spelled(kind + plural): what
    for kind, what in _NAMES.items()
    for plural in ("", "s")
    for spelled in (str.lower, str.title, str.upper)
}
# A URL, a file's name, or its bytes in base64. Such a column may as well hold a caption.
_REFERENCE = re.compile(
    r"(\w+://|data:\w+/)\S+|[A-Za-z0-9+/]{64,}=*"
    r"|.*\.(?i:jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|opus|m4a|mp4|avi|mov|mkv|webm)"
)


def check_no_media(values: Mapping[str, Any], used: Collection[str] = ()) -> None:
    """Of a record or a message. What is `used` is read as text."""
    for name in sorted(_KEYS.keys() & values.keys()):
        if name not in used and _holds_media(decoded(values[name])):
            raise BadRowError(
                f"{name!r} holds {_KEYS[name]}, and only text is tuned; if the text stands alone, "
                f"remove {name!r}"
            )


def is_media(kind: object) -> bool:
    """Of the type of a part of a message, such as `image_url` or `input_audio`."""
    return str(kind).removeprefix("input_").removesuffix("_url") in _NAMES or kind == "input_file"


def not_text(kind: str) -> BadRowError:
    return BadRowError(
        f"a message holds something other than text: {kind[:40]!r}, and only text is tuned"
    )


def _holds_media(cell: object) -> bool:
    if isinstance(cell, str):
        # Bytes that were given in Python are kept as surrogates.
        return bool(_REFERENCE.fullmatch(cell.strip()) or re.search("[\0\udc80-\udcff]", cell))
    if isinstance(cell, list):  # A list of numbers is pixels or samples.
        return any(isinstance(one, int | float) or _holds_media(one) for one in cell)
    return any(cell.values()) if isinstance(cell, dict) else isinstance(cell, bytes) and bool(cell)
