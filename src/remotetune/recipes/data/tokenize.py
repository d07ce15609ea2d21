"""Turns rows into tokens through the model's chat template, and marks those to be learned."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

from remotetune.errors import ModelError
from remotetune.recipes.data.messages import Message
from remotetune.recipes.data.rows import Row
from remotetune.recipes.data.template import Template, plain_template


@dataclass(frozen=True)
class Tokens:
    """A run of tokens that ends with a learned one. The first is never learned."""

    ids: npt.NDArray[np.int32]
    learned: npt.NDArray[np.bool_]


@dataclass(frozen=True)
class Example:
    """A row as the model sees it: one run, or one per answer if the template rewrites history."""

    runs: tuple[Tokens, ...]
    truncated: bool

    @property
    def tokens(self) -> int:
        return sum(len(run.ids) for run in self.runs)

    @property
    def labels(self) -> int:
        return sum(int(run.learned.sum()) for run in self.runs)


class Codec:
    def __init__(
        self,
        tokenizer: Any,
        *,
        end_tokens: Iterable[int],
        max_length: int,
        context: int,
        embeddings: int,
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise ModelError(
                "The tokenizer has no end token.\n  Use a causal language model's tokenizer."
            )
        self.tokenizer = tokenizer
        # The most positions that the model has, and the most tokens that are kept of a row.
        self.context = context
        self.max_length = min(max_length, context)
        self._embeddings = embeddings
        self._declared_ends = {*end_tokens, tokenizer.eos_token_id}
        self._adds_start = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        self.has_own_template = bool(tokenizer.chat_template)
        if not self.has_own_template:
            tokenizer.chat_template = plain_template(start_token=self._adds_start)
        self._template = Template(tokenizer)

    @property
    def end_tokens(self) -> list[int]:
        """Where an answer stops: the model's own end tokens, and the one that we teach."""
        return sorted({*self._declared_ends, self._turn_end})

    def example(self, row: Row) -> Example:
        if row.text is not None:
            ids = self.text_prompt(row.text)
            if not self._declared_ends.intersection(self._ids(row.text.rstrip())[-1:]):
                ids.append(self.tokenizer.eos_token_id)
            runs = [(ids, [False] + [True] * (len(ids) - 1))]
        else:
            runs = self._conversation(row)
        kept = (self._cut(ids, learned) for ids, learned in runs)
        truncated = any(len(ids) > self.max_length for ids, _ in runs)
        return Example(tuple(run for run in kept if run), truncated)

    def chat_prompt(self, messages: Sequence[Message], tools: list[Any] | None = None) -> list[int]:
        return self._ids(self._template.prompt(messages, tools, "A prompt"))

    def text_prompt(self, text: str) -> list[int]:
        ids, start = self._ids(text), self.tokenizer.bos_token_id
        return [start, *ids] if self._adds_start and ids[:1] != [start] else ids

    def answer(self, ids: Sequence[int]) -> str:
        """The text of generated tokens, up to the first end token."""
        ends = self.end_tokens
        length = next((index for index, token in enumerate(ids) if token in ends), len(ids))
        return str(self.tokenizer.decode(ids[:length], skip_special_tokens=True))

    def _conversation(self, row: Row) -> list[tuple[list[int], list[bool]]]:
        """Each answer after exactly the prompt that the model would be given for it."""
        runs: list[tuple[list[int], list[bool]]] = []
        for index in row.answers:
            prompt, answer = self._template.turn(row, index)
            ids = self._ids(prompt + answer)
            # A token that straddles the prompt's end belongs to the answer.
            start = max(1, shared_length(self._ids(prompt), ids))
            ids = ids[:start] + self._closed(ids[start:])
            learned = [False] * start + [True] * (len(ids) - start)
            if runs and ids[: len(runs[-1][0])] == runs[-1][0]:
                earlier = runs.pop()[1]
                learned[: len(earlier)] = earlier
            runs.append((ids, learned))
        return runs

    def _closed(self, answer: list[int]) -> list[int]:
        """An answer that ends with its end-of-turn token, without the separator after it."""
        for ends in ([self._turn_end], self.end_tokens):
            if places := [index for index, token in enumerate(answer) if token in ends]:
                return answer[: places[-1] + 1]
        return [*answer, self._turn_end]

    @cached_property
    def _turn_end(self) -> int:
        closing = self._ids(self._template.closing)
        special = {i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        ends = (token for token in closing if token in self._declared_ends or token in special)
        return int(next(ends, self.tokenizer.eos_token_id))

    def _ids(self, text: str) -> list[int]:
        # A template writes its own start token, so the tokenizer must not add another.
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if max(ids, default=0) >= self._embeddings:
            raise ModelError(
                f"The token {self.tokenizer.decode([max(ids)])!r} has the id {max(ids)}, and the "
                f"model has only {self._embeddings} embeddings.\n"
                "  Use the model's own tokenizer, or take that token out of the data."
            )
        return ids

    def _cut(self, ids: list[int], learned: list[bool]) -> Tokens | None:
        places = np.flatnonzero(learned[: self.max_length])
        if not places.size:
            return None
        end = places[-1] + 1
        return Tokens(np.array(ids[:end], np.int32), np.array(learned[:end]))


def shared_length(first: npt.ArrayLike, second: npt.ArrayLike) -> int:
    """How many tokens two runs have in common at their start."""
    a, b = np.asarray(first), np.asarray(second)
    length = min(len(a), len(b))
    different = np.flatnonzero(a[:length] != b[:length])
    return int(different[0]) if different.size else length
