"""Brings tools and their calls, however a file spells them, into OpenAI's form."""

import contextlib
import json
from typing import Any

from remotetune.recipes.data.limits import TOO_DEEP, is_too_deep
from remotetune.recipes.data.schemas.cell_values import BadRowError, as_text, decoded, first_of

# Of Vertex AI and Bedrock, which list their tools one level down.
_GROUPS = ("functionDeclarations", "function_declarations", "tools")
_SCHEMAS = ("parameters", "parametersJsonSchema", "inputSchema", "input_schema")
_TYPES = ("OBJECT", "ARRAY", "STRING", "INTEGER", "NUMBER", "BOOLEAN", "NULL")
_ARGUMENTS = ("arguments", "args", "input", "parameters", "params")
_IDS = ("call_id", "id", "toolUseId")


def as_tools(cell: object) -> list[dict[str, Any]]:
    given = _unquoted(cell)
    if not given or not as_text(given).strip():
        return []
    if is_too_deep(given):
        raise BadRowError(TOO_DEEP)
    tools = []
    for tool in map(_unquoted, given if isinstance(given, list) else [given]):
        if not isinstance(tool, dict):
            raise BadRowError("'tools' is not a JSON list of objects")
        if (group := first_of(tool, *_GROUPS)) is not None:
            tools += as_tools(group)
        elif not any(key.endswith(("CallingConfig", "calling_config")) for key in tool):
            tools.append(_tool(tool))
    return tools


def as_calls(cell: object) -> list[dict[str, Any]]:
    given = _unquoted(cell)
    return [_call(_unquoted(call)) for call in (given if isinstance(given, list) else [given])]


def _tool(given: dict[str, Any]) -> dict[str, Any]:
    inner = _unquoted(first_of(given, "function", "toolSpec"))
    function = inner if isinstance(inner, dict) else given
    if "name" not in function:  # A template's built-in tool, such as a browser.
        return given
    described = {}
    for key, value in function.items():
        if key in _SCHEMAS and (schema := _unquoted(value)) is not None:
            is_wrapped = isinstance(schema, dict) and schema.keys() == {"json"}
            described["parameters"] = _lower_types(schema["json"] if is_wrapped else schema)
        elif value is not None and key != "type":
            described[key] = value
    return {"type": "function", "function": described}


def _lower_types(schema: Any) -> Any:
    """Vertex AI writes them in capitals, which JSON Schema does not have."""
    if isinstance(schema, list):
        return list(map(_lower_types, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and value in _TYPES else _lower_types(value)
        for key, value in schema.items()
    }


def _call(call: object) -> dict[str, Any]:
    function = _unquoted(call.get("function", call)) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and function.get("name")):
        raise BadRowError("a tool call is not an object with a name and arguments")
    name, arguments = as_text(function["name"]), _unquoted(first_of(function, *_ARGUMENTS))
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        raise BadRowError(f"the arguments of the call to {name!r} are not valid JSON")
    if arguments is None and any(isinstance(one, dict) and one for one in function.values()):
        raise BadRowError(f"the call to {name!r} has an object, but not under 'arguments'")
    if as_text(arguments).strip() in ("", "null"):
        arguments = {}
    named = {"id": as_text(number)} if (number := first_of(call, *_IDS)) is not None else {}
    return {**named, "type": "function", "function": {"name": name, "arguments": arguments}}


def _unquoted(value: Any) -> Any:
    """JSON text decoded, however often an exporter has encoded it."""
    with contextlib.suppress(ValueError):
        while isinstance(value, str) and value.lstrip().startswith('"'):
            value = json.loads(value)
    return decoded(value)
