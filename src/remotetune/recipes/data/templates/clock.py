"""Fixes the date that a chat template reads with `strftime_now`."""

import datetime
import functools
import string

_FLAGS = "-_0^"
_MACRO = r"""
{%- macro strftime_now(format) -%}
  {%- set pieces = format.replace("%%", "%\0").split("%") -%}
  {{- pieces[0] -}}
  {%- for piece in pieces[1:] -%}
    {%- set end = 2 if piece[:1] in FLAGS else 1 -%}
    {{- FIELDS.get(piece[:end], "%" ~ piece[:end]) ~ piece[end:] -}}
  {%- endfor -%}
{%- endmacro %}
"""


@functools.lru_cache(maxsize=16)
def dated(source: str, date: datetime.date) -> str:
    """With a macro that hides the function. transformers 5.27 lets no function be an argument."""
    codes = [flag + letter for flag in ("", *_FLAGS) for letter in string.ascii_letters]
    fields = {code: date.strftime(f"%{code}") for code in codes} | {"\0": "%"}
    return _MACRO.replace("FLAGS", repr(_FLAGS)).replace("FIELDS", repr(fields)) + source
