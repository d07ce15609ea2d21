"""Finds the tokens with which a chat template ends an answer, and a turn that calls a tool."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from remotetune.recipes.data.templates.dialect import (
    ANSWER,
    ARGUMENTS,
    NEXT,
    QUESTION,
    RESULT,
    Dialect,
    said,
)
from remotetune.recipes.data.templates.reasoning import Frame


@dataclass(frozen=True)
class EndTokens:
    dialect: Dialect
    frame: Frame
    encode: Callable[[str], list[int]]
    # The model's own end tokens, the tokenizer's, and those that are no ordinary text.
    declared: Collection[int]
    eos: int
    added: Collection[int]

    @cached_property
    def closing(self) -> str:
        """What the template writes after the last answer's text."""
        return self.dialect.probe(*self._exchange).rpartition(ANSWER)[2]

    @cached_property
    def answer(self) -> int:
        closing, between = self.encode(self.closing), self.encode(self._between)
        # Phi ends a whole conversation with one more token, and Inkling its reasoning as its text.
        always = [token for token in closing if token in between and token in self.declared]
        inner = self.encode(self.frame.closer)
        return next(iter(always or self._ends(closing, inner) or self._next_role), self.eos)

    @cached_property
    def call(self) -> int:
        if not self.dialect.takes_calls:
            return self.answer
        count = 2 if self.dialect.takes_several_calls else 1
        messages, last = self.dialect.calling(count), ARGUMENTS[count - 1]
        calls, _, closing = self.dialect.probe(*messages[:2]).rpartition(last)
        tokens = self.encode(closing)
        if known := [token for token in tokens if token == self.answer or token in self.declared]:
            return known[0]
        if self._next_role:
            between = self.dialect.probe(*messages).rpartition(last)[2].partition(RESULT)[0]
            ends = self._ends(self.encode(between.removeprefix(closing).lstrip())[:1])
        else:  # What may come between two calls cannot end the turn.
            inner = self.encode(calls.partition(QUESTION)[2].removeprefix(self.frame.header))
            ends = self._ends(self.encode(closing.rstrip())[-1:], inner)
        return next(iter(ends), self.answer)

    @cached_property
    def _next_role(self) -> list[int]:
        """GLM closes no turn, so its answers end with the token that opens the next."""
        return [] if self.closing.strip() else self._ends(self.encode(self._between.lstrip())[:1])

    @cached_property
    def _between(self) -> str:
        """What it writes from an earlier answer's text to the next question's."""
        text = self.dialect.probe(*self._exchange, said("user", NEXT))
        return text.rpartition(ANSWER)[2].partition(NEXT)[0]

    @property
    def _exchange(self) -> list[dict[str, str]]:
        return [said("user", QUESTION), said("assistant", ANSWER)]

    def _ends(self, tokens: list[int], inner: Collection[int] = ()) -> list[int]:
        ends = set(self.added).difference(inner).union(self.declared)
        return [token for token in tokens if token in ends]
