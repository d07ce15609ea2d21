"""Finds which forms of a message a chat template takes, by rendering probes."""

import contextlib
import datetime
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

from remotetune.errors import ModelError
from remotetune.recipes.data.schemas.messages import REASONING, REASONING_KEYS, Message
from remotetune.recipes.data.templates import clock

# Texts that no template writes by itself.
QUESTION, ANSWER, THOUGHT, NEXT, RESULT = (f"probe{word}text" for word in "QATNR")
ARGUMENTS = ("probefirstargument", "probesecondargument")
_SYSTEMS = ("probefirstsystem", "probesecondsystem")
TOOL_NAME, _DESCRIPTION = "probe_tool", "probedescription"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_FUNCTION = {"name": TOOL_NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}
_TOOL = {"type": "function", "function": _FUNCTION}
_REMEDY = "Name a template for text in model.chat_template."

Tools = list[Any] | None


def said(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def call_id(number: int) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return f"call{number:05}"


class Dialect:
    """Each trait is found when a row first needs it."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any], date: str | None = None) -> None:
        self._tokenizer, self._kwargs = tokenizer, kwargs
        self.date = datetime.date.fromisoformat(date) if date else datetime.date.today()

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        open_turn: bool = False,
    ) -> str:
        """Raises whatever the template does."""
        given = list(map(self.spelled, messages))
        return self._apply(given, tools, open_turn, {**self._kwargs, **(kwargs or {})})

    def spelled(self, message: Message) -> Message:
        """With the keys and types that the template reads."""
        if len(message) == 2 and message["role"] != "tool" and not self.in_parts:
            return message
        spelled = message | self._said(message["role"], message["content"])
        spelled.pop("weight", None)
        if message["role"] == "tool":
            spelled["role"] = self.tool_role or "tool"
        if REASONING in message and self.reasoning_key:
            spelled[self.reasoning_key] = spelled.pop(REASONING)
        if "tool_calls" in message and self._call_form:
            as_text, as_null = self._call_form
            if as_text:
                spelled["tool_calls"] = list(map(_with_json_text, message["tool_calls"]))
            if as_null and not message["content"].strip():
                spelled["content"] = None
        return spelled

    def probe(self, *messages: Message, open_turn: bool = False) -> str:
        """Empty if the template refuses them."""
        tools = self._probe_tools if any("tool_calls" in one for one in messages) else None
        with contextlib.suppress(Exception):
            return self.render(messages, tools, open_turn=open_turn)
        return ""

    def calling(
        self, count: int, content: str = "", arguments: dict[str, Any] | None = None
    ) -> list[Message]:
        """A question, a turn with this many calls, and their results."""
        calls = [_call(number, arguments or {"key": ARGUMENTS[number]}) for number in range(count)]
        results = [said("tool", RESULT, name=TOOL_NAME, tool_call_id=call["id"]) for call in calls]
        return [said("user", QUESTION), said("assistant", content, tool_calls=calls), *results]

    @cached_property
    def in_parts(self) -> bool:
        """Templates for images may read content only as a list of parts."""
        problem = "The model's chat template leaves out an answer's text."
        for in_parts in (False, True):
            pair = (("user", QUESTION), ("assistant", ANSWER))
            messages = [{"role": role, "content": _content(text, in_parts)} for role, text in pair]
            try:
                if _has(self._apply(messages, None, False, self._kwargs), QUESTION, ANSWER):
                    return in_parts
            except Exception as error:  # A template is a program, and raises what it likes.
                if not in_parts:
                    problem = f"The model's chat template refuses a plain exchange: {error}"
        remedy = "Check data.chat_template_kwargs." if self._kwargs else _REMEDY
        raise ModelError(f"{problem}\n  {remedy}")

    @cached_property
    def takes_system(self) -> bool:
        return self._keeps(said("system", _SYSTEMS[0]), said("user", QUESTION))

    @cached_property
    def takes_several_systems(self) -> bool:
        return self._keeps(*(said("system", text) for text in _SYSTEMS), said("user", QUESTION))

    @cached_property
    def takes_later_system(self) -> bool:
        first, second = (said("system", text) for text in _SYSTEMS)
        rest = said("user", QUESTION), said("assistant", ANSWER), second, said("user", NEXT)
        return self._keeps(first, *rest) and self._keeps(*rest)

    @cached_property
    def takes_repeated_user(self) -> bool:
        return self._keeps(said("user", QUESTION), said("user", NEXT))

    @cached_property
    def reasoning_key(self) -> str | None:
        """Some templates show reasoning only before a call, or only when they are to think."""
        answers = [self._said("assistant", ANSWER)]
        if self.takes_calls:
            answers.append(self.spelled(self.calling(1)[1]))
        asked = self._said("user", QUESTION)
        found = (
            key
            for answer in answers
            for key in REASONING_KEYS
            if THOUGHT in self._try([asked, answer | {key: THOUGHT}], enable_thinking=True)
        )
        return next(found, None)

    @cached_property
    def tools_form(self) -> Literal["wrapped", "bare", "tools", "functions"] | None:
        """The last two are keys of the system message, for the tools as JSON text."""
        asked = self._said("user", QUESTION)
        if _has(self._try([asked], [_TOOL]), TOOL_NAME, _DESCRIPTION):
            return "wrapped"
        if _has(self._try([asked], [_FUNCTION]), TOOL_NAME, _DESCRIPTION):
            return "bare"
        system = self._said("system", _SYSTEMS[0])
        keys: tuple[Literal["tools", "functions"], ...] = ("tools", "functions")
        return next(
            (k for k in keys if TOOL_NAME in self._try([system | {k: TOOL_NAME}, asked])), None
        )

    @cached_property
    def needs_whole_tools(self) -> bool:
        """Whether a tool must have a description and parameters."""
        return TOOL_NAME not in self._showing({"name": TOOL_NAME})

    @cached_property
    def needs_a_schema(self) -> bool:
        """Whether a tool's parameters are shown only as the properties of a JSON Schema."""
        function = _FUNCTION | {"parameters": {ARGUMENTS[0]: {"type": "string"}}}
        return ARGUMENTS[0] not in self._showing(function)

    @cached_property
    def answers_unasked(self) -> bool:
        """Whether there is a prompt for a greeting that comes before any question."""
        return bool(self.probe(said("system", _SYSTEMS[0]), open_turn=True))

    @property
    def takes_calls(self) -> bool:
        return self._call_form is not None

    @cached_property
    def takes_several_calls(self) -> bool:
        return _has(self.probe(*self.calling(2)[:2]), *ARGUMENTS)

    @cached_property
    def takes_text_beside_calls(self) -> bool:
        return _has(self.probe(*self.calling(1, ANSWER)[:2]), ANSWER, ARGUMENTS[0])

    def _takes_call_id(self, example: str | None) -> bool:
        asked, turn, result = self.calling(1)
        call = {key: value for key, value in turn["tool_calls"][0].items() if key != "id"}
        del result["tool_call_id"], result["name"]
        if example:
            call["id"] = result["tool_call_id"] = example
        return RESULT in self.probe(asked, turn | {"tool_calls": [call]}, result)

    @cached_property
    def call_ids(self) -> Literal["optional", "any", "ours"]:
        if self._takes_call_id(None) or not self._takes_call_id(call_id(0)):
            return "optional"
        return "any" if self._takes_call_id("call_1") else "ours"

    @cached_property
    def tool_role(self) -> str | None:
        """The role under which the template shows a tool's result."""
        asked, turn, result = self.calling(1)
        turn = turn if self.takes_calls else said("assistant", ANSWER)
        earlier = [self.spelled(asked), self.spelled(turn)]
        found = (
            role
            for role in ("tool", "environment", "ipython", "function")
            if RESULT in self._try([*earlier, result | self._said(role, RESULT)], self._probe_tools)
        )
        return next(found, None)

    @cached_property
    def _call_form(self) -> tuple[bool, bool] | None:
        """Whether arguments go as JSON text, and whether a call with no text needs null for it."""
        arguments = {"key": ARGUMENTS[0]}
        shown = {}
        for as_text, as_null in ((False, False), (False, True), (True, False), (True, True)):
            call = _call(0, json.dumps(arguments) if as_text else arguments)
            turn = self._said("assistant", "") | {"tool_calls": [call]}
            turn |= {"content": None} if as_null else {}
            text = self._try([self._said("user", QUESTION), turn], self._probe_tools)
            if ARGUMENTS[0] in text:
                shown[as_text, as_null] = text
        # A template that expects text prints an object as Python does.
        return min(shown, key=lambda form: repr(arguments) in shown[form], default=None)

    @property
    def _probe_tools(self) -> Tools:
        forms: dict[str | None, Tools] = {"wrapped": [_TOOL], "bare": [_FUNCTION]}
        return forms.get(self.tools_form)

    def _showing(self, function: dict[str, Any]) -> str:
        tool = function if self.tools_form == "bare" else _TOOL | {"function": function}
        return self._try([self._said("user", QUESTION)], [tool])

    def _said(self, role: str, text: str) -> Message:
        return {"role": role, "content": _content(text, self.in_parts)}

    def _keeps(self, *messages: Message) -> bool:
        text = self.probe(*messages, open_turn=True)
        return _has(text, *(message["content"] for message in messages))

    def _try(self, messages: list[Message], tools: Tools = None, **kwargs: Any) -> str:
        with contextlib.suppress(Exception):
            return self._apply(messages, tools, False, {**self._kwargs, **kwargs})
        return ""

    def _apply(
        self, messages: list[Message], tools: Tools, open_turn: bool, kwargs: Mapping[str, Any]
    ) -> str:
        if "strftime_now" in str(self._tokenizer.chat_template):
            source = self._tokenizer.get_chat_template(tools=tools)
            kwargs = {**kwargs, "chat_template": clock.dated(source, self.date)}
        text: str = self._tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=open_turn, **kwargs
        )
        return text


def _content(text: str, in_parts: bool) -> object:
    return [{"type": "text", "text": text}] if in_parts else text


def _call(number: int, arguments: object) -> dict[str, Any]:
    function = {"name": TOOL_NAME, "arguments": arguments}
    return {"id": call_id(number), "type": "function", "function": function}


def _with_json_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def _has(text: str, *pieces: str) -> bool:
    return all(piece in text for piece in pieces)
