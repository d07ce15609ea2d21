"""Turns a record of any known shape into a row: a conversation or text, a pair, or a label."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from remotetune.recipes.config.sections import DataConfig, Role, for_a_template
from remotetune.recipes.data.schemas.answer_markers import find_breaks
from remotetune.recipes.data.schemas.cell_values import BadRowError, as_text, decoded
from remotetune.recipes.data.schemas.columns import Columns, spelling
from remotetune.recipes.data.schemas.loss_flags import verdict_of
from remotetune.recipes.data.schemas.messages import (
    REASONING,
    Message,
    as_exchanges,
    as_messages,
    as_stored_in_a_pair,
    as_system,
    holds_messages,
    with_system,
)
from remotetune.recipes.data.schemas.tools import as_tools

_OPENERS = ("system", "user")
_SIDES: tuple[Role, Role] = ("chosen", "rejected")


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
    # With these, what is learned of a text ends at these characters, and not at end tokens.
    stops: tuple[int, ...] = ()
    # These go over `data.chat_template_kwargs`.
    template_kwargs: dict[str, Any] | None = None
    # The characters at which answers give way to another turn, should they have no end token.
    breaks: tuple[int, ...] = ()

    @property
    def weights(self) -> set[float]:
        """Of the turns that are learned."""
        own = {self.messages[index].get("weight", 1) for index in self.answers} or {1}
        return own | self.rejected.weights if self.rejected else own

    @property
    def segments(self) -> list[tuple[str, bool]]:
        """Of a text with `stops`: its pieces, each with whether it is learned."""
        text = self.text or ""
        edges = [0, *itertools.chain(*zip(self.starts, self.stops, strict=True)), len(text)]
        pieces = (text[start:stop] for start, stop in itertools.pairwise(edges))
        return [(piece, bool(number % 2)) for number, piece in enumerate(pieces) if piece]


def question(prompt: str, system: str | None) -> tuple[Message, ...]:
    return tuple(with_system([{"role": "user", "content": prompt}], system))


@dataclass(frozen=True)
class Cells:
    place: str
    values: Mapping[str, Any]
    columns: Columns
    settings: DataConfig

    def row(self) -> Row:
        roles = self.columns.required
        if "label" in roles:
            return Row(self.place, self._text("text"), label=self._label())
        if "chosen" in roles:
            chosen, rejected = self._pair()
            return dataclasses.replace(chosen, rejected=rejected)
        if "text" in roles:
            return self._marked(self._text("text"))
        if "segments" in roles:
            return self._segments()
        if "messages" in roles:
            return self._conversation([], as_messages(self._cell("messages")))
        return self._answered("completion" if "completion" in roles else "output")

    def _segments(self) -> Row:
        """Axolotl's form for text that takes no template."""
        segments = decoded(self._cell("segments"))
        if not isinstance(segments, list) or not all(
            isinstance(one, dict) and {"label", "text"} <= one.keys() for one in segments
        ):
            raise BadRowError("the segments are not a JSON list of objects with label and text")
        text, starts, stops = "", [], []
        for segment in segments:
            piece = as_text(segment["text"])
            if piece and verdict_of(segment["label"], "label"):
                starts.append(len(text))
                stops.append(len(text) + len(piece))
            text += piece
        if not starts:
            raise BadRowError("no segment has a true label, so there is nothing to learn")
        return Row(self.place, text, starts=tuple(starts), stops=tuple(stops))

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
        return Row(self.place, text, starts=starts, breaks=find_breaks(text, starts))

    def _answered(self, role: Role) -> Row:
        asking = self._prompt_role
        assert asking
        if self._is_text(asking) and self._is_text(role) and not self.settings.template:
            why_not = "data.template is false, here or in the adapter's run; set it to true"
            self._check_needs_no_template(why_not, self._system())
            given, source = self._additions(prompt := self._text(asking))
            # Such a prompt ends with its own cue for the answer, which a context must not follow.
            prompt = "\n\n".join(filter(None, [source, prompt, given]))
            return Row(self.place, prompt + self._text(role), starts=(len(prompt),))
        context, learned = self._prompt(asking), self._answer(role)
        if learned[: len(context)] == context:  # The answer's column has the whole conversation.
            learned = learned[len(context) :]
        elif role in _SIDES and context[-1:] == self._answer("chosen"):
            context = context[:-1]  # The prompt's column has the chosen answer too.
        return self._conversation(context, learned)

    def _pair(self) -> Sequence[Row]:
        asking = self._prompt_role
        first, second = map(self._answer, _SIDES)
        is_response = spelling(self.columns.required["rejected"]) == "rejected_response"
        if is_response and not _last_question(second):
            if self._is_text("rejected") and isinstance(self._cell("rejected"), list):
                raise BadRowError("there are several rejected answers; give each a row of its own")
            # ms-swift's rejected answer replaces all that follows the last question.
            second = [*first[: _last_question(first)], *second]
        # Many sets repeat the prompt in both conversations, beside a column that has it too.
        if first[0]["role"] in _OPENERS or not (asking or any(map(self._is_text, _SIDES))):
            unmarked = ([one | {"weight": 0} for one in turns] for turns in (first, second))
            if not (shared := _common(*unmarked)):
                raise BadRowError("the two conversations do not open with the same prompt")
            context = first[:shared]
            if asking and not self._is_text(asking):
                context = _joined(self._prompt(asking), context)
            return [self._conversation(context, turns[shared:]) for turns in (first, second)]
        if asking:
            return [self._answered(side) for side in _SIDES]
        texts = [self._text(side) for side in _SIDES]
        shared = _common(*texts)
        shared -= texts[0][shared - 1 : shared] == " "  # A space is part of the next word's token.
        if shared <= 0 or self._is_text("chosen") != self._is_text("rejected"):
            raise BadRowError(
                "the two texts do not open with the same prompt; if a column has it, name that in "
                "data.columns.prompt"
            )
        self._check_needs_no_template("whole texts take none", as_system(self._cell("system")))
        return [Row(self.place, text, starts=(shared,)) for text in texts]

    def _check_needs_no_template(self, why_not: str, system: str | None) -> None:
        needs = {
            "a system prompt": system,
            "a history": as_exchanges(self._cell("history")),
            "a tool": self._tools(),
        }
        if part := next((name for name, value in needs.items() if value), None):
            raise BadRowError(f"{part} needs the template, and {why_not}")

    def _conversation(self, context: list[Message], learned: list[Message]) -> Row:
        messages = [*context, *learned]
        wanted = set(map(id, learned))
        if self.columns.optional:
            history = self._complete(messages)
            # As LLaMA-Factory and ms-swift mean it. A pair is judged by its last answers alone.
            wanted |= set(map(id, history if "chosen" not in self.columns.required else ()))
        messages = with_system(messages, self._system())
        answers = tuple(
            index
            for index, message in enumerate(messages)
            if index and id(message) in wanted
            if message["role"] == "assistant" and message.get("weight") != 0
        )
        if not answers:
            raise BadRowError("no assistant message follows a prompt, so there is nothing to learn")
        tools, kwargs = self._tools() or None, self._template_kwargs()
        return Row(self.place, None, tuple(messages), answers, tools, template_kwargs=kwargs)

    def _complete(self, messages: list[Message]) -> list[Message]:
        """Adds what the optional columns hold. Returns the messages of the history."""
        asked = next((n for n, one in enumerate(messages) if one["role"] == "user"), None)
        if asked is not None and not self._has_context_as_system:
            more = self._additions("\n".join([one["content"] for one in messages[: asked + 1]]))
            text = "\n\n".join(filter(None, [messages[asked]["content"], *more]))
            messages[asked] = messages[asked] | {"content": text}
        reasoning, last = as_text(self._cell("reasoning")), messages[-1]
        if reasoning.strip() not in last["content"] and last["role"] == "assistant":
            last.setdefault(REASONING, reasoning)
        if "history" not in self.columns.optional:
            return []
        history = as_exchanges(self._cell("history"))
        start = next((n for n, one in enumerate(messages) if one["role"] != "system"), 0)
        if messages[start : start + len(history)] == history:
            return []
        messages[start:start] = history
        return history

    def _additions(self, prompt: str) -> tuple[str, str]:
        """The input and the context, unless they are only what the prompt was made from."""

        def new(text: str, *, always: bool = False) -> str:
            is_new = always or " ".join(text.split()) not in " ".join(prompt.split())
            return text if is_new and text.strip() else ""

        # A short input may occur in its instruction by chance.
        is_instruction = bool((role := self._prompt_role) and self._is_text(role))
        context = as_text(self._cell("context"))
        return new(as_text(self._cell("input")), always=is_instruction), context and new(context)

    @property
    def _has_context_as_system(self) -> bool:
        """Vertex AI's older chat rows call it so, and their messages have an author."""
        first = self._cell("messages")
        return isinstance(first, list) and any("author" in message for message in first)

    def _system(self) -> str | None:
        own = self.columns.optional and as_system(
            self._cell("system") or (self._cell("context") if self._has_context_as_system else None)
        )
        return own or self.settings.system

    def _tools(self) -> list[dict[str, Any]]:
        """OpenAI's pairs have them beside the prompt's messages."""
        prompt = self._cell("prompt")
        beside = prompt.get("tools") if isinstance(prompt, dict) and "messages" in prompt else None
        return as_tools(given) if (given := self._cell("tools") or beside) else []

    def _template_kwargs(self) -> dict[str, Any] | None:
        given = decoded(self._cell("chat_template_kwargs"))
        if given is None or as_text(given).strip() in ("", "null"):
            return None
        if not isinstance(given, dict):
            raise BadRowError("'chat_template_kwargs' is not a JSON object")
        try:
            return for_a_template(given)
        except ValueError as error:
            raise BadRowError(f"'chat_template_kwargs' {error}") from None

    def _label(self) -> str:
        cell = self._cell("label")
        if isinstance(cell, list | dict):
            raise BadRowError(f"{self.columns.required['label']!r} is not one label")
        if isinstance(cell, float) and cell.is_integer():  # As pandas may write a number.
            return str(int(cell))
        return self._text("label").strip()

    @property
    def _prompt_role(self) -> Role | None:
        roles: tuple[Role, Role] = ("prompt", "instruction")
        return next((role for role in roles if role in self.columns.required), None)

    def _prompt(self, role: Role) -> list[Message]:
        return self._messages(role, "user")

    def _answer(self, role: Role) -> list[Message]:
        return self._messages(role, "assistant")

    def _messages(self, role: Role, speaker: str) -> list[Message]:
        if self._is_text(role):
            return [{"role": speaker, "content": self._text(role)}]
        return as_messages(self._cell(role))

    def _cell(self, role: Role) -> object:
        if role in self.columns.required:
            cell = self.values.get(self.columns.required[role])
            return as_stored_in_a_pair(cell) if "chosen" in self.columns.required else cell
        for name in self.columns.optional.get(role, ()):
            cell = self.values.get(name)
            if cell not in (None, "", [], {}) and cell == cell:
                return cell
        return None

    def _is_text(self, role: Role) -> bool:
        return not holds_messages(self._cell(role))

    def _text(self, role: Role) -> str:
        cell = as_text(self._cell(role))
        if not cell.strip():
            raise BadRowError(f"{self.columns.required[role]!r} is missing or empty")
        return cell


def _common(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of what both open with, which leaves each something of its own."""
    most = min(len(first), len(second)) - 1
    return next((index for index in range(most) if first[index] != second[index]), most)


def _joined(prompt: list[Message], context: list[Message]) -> list[Message]:
    is_repeated = prompt[: len(context)] == context or all(one in context for one in prompt)
    return context if is_repeated else [*prompt, *context]


def _last_question(messages: list[Message]) -> int:
    """How many messages there are up to the user's last."""
    return max((n for n, one in enumerate(messages, 1) if one["role"] == "user"), default=0)
