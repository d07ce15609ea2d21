"""Asks a chat template for each answer as the model will have to write it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from remotetune.errors import DataError
from remotetune.recipes.data.schemas.messages import REASONING, Message
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.templates import omissions
from remotetune.recipes.data.templates.dialect import QUESTION, Dialect, said
from remotetune.recipes.data.templates.reasoning import END_THINK, THINK, Frame, split_inline
from remotetune.recipes.data.templates.row_adaptation import adapt_row

_PLAIN = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' }}{{ '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt }}"
)
_ASKED = said("user", QUESTION)

# An answer's prompt, what the model has to write after that, and its message.
Turn = tuple[str, str, Message]


def plain_template(*, start_token: bool) -> str:
    """For a base model that has none."""
    return "{{ bos_token }}" * start_token + _PLAIN


class Template:
    """`prompt` and `turns` take a row that `fit` has given."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any], date: str | None = None) -> None:
        self.dialect = Dialect(tokenizer, kwargs, date)

    @cached_property
    def frame(self) -> Frame:
        self.dialect.in_parts  # noqa: B018  Refuses a template that takes no text at all.
        return Frame.of(self.dialect)

    @cached_property
    def cue(self) -> str:
        """What a prompt has after its question."""
        return self.dialect.probe(_ASKED, open_turn=True).rpartition(QUESTION)[2]

    def fit(self, row: Row) -> Row:
        return adapt_row(row, self.dialect, self.frame)

    def prompt(self, row: Row, end: int, checked: int = 0) -> str:
        """For the answer after `end` messages. Answers before `checked` follow the template."""
        earlier = row.messages[:end]
        for message in earlier[checked:]:
            self._refuse(row, omissions.without_a_place(message, self.dialect))
        try:
            text = self._render(row, earlier, open_turn=True)
        except DataError:  # gpt-oss takes text or reasoning beside a call, and not both.
            lighter = [
                _without_reasoning(one) if one["content"] and "tool_calls" in one else one
                for one in earlier
            ]
            text = self._render(row, lighter, open_turn=True)
        self._refuse(row, omissions.missing_tool(text, row.tools))
        for index, message in enumerate(earlier):
            if index >= checked or message["role"] != "assistant":
                self._refuse(row, omissions.missing_from(text, message))
        return text

    def turns(self, row: Row) -> Iterator[Turn]:
        checked = 0
        for index in row.answers:
            message = row.messages[index]
            self._refuse(row, omissions.without_a_place(message, self.dialect))
            prompt = self.prompt(row, index, checked)
            answer = self._as_rendered(row, index, prompt) or self._rebuilt(row, message, prompt)
            yield prompt, answer, message
            checked = index + 1

    def reasons_against_prompt(self, row: Row) -> bool:
        """Whether the first answer with reasoning has a prompt that turns thinking off."""
        index = next((n for n in row.answers if any(_thoughts(row.messages[n]))), None)
        return index is not None and self.frame.is_closed(self.prompt(row, index, index))

    def _as_rendered(self, row: Row, index: int, prompt: str) -> str | None:
        """The template's own rendering, if that continues the prompt and has all of the turn."""
        message = row.messages[index]
        try:
            whole = self._render(row, row.messages[: index + 1])
        except DataError:
            return None
        answer = whole[len(prompt) :]
        if not whole.startswith(prompt) or omissions.missing_from(answer, message):
            return None
        if any(thoughts := _thoughts(message)):
            closer = self.frame.closer.strip()
            block = answer.rpartition(closer)[0].lstrip().removeprefix(self.frame.opener.strip())
            # A template that does not look for reasoning in the text puts an empty block before it.
            is_doubled = answer.count(END_THINK) > message["content"].count(END_THINK) > 0
            if is_doubled or not all(omissions.is_in(block, text) for text in thoughts):
                return None
        return answer

    def _rebuilt(self, row: Row, message: Message, prompt: str) -> str:
        """For templates that write a finished turn differently from an open one.

        Some move the system prompt or rewrite earlier turns, so the turn is taken from an exchange
        that has neither. Many strip reasoning, or prefill it, so that is written here.
        """
        frame = self.frame
        block, text = split_inline(message["content"]) if frame.uses_think_tags else ("", None)
        if REASONING in message:
            block = frame.opener + message[REASONING].strip() + frame.closer + block
        bare = _without_reasoning(message) | ({} if text is None else {"content": text})
        exchange = self._render(Row(row.place, tools=row.tools), [_ASKED, bare])
        turn = exchange.partition(QUESTION)[2].removeprefix(frame.header)
        self._refuse(row, omissions.missing_from(turn, bare))
        return frame.following(prompt, block, turn)

    def _render(self, row: Row, turns: Sequence[Message], *, open_turn: bool = False) -> str:
        try:
            return self.dialect.render(turns, row.tools, row.template_kwargs, open_turn=open_turn)
        except Exception as error:  # A template is a program, and raises what it likes.
            raise _refusal(row, f"refuses it: {error}") from None

    def _refuse(self, row: Row, part: str | None) -> None:
        if part:
            raise _refusal(row, f"leaves out {part}.")


def _refusal(row: Row, cause: str) -> DataError:
    return DataError(
        f"{row.place}: the model's chat template {cause}\n"
        "  Change the row to suit the template, or name another in model.chat_template."
    )


def _thoughts(message: Message) -> tuple[str, str]:
    """An answer's reasoning under its key, and in its text."""
    inline = split_inline(message["content"])[0].replace(THINK, "").replace(END_THINK, "")
    return message.get(REASONING, ""), inline.strip()


def _without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != REASONING}
