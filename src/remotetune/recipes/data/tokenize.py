"""Turns rows into tokens through the model's chat template, and marks those to be learned."""

import dataclasses
import hashlib
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from remotetune.errors import ModelError
from remotetune.recipes.data.messages import Message
from remotetune.recipes.data.quoting import MARK, Quoting
from remotetune.recipes.data.shapes import Row
from remotetune.recipes.data.template import Template, plain_template

# Token ids, and whether each is learned.
Marked = tuple[list[int], list[bool]]


@dataclass(frozen=True)
class Tokens:
    """A run of tokens that ends with a learned one. The first is never learned."""

    ids: npt.NDArray[np.int32]
    learned: npt.NDArray[np.bool_]


@dataclass(frozen=True)
class Example:
    """A row as the model sees it: one run, or one per answer if the template rewrites history.

    A preference pair has two, the chosen one first.
    """

    runs: tuple[Tokens, ...]
    truncated: bool
    # Whether a message spells a special token.
    quoted: bool = False
    # Whether text after an answer marker is not learned, for where its end tokens are.
    partial: bool = False

    @classmethod
    def of_ids(cls, ids: npt.ArrayLike, *, learned_from: int = 1, truncated: bool = False) -> Self:
        """One run, of which every token from an index on is learned."""
        run = np.asarray(ids, np.int32)
        return cls((Tokens(run, np.arange(len(run)) >= learned_from),), truncated)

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
        new_tokens: Collection[int] = (),
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise ModelError(
                "The tokenizer has no end token.\n"
                "  Use a causal language model, or for an encoder task='classify'."
            )
        self.tokenizer = tokenizer
        # The most positions that the model has, and the most tokens that are kept of a row.
        self.context = context
        self.max_length = min(max_length, context)
        self._embeddings, self._new_tokens = embeddings, new_tokens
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

    @property
    def key(self) -> list[object]:
        """All that decides a row's tokens."""
        counts = [self._embeddings, len(self._new_tokens)]
        return [fingerprint(self.tokenizer), sorted(self._declared_ends), *counts]

    def example(self, row: Row) -> Example:
        runs = self.runs(quoted := self.quoted(row), most=self.max_length)
        kept = (self.cut(ids, learned) for ids, learned in runs)
        truncated = any(len(ids) > self.max_length for ids, _ in runs)
        partial = bool(row.starts) and self._leaves_out(*runs[0], answers=len(row.starts))
        return Example(tuple(run for run in kept if run), truncated, quoted != row, partial)

    def quoted(self, row: Row) -> Row:
        """Plain text stays as it is, since a template may have been applied to it already."""
        if row.text is not None:
            return row
        messages, tools = self._quoting.quoted((row.messages, row.tools))
        rejected = row.rejected and self.quoted(row.rejected)
        return dataclasses.replace(row, messages=messages, tools=tools, rejected=rejected)

    def runs(self, row: Row, *, separators: bool = False, most: float = math.inf) -> list[Marked]:
        """With `separators`, what a template writes after an answer's end token is learned too.

        A conversation ends with the first answer that starts past `most` tokens.
        """
        if row.text is None:
            return self._conversation(row, separators, most)
        if row.starts:
            return [self._answers_in(row.text, row.starts)]
        ids = self.text_prompt(row.text)
        if not self._declared_ends.intersection(self._ids(row.text.rstrip())[-1:]):
            ids.append(self.tokenizer.eos_token_id)
        return [(ids, [False] + [True] * (len(ids) - 1))]

    def chat_prompt(self, messages: Sequence[Message], tools: list[Any] | None = None) -> list[int]:
        messages, tools = self._quoting.quoted((messages, tools))
        return self._ids(self._template.prompt(messages, tools, "A prompt"))

    def text_prompt(self, text: str) -> list[int]:
        ids, start = self._ids(text), self.tokenizer.bos_token_id
        return [start, *ids] if self._adds_start and ids[:1] != [start] else ids

    def answer(self, ids: Sequence[int]) -> str:
        """The text of generated tokens, up to the first end token."""
        ends = self.end_tokens
        length = next((index for index, token in enumerate(ids) if token in ends), len(ids))
        return str(self.tokenizer.decode(ids[:length], skip_special_tokens=True))

    def _answers_in(self, text: str, starts: Sequence[int]) -> Marked:
        """Each answer runs from its character to its end token.

        A marker may be other tokens in context than alone, so it is never looked for as tokens.
        """
        spans = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        ).get("offset_mapping")
        if spans is None:
            raise ModelError(
                "This tokenizer gives no character offsets, which an answer in plain text needs.\n"
                "  Give the rows as messages, or name a fast tokenizer in model.tokenizer."
            )
        ids, ends = self.text_prompt(text), self.end_tokens
        added = len(ids) - len(spans)
        # A token that straddles the start belongs to the answer.
        edges = np.searchsorted([end for _, end in spans], starts, side="right") + added
        firsts = np.maximum(edges, 1).tolist()
        if not set(ends).intersection(ids[firsts[-1] :]):
            ids.append(self.tokenizer.eos_token_id)
        learned = [False] * len(ids)
        for first, limit in zip(firsts, [*firsts[1:], len(ids)], strict=True):
            # With no end token before the next marker, an answer cannot be told from what follows.
            last = next((index for index in range(first, limit) if ids[index] in ends), first - 1)
            learned[first : last + 1] = [True] * (last + 1 - first)
        return ids, learned

    def _leaves_out(self, ids: list[int], learned: list[bool], answers: int) -> bool:
        ends = np.flatnonzero(np.diff([*learned, False]))[1::2]
        rest = (
            self.tokenizer.decode(ids[ends[-1] + 1 :], skip_special_tokens=True)
            if ends.size
            else ""
        )
        return len(ends) < answers or bool(rest.strip())

    def _conversation(self, row: Row, separators: bool, most: float) -> list[Marked]:
        """Each answer after exactly the prompt that the model would be given for it."""
        runs: list[Marked] = []
        for index in row.answers:
            prompt, answer = self._template.turn(row, index)
            ids = self._ids(prompt + answer)
            # A token that straddles the prompt's end belongs to the answer.
            start = max(1, shared_length(self._ids(prompt), ids))
            closed = ids[:start] + self._closed(ids[start:])
            ids = max(ids, closed, key=len) if separators else closed
            learned = [False] * start + [True] * (len(ids) - start)
            if runs and ids[: len(runs[-1][0])] == runs[-1][0]:
                earlier = runs.pop()[1]
                learned[: len(earlier)] = earlier
            runs.append((ids, learned))
            if start >= most:
                break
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

    @cached_property
    def _quoting(self) -> Quoting:
        return Quoting(self.tokenizer, self.end_tokens, self._new_tokens)

    def _ids(self, text: str) -> list[int]:
        if MARK in text:
            ids = self._quoting.encode(text)
        else:  # A template writes its own start token, so the tokenizer must not add another.
            ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        check_embedded(ids, self.tokenizer, self._embeddings)
        return ids

    def cut(self, ids: list[int], learned: list[bool]) -> Tokens | None:
        places = np.flatnonzero(learned[: self.max_length])
        if not places.size:
            return None
        end = places[-1] + 1
        return Tokens(np.array(ids[:end], np.int32), np.array(learned[:end]))


def fingerprint(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else repr(sorted(tokenizer.get_vocab().items()))
    around = type(tokenizer).__name__, tokenizer.chat_template, tokenizer.special_tokens_map
    return hashlib.sha256((rules + repr(around)).encode()).hexdigest()


def check_embedded(ids: Sequence[int], tokenizer: Any, embeddings: int) -> None:
    if max(ids, default=0) >= embeddings:
        raise ModelError(
            f"The token {tokenizer.decode([max(ids)])!r} has the id {max(ids)}, and the model has "
            f"only {embeddings} embeddings.\n  Take that token out of the data."
        )


def shared_length(first: npt.ArrayLike, second: npt.ArrayLike) -> int:
    """How many tokens two runs have in common at their start."""
    a, b = np.asarray(first), np.asarray(second)
    length = min(len(a), len(b))
    different = np.flatnonzero(a[:length] != b[:length])
    return int(different[0]) if different.size else length
