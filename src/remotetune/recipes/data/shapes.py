"""Turns a record of any known shape into a row: a conversation or text, a pair, or a label."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from remotetune.recipes.data.messages import (
    BadRowError,
    Message,
    as_exchanges,
    as_messages,
    as_text,
    decoded,
    holds_messages,
    with_system,
)
from remotetune.recipes.sections import DataConfig, Role


@dataclass(frozen=True)
class Row:
    """Either `text` or `messages`.

    Of messages, those at `answers` are learned. Text is learned whole, or from the characters at
    `starts`, or it has a `label`. A preference pair is its chosen row, which holds the `rejected`.
    """

    place: str
    text: str | None = None
    messages: tuple[Message, ...] = ()
    answers: tuple[int, ...] = ()
    tools: list[Any] | None = None
    starts: tuple[int, ...] = ()
    rejected: "Row | None" = None
    label: str | None = None


def question(prompt: str, system: str | None) -> tuple[Message, ...]:
    return tuple(with_system([{"role": "user", "content": prompt}], system))


@dataclass(frozen=True)
class Cells:
    place: str
    values: Mapping[str, Any]
    columns: Mapping[Role, str]
    settings: DataConfig
    tools: object
    history: object

    def row(self) -> Row:
        if "label" in self.columns:
            return Row(self.place, self._text("text"), label=self._label())
        if "chosen" in self.columns:
            chosen, rejected = self._pair()
            return dataclasses.replace(chosen, rejected=rejected)
        if "text" in self.columns:
            return self._marked(self._text("text"))
        if "messages" in self.columns:
            return self._conversation([], as_messages(self._cell("messages")))
        return self._answered("completion" if "completion" in self.columns else "output")

    def _marked(self, text: str) -> Row:
        if not (marker := self.settings.answer_marker):
            return Row(self.place, text)
        starts = tuple(found.end() for found in re.finditer(re.escape(marker), text))
        if not starts:
            # A shell passes \n on as two characters.
            escaped = "\\n" in marker and marker.replace("\\n", "\n") in text
            hint = ", which has a backslash and an n where the text has a line break" * escaped
            raise BadRowError(f"the text lacks the answer marker {marker!r}{hint}")
        if not text[starts[-1] :].strip():
            raise BadRowError("nothing follows the answer marker")
        return Row(self.place, text, starts=starts)

    def _answered(self, role: Role) -> Row:
        asking = self._prompt_role
        assert asking
        if self._is_text(asking) and self._is_text(role) and not self.settings.template:
            if self._text("system", required=False) or self.settings.system:
                raise BadRowError("a system prompt needs the template, and data.template is false")
            if len(self._prompt(asking)) > 1:
                raise BadRowError("a history needs the template, and data.template is false")
            prompt = self._prompt_text(asking)
            return Row(self.place, prompt + self._text(role), starts=(len(prompt),))
        answer = [{"role": "assistant", "content": self._text(role)}]
        learned = answer if self._is_text(role) else as_messages(self._cell(role))
        return self._conversation(self._prompt(asking), learned)

    def _pair(self) -> Sequence[Row]:
        sides: tuple[Role, Role] = ("chosen", "rejected")
        asking = self._prompt_role
        if not any(map(self._is_text, sides)):
            first, second = (as_messages(self._cell(side)) for side in sides)
            # Many sets repeat the prompt in both conversations, beside a column that has it too.
            if not asking or first[0]["role"] in ("system", "user"):
                if not (shared := _common(first, second)):
                    raise BadRowError("the two conversations do not open with the same prompt")
                context = first[:shared]
                if asking and not self._is_text(asking):
                    context = _joined(self._prompt(asking), context)
                return [self._conversation(context, turns[shared:]) for turns in (first, second)]
        if asking:
            return [self._answered(side) for side in sides]
        texts = [self._text(side) for side in sides]
        shared = _common(*texts)
        shared -= texts[0][shared - 1 : shared] == " "  # A space is part of the next word's token.
        if shared <= 0 or self._is_text("chosen") != self._is_text("rejected"):
            raise BadRowError(
                "the two texts do not open with the same prompt; if a column has it, name that in "
                "data.columns.prompt"
            )
        return [Row(self.place, text, starts=(shared,)) for text in texts]

    def _conversation(self, context: list[Message], learned: list[Message]) -> Row:
        system = self._text("system", required=False) or self.settings.system
        messages = with_system([*context, *learned], system)
        answers = tuple(
            index
            for index in range(max(1, len(messages) - len(learned)), len(messages))
            if messages[index]["role"] == "assistant" and messages[index].get("weight") != 0
        )
        if not answers:
            raise BadRowError("no assistant message follows a prompt, so there is nothing to learn")
        tools = decoded(self.tools) or None
        if not isinstance(tools, list | None):
            raise BadRowError("'tools' is not a JSON list")
        return Row(self.place, None, tuple(messages), answers, tools)

    def _label(self) -> str:
        cell = self._cell("label")
        if isinstance(cell, list | dict):
            raise BadRowError(f"{self.columns['label']!r} is not one label")
        if isinstance(cell, float) and cell.is_integer():  # As pandas may write a number.
            return str(int(cell))
        return self._text("label").strip()

    @property
    def _prompt_role(self) -> Role | None:
        roles: tuple[Role, Role] = ("prompt", "instruction")
        return next((role for role in roles if role in self.columns), None)

    def _prompt(self, role: Role) -> list[Message]:
        if not self._is_text(role):
            return as_messages(self._cell(role))
        earlier = as_exchanges(self.history) if role == "instruction" else []
        return [*earlier, {"role": "user", "content": self._prompt_text(role)}]

    def _prompt_text(self, role: Role) -> str:
        extra = self._text("input", required=False)
        return self._text(role) + (f"\n\n{extra}" if extra.strip() else "")

    def _cell(self, role: Role) -> object:
        return self.values.get(self.columns[role]) if role in self.columns else None

    def _is_text(self, role: Role) -> bool:
        return not holds_messages(self._cell(role))

    def _text(self, role: Role, *, required: bool = True) -> str:
        cell = as_text(self._cell(role))
        if required and not cell.strip():
            raise BadRowError(f"{self.columns[role]!r} is missing or empty")
        return cell


def _common(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of what both open with, which leaves each something of its own."""
    most = min(len(first), len(second)) - 1
    return next((index for index in range(most) if first[index] != second[index]), most)


def _joined(prompt: list[Message], context: list[Message]) -> list[Message]:
    return context if all(message in context for message in prompt) else [*prompt, *context]
