"""Asks a chat template for each answer as the model will have to write it."""

from collections.abc import Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from remotetune.errors import DataError, ModelError
from remotetune.recipes.data.messages import Message
from remotetune.recipes.data.shapes import Row

_PLAIN = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' }}{{ '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt }}"
)
_QUESTION = {"role": "user", "content": "a"}
_PLACEHOLDER = "remotetuneplaceholder"
_THINK, _END_THINK = "<think>", "</think>"


def plain_template(*, start_token: bool) -> str:
    """For a base model that has none."""
    return "{{ bos_token }}" * start_token + _PLAIN


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def prompt(self, messages: Sequence[Message], tools: list[Any] | None, place: str) -> str:
        return self._render(messages, tools, place, open_turn=True)

    def turn(self, row: Row, index: int) -> tuple[str, str]:
        """The prompt for the answer at `index`, and that answer with its closing."""
        earlier, message = row.messages[:index], row.messages[index]
        prompt = self.prompt(earlier, row.tools, row.place)
        whole = self._render([*earlier, message], row.tools, row.place)
        if "tool_calls" in message:
            bare = {key: value for key, value in message.items() if key != "tool_calls"}
            if whole == self._render([*earlier, bare], row.tools, row.place):
                raise DataError(
                    f"{row.place} has tool calls, which the model's chat template leaves out.\n"
                    "  Write them into the content, or use a model whose template has tools."
                )
        if whole.startswith(prompt):
            return prompt, whole.removeprefix(prompt)
        return self._realigned(prompt, message, row.place)

    @cached_property
    def closing(self) -> str:
        """What the template writes after an answer."""
        exchange = [_QUESTION, {"role": "assistant", "content": _PLACEHOLDER}]
        remedy = "Name a tokenizer with a template for text in model.tokenizer."
        try:
            whole = self._render(exchange, None, "A plain question and answer")
        except DataError as error:  # No row is to blame.
            raise ModelError(f"{str(error).splitlines()[0]}\n  {remedy}") from None
        _, found, closing = whole.rpartition(_PLACEHOLDER)
        if not found:
            raise ModelError(f"The model's chat template leaves out an answer's text.\n  {remedy}")
        return closing

    def _realigned(self, prompt: str, message: Message, place: str) -> tuple[str, str]:
        """For templates that write a finished turn differently from an open one.

        Some move the system prompt or rewrite earlier turns, so the answer is taken from an
        exchange that has neither. Others open a reasoning block that a finished turn lacks.
        """
        cue = self.prompt([_QUESTION], None, place)
        exchange = self._render([_QUESTION, message], None, place)
        split = len(commonprefix([cue, exchange]))  # noqa: RUF071
        if split < len(cue) and _THINK in cue:
            split = min(split, cue.rindex(_THINK))
        opening, answer = cue[split:], exchange[split:]
        if opening.rstrip() != _THINK:
            return prompt.removesuffix(opening), answer
        if _END_THINK not in answer:
            stripped = _END_THINK in message["content"]
            answer = message["content"] + self.closing if stripped else _END_THINK + answer
        return prompt, answer.removeprefix(_THINK).removeprefix(opening.removeprefix(_THINK))

    def _render(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None,
        place: str,
        *,
        open_turn: bool = False,
    ) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(messages), tools=tools, tokenize=False, add_generation_prompt=open_turn
                )
            )
        except Exception as error:  # A template is a program, and raises what it likes.
            raise DataError(
                f"{place}: the model's chat template refuses it: {error}\n"
                "  Change the roles, their order or data.system to suit the template."
            ) from None
