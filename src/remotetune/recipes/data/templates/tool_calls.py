"""Takes the tool calls out of what a model wrote."""

import json
import re
from collections.abc import Mapping
from typing import Any

from remotetune.recipes.data.limits import is_too_deep
from remotetune.recipes.data.templates.argument_values import JSON, read_literal, typed
from remotetune.recipes.data.templates.call_syntax import CallSyntax, JsonCall, Parameters, Pattern
from remotetune.recipes.data.templates.dialect import Tools
from remotetune.recipes.data.templates.special_tokens import MARK

Call = dict[str, Any]

# A malformed call may be read to the end of the text, so this limit keeps the time linear.
_MAX_FAILURES = 16
# XML's quotes, which a template may put around only those texts that need them.
_CDATA = re.compile(r"(?s)<!\[CDATA\[(.*)\]\]>")
_SPACE = re.compile(r"\s*")


def split_calls(text: str, syntax: CallSyntax, tools: Tools) -> tuple[list[str], list[Call]]:
    """The texts around the calls, among them any call that is malformed, and the calls."""
    reader = _Reader(text, syntax, _schemas(tools))
    if syntax.is_bare:
        calls, end = reader.calls(syntax.opening.match(text, len(text) - len(text.lstrip())))
        is_known = all(call["function"]["name"] in reader.schemas for call in calls)
        return ([], calls) if is_known and not text[end:].strip() else ([text], [])
    texts, calls, done, at = [], [], 0, 0
    while reader.failures < _MAX_FAILURES and (opening := syntax.opening.search(text, at)):
        more, end = reader.calls(opening)
        at = end if more else opening.end()
        if more:
            before = text[done : opening.start()].strip()
            texts.append(before.removeprefix(syntax.lead).removesuffix(syntax.gap))
            calls += more
            done = end
    return [*texts, text[done:]], calls


class _Reader:
    """Its private methods move `_at` past what they read, and raise `ValueError` at a fault."""

    def __init__(self, text: str, syntax: CallSyntax, schemas: Mapping[str, Any]) -> None:
        self._text, self._syntax, self.schemas, self._at = text, syntax, schemas, 0
        self.failures = 0

    def calls(self, head: re.Match[str] | None) -> tuple[list[Call], int]:
        """The whole calls in a row from this opening on, and their end."""
        calls, end, following = [], 0, self._syntax.following
        while head:
            try:
                calls.append(self._call(head))
            except (ValueError, RecursionError):
                self.failures += 1
                return calls, end
            end = self._at
            head = following.match(self._text, end) if following else None
        return calls, self._take(self._syntax.closing).end() if calls else end

    def _call(self, head: re.Match[str]) -> Call:
        self._at, body = head.end(), self._syntax.body
        name, number = (head.groupdict().get(group, "").strip() for group in ("name", "id"))
        if isinstance(body, Parameters):
            arguments = self._parameters(body, self.schemas.get(name, {}))
        else:
            self._take(_SPACE)
            arguments, self._at = JSON.raw_decode(self._text, self._at)
        if isinstance(body, JsonCall):
            name, arguments, number = _unpacked(arguments, body, number)
        elif name not in self.schemas and not re.fullmatch(r"[\w.:/-]+", name):
            raise ValueError("not a name")
        number = self._take(self._syntax.end).groupdict().get("id", number)
        if not isinstance(arguments, dict) or is_too_deep(arguments):
            raise ValueError("not arguments")
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        # NaN is not JSON, and a tokenizer refuses half a surrogate pair.
        encoded = json.dumps(call, ensure_ascii=False, allow_nan=False).replace(MARK, "").encode()
        return ({"id": number} if number else {}) | dict(json.loads(encoded))

    def _parameters(self, form: Parameters, schemas: Mapping[str, Any]) -> dict[str, Any]:
        text, at = self._text, self._at
        arguments: dict[str, Any] = {}
        while True:
            if form.text and (key := form.text.match(text, at)):
                end = form.text_end.search(text, key.end())
                # Where an end tag is missing, the text would run on through the next parameter.
                if not end or (form.tag and form.tag in text[key.end() : end.start()]):
                    raise ValueError("no end")
                value = text[key.end() : end.start()]
                value = value.removeprefix(form.padding[0]).removesuffix(form.padding[1])
                if quoted := _CDATA.fullmatch(value):
                    value = quoted[1]
                elif not form.literal:
                    value = typed(value, schemas.get(key["key"]))
                self._at = end.end()
            elif form.literal and (key := form.literal.match(text, at)):
                value, self._at = read_literal(text, key.end(), form.quote)
                self._take(form.literal_end)
            else:
                return arguments
            arguments[key["key"]] = value
            if not (separator := form.separator.match(text, self._at)):
                return arguments
            at = separator.end()

    def _take(self, pattern: Pattern) -> re.Match[str]:
        if not (found := pattern.match(self._text, self._at)):
            raise ValueError(f"no {pattern.pattern}")
        self._at = found.end()
        return found


def _unpacked(value: object, keys: JsonCall, number: str) -> tuple[str, Any, str]:
    """A call's name, arguments and id. Models confuse the two usual keys for the arguments."""
    rest = dict(value) if isinstance(value, dict) else {}
    key = next((key for key in (keys.arguments, "arguments", "parameters") if key in rest), "")
    name, arguments, number = rest.pop(keys.name, ""), rest.pop(key, {}), rest.pop(keys.id, number)
    if not (name and isinstance(name, str)) or rest.keys() - keys.others:
        raise ValueError("not a call")
    arguments = JSON.decode(arguments) if isinstance(arguments, str) else arguments
    return name, arguments, "" if number is None else str(number)


def _schemas(tools: Tools) -> dict[str, Any]:
    """For each tool by its name, the schema of each parameter."""
    schemas = {}
    for tool in tools or ():
        function = tool.get("function", tool)
        given = function.get("parameters")
        listed = given.get("properties", given) if isinstance(given, dict) else None
        schemas[function.get("name")] = listed if isinstance(listed, dict) else {}
    return schemas
