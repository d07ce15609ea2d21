"""A row, and the reading of a record's cells as text and conversations, which all tasks share."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from remotetune.recipes.config.sections import DataConfig, Role, for_a_template
from remotetune.recipes.data.schemas.cell_values import BadRowError, as_text, decoded
from remotetune.recipes.data.schemas.media import check_no_media, is_media, not_text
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

SIDES: tuple[Role, Role] = ("chosen", "rejected")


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
    # Kept only if asked for: the whole record as JSON, and whether it has its prompt as text.
    record: str | None = None
    asks_in_text: bool = False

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


def asking_in_text(place: str, prompt: str) -> Row:
    return Row(place, messages=question(prompt, None), asks_in_text=True)


@dataclass(frozen=True)
class Columns:
    """The column of each role that makes a row, and those in which each other role may be."""

    required: dict[Role, str]
    optional: dict[Role, list[str]]


@dataclass(frozen=True)
class Cells:
    place: str
    values: Mapping[str, Any]
    columns: Columns
    settings: DataConfig

    def __post_init__(self) -> None:
        check_no_media(self.values, self.columns.required.values())

    def answered(self, role: Role) -> Row:
        """The prompt, with the answer in this role's column."""
        asking = self.prompt_role
        assert asking
        if self.is_text(asking) and self.is_text(role) and not self.settings.template:
            return self.continued(asking, self.text(role))
        context, learned = self.prompt(asking), self.answer(role)
        if learned[: len(context)] == context:  # The answer's column has the whole conversation.
            learned = learned[len(context) :]
        elif role in SIDES and context[-1:] == self.answer("chosen"):
            context = context[:-1]  # The prompt's column has the chosen answer too.
        return self.conversation(context, learned)

    def continued(self, asking: Role, answer: str) -> Row:
        """The text prompt in this role's column and an answer, joined with no template."""
        why_not = "data.template is false, here or in the adapter's run; set it to true"
        self.check_needs_no_template(why_not, self._system())
        given, source = self._additions(prompt := self.text(asking))
        # Such a prompt ends with its own cue for the answer, which a context must not follow.
        prompt = "\n\n".join(filter(None, [source, prompt, given]))
        return Row(self.place, prompt + answer, starts=(len(prompt),))

    def check_needs_no_template(self, why_not: str, system: str | None) -> None:
        needs = {
            "a system prompt": system,
            "a history": as_exchanges(self.cell("history")),
            "a tool": self._tools(),
        }
        if part := next((name for name, value in needs.items() if value), None):
            raise BadRowError(f"{part} needs the template, and {why_not}")

    def conversation(self, context: list[Message], learned: list[Message]) -> Row:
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
        reasoning, last = as_text(self.cell("reasoning")), messages[-1]
        if reasoning.strip() not in last["content"] and last["role"] == "assistant":
            last.setdefault(REASONING, reasoning)
        if "history" not in self.columns.optional:
            return []
        history = as_exchanges(self.cell("history"))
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
        context = as_text(self.cell("context"))
        return new(as_text(self.cell("input")), always=self.asks_in_text), context and new(context)

    @property
    def _has_context_as_system(self) -> bool:
        """Vertex AI's older chat rows call it so, and their messages have an author."""
        first = self.cell("messages")
        return isinstance(first, list) and any("author" in message for message in first)

    def _system(self) -> str | None:
        own = self.columns.optional and as_system(
            self.cell("system") or (self.cell("context") if self._has_context_as_system else None)
        )
        return own or self.settings.system

    def _tools(self) -> list[dict[str, Any]]:
        """OpenAI's pairs have them beside the prompt's messages."""
        prompt = self.cell("prompt")
        beside = prompt.get("tools") if isinstance(prompt, dict) and "messages" in prompt else None
        return as_tools(given) if (given := self.cell("tools") or beside) else []

    def _template_kwargs(self) -> dict[str, Any] | None:
        given = decoded(self.cell("chat_template_kwargs"))
        if given is None or as_text(given).strip() in ("", "null"):
            return None
        if not isinstance(given, dict):
            raise BadRowError("'chat_template_kwargs' is not a JSON object")
        try:
            return for_a_template(given)
        except ValueError as error:
            raise BadRowError(f"'chat_template_kwargs' {error}") from None

    @property
    def asks_in_text(self) -> bool:
        """Whether the file has the prompt as text, and not as messages."""
        return bool((role := self.prompt_role) and self.is_text(role))

    @property
    def prompt_role(self) -> Role | None:
        roles: tuple[Role, Role] = ("prompt", "instruction")
        return next((role for role in roles if role in self.columns.required), None)

    def prompt(self, role: Role) -> list[Message]:
        if isinstance(parts := self.cell(role), list):  # Without a role, it would be read as JSON.
            for part in parts:
                if isinstance(part, dict) and is_media(part.get("type")):
                    raise not_text(part["type"])
        return self._messages(role, "user")

    def answer(self, role: Role) -> list[Message]:
        return self._messages(role, "assistant")

    def _messages(self, role: Role, speaker: str) -> list[Message]:
        if self.is_text(role):
            return [{"role": speaker, "content": self.text(role)}]
        return as_messages(self.cell(role))

    def cell(self, role: Role) -> object:
        if role in self.columns.required:
            cell = self.values.get(self.columns.required[role])
            return as_stored_in_a_pair(cell) if "chosen" in self.columns.required else cell
        for name in self.columns.optional.get(role, ()):
            cell = self.values.get(name)
            if cell not in (None, "", [], {}) and cell == cell:
                return cell
        return None

    def is_text(self, role: Role) -> bool:
        return not holds_messages(self.cell(role))

    def text(self, role: Role) -> str:
        cell = as_text(self.cell(role))
        if not cell.strip():
            raise BadRowError(f"{self.columns.required[role]!r} is missing or empty")
        return cell
