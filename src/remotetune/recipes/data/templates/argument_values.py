"""Reads the value of a tool call's argument. A malformed one raises `ValueError`."""

import ast
import contextlib
import json
import re
from typing import Any

# Models write line breaks into strings as they are.
JSON = json.JSONDecoder(strict=False)

_TOKEN = r"""(?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|[][{}(),:]"""
_WORDS = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]"}
_SCALAR = re.compile(r"\s*+([-+.\w]++)")
# What Python would refuse or warn of in a string: a control character, or an unknown escape.
_UNESCAPED = re.compile(r"""(\\[\\'"abfnrtvxuU])|[\\\n\r\0]""")
_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def read_literal(text: str, at: int = 0, quote: str = "") -> tuple[Any, int]:
    """The value that starts there, and its end.

    Templates mix JSON with Python's literals. Gemma 4 has bare keys, and a token as its `quote`.
    """
    if scalar := _SCALAR.match(text, at):
        return JSON.decode(_WORDS.get(scalar[1], scalar[1])), scalar.end()
    tag = re.escape(quote) or "(?!)"
    token = re.compile(
        rf"(?s)\s*+({tag}(?P<raw>.*?){tag}|{_TOKEN}|(?P<key>[^][{{}},:<]{{1,256}}+)(?=:)|[-+.\w]++)"
        if quote
        else rf"(?s)\s*+({_TOKEN}|[-+.\w]++)"
    )
    pieces, depth = [], 0
    while found := token.match(text, at):
        at, piece = found.end(), _WORDS.get(found[1], found[1])
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if found["string"]:
            piece = json.dumps(_unescaped(piece))
        elif quote and (found["key"] or found["raw"] is not None):
            piece = json.dumps(found["key"] or found["raw"])
        pieces.append(piece)
        if depth <= 0:
            break
    return JSON.decode(" ".join(pieces)), at


def typed(text: str, schema: object) -> Any:
    """For a template that writes the string "2" as it writes the number."""
    allowed = _allowed(schema)
    with contextlib.suppress(ValueError, RecursionError):
        value, end = read_literal(text)
        json.dumps(value, allow_nan=False)  # "NaN" and "1e999" can only have been text.
        fits = "string" not in allowed or allowed & _TYPES.get(type(value), set())
        if fits and not isinstance(value, str) and not text[end:].strip():
            return value
    return text


def _unescaped(string: str) -> str:
    with contextlib.suppress(ValueError):
        return str(JSON.decode(string))
    try:
        return str(ast.literal_eval(_UNESCAPED.sub(lambda m: m[1] or repr(m[0])[1:-1], string)))
    except SyntaxError as error:
        raise ValueError(error.msg) from None


def _allowed(schema: object) -> set[str]:
    """The names of its types. xLAM writes them as "str, optional"."""
    if not isinstance(schema, dict):
        return set()
    names = set(re.findall(r"[\w\[\]]+", re.sub(r"^\[|\]$", "", str(schema.get("type", "")))))
    lists = {key: value for key, value in schema.items() if isinstance(value, list)}
    for option in (*lists.get("anyOf", ()), *lists.get("oneOf", ())):
        names |= _allowed(option)
    for value in lists.get("enum", ()):
        names |= _TYPES.get(type(value), {"string"})
    return {"string" if name == "str" else name for name in names}
