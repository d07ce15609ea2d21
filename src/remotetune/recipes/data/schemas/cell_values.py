"""A cell's value as text, or as the list or object that its text spells."""

import ast
import contextlib
import json
import re

from remotetune.recipes.data.limits import LONGEST_ROW, TOO_LONG


class BadRowError(Exception):
    """One row's problem. They are collected into a `DataError`."""


def as_text(cell: object) -> str:
    if isinstance(cell, str):
        text = cell
    elif cell is None or cell != cell:  # pandas writes NaN for an empty cell.
        return ""
    elif isinstance(cell, bytes):
        text = cell.decode(errors="surrogateescape")
    elif cell and isinstance(cell, list) and all(map(_is_text_part, cell)):
        text = "".join(part["text"] for part in cell)
    elif isinstance(cell, list | dict | bool):
        text = json.dumps(cell, ensure_ascii=False, default=str)
    else:
        text = str(cell)
    if len(text) > LONGEST_ROW:
        raise BadRowError(TOO_LONG)
    return text


def encoded(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        if 0x80 <= (byte := ord(text[error.start]) - 0xDC00) <= 0xFF:  # How readers keep one.
            raise BadRowError(
                f"the byte 0x{byte:X} is not in the encoding of the rest of the file; save it as "
                "UTF-8, or set data.encoding"
            ) from None
        raise BadRowError("the text holds half of a surrogate pair, such as a cut emoji") from None


def decoded(cell: object) -> object:
    """A list or object that is stored as text, as in a CSV cell. Anything else stays."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
        if cell.lstrip().startswith(("{'", "[{'", "[['", "[('")):  # As pandas writes them to CSV.
            with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
                return ast.literal_eval(cell.lstrip())
    return cell


def normalized(column: str) -> str:
    """A header without its case, and without the spaces that cannot be seen."""
    return "_".join(re.sub("[\ufeff\u200b]", "", column).casefold().split())


def first_of(values: dict[str, object], *keys: str) -> object:
    """The value under whichever of these keys has one."""
    return next((values[key] for key in keys if values.get(key) is not None), None)


def _is_text_part(one: object) -> bool:
    return isinstance(one, dict) and one.get("type") == "text" and isinstance(one.get("text"), str)
