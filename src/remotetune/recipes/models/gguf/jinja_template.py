"""A run's chat template with all else that shaped its prompts written in, for a server to apply."""

import re
from collections.abc import Mapping

from remotetune.recipes.data.templates.dialect import QUESTION, Dialect, said

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})
_CLOCK = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
# llama-server always defines these, where transformers leaves them to the template's defaults.
_SERVERS_OWN = {"enable_thinking": True, "date_string": "today", "datetime": "now"}

_DEFAULT_SYSTEM = """\
{%- if not messages or messages[0]["role"] != "system" -%}
    {%- set messages = [MESSAGE] + messages -%}
{%- elif messages[0]["content"] == "" -%}
    {%- set messages = messages[1:] -%}
{%- endif -%}
"""
_FOLD_SYSTEM = """\
{%- if messages and messages[0]["role"] == "system" -%}
    {%- if messages[1:] and messages[1]["role"] == "user" -%}
        {%- set preface = messages[0]["content"] + "\\n\\n" if messages[0]["content"] else "" -%}
        {%- set first_turn = {"role": "user", "content": preface + messages[1]["content"]} -%}
        {%- set messages = [first_turn] + messages[2:] -%}
    {%- else -%}
        {%- set messages = [{"role": "user", "content": messages[0]["content"]}] + messages[1:] -%}
    {%- endif -%}
{%- endif -%}
"""
_CONTENTS = '{%- for message in messages -%}{{ message["content"] }}{%- endfor -%}'


def for_chat(
    source: str, dialect: Dialect, variables: Mapping[str, object], system: str | None, lead: str
) -> str:
    """`variables` are the special tokens and the run's arguments. `lead` starts every prompt."""
    source = _CLOCK.sub(lambda found: literal(dialect.date.strftime(found[2])), source)
    values = {name: literal(value) for name, value in variables.items() if _names(source, name)}
    unset = [name for name in _SERVERS_OWN if name not in variables and _names(source, name)]
    values |= {name: "not_defined" for name in unset if _changes_prompt(name, dialect)}
    lines = [f"{{%- set {name} = {value} -%}}\n" for name, value in values.items()]
    if system:
        message = literal(dialect.spelled(said("system", system)))
        lines.append(_DEFAULT_SYSTEM.replace("MESSAGE", message))
    if not dialect.takes_system:
        lines.append(_FOLD_SYSTEM)
    # An expression, even an empty one, keeps the blanks with which the template may begin.
    return "".join(lines) + f"{{{{- {literal(lead)} }}}}" + source


def for_text(lead: str) -> str:
    """For a model that continues its prompt."""
    return f"{_FOLD_SYSTEM}{{{{- {literal(lead)} }}}}{_CONTENTS}"


def literal(value: object) -> str:
    """llama.cpp's Jinja has no escapes by number, so other characters stay as they are."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(literal, value)) + "]"
    if value is None or isinstance(value, bool | int | float):
        return repr(value).lower()
    return f'"{str(value).translate(_ESCAPES)}"'


def _names(source: str, variable: str) -> bool:
    return variable.isidentifier() and bool(re.search(rf"\b{variable}\b", source))


def _changes_prompt(name: str, dialect: Dialect) -> bool:
    """If not, a request may still set it, such as to turn thinking off."""
    asked = [said("user", QUESTION)]
    given = dialect.render(asked, None, {name: _SERVERS_OWN[name]}, open_turn=True)
    return given != dialect.render(asked, open_turn=True)
