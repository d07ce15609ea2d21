"""Tokenizes a table once, into files that are mapped, and accounts for the rows that lose out."""

import contextlib
import enum
import itertools
import json
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Self, overload

import numpy as np
import numpy.typing as npt

from remotetune.errors import DataError
from remotetune.full_disk import when_there_is_room
from remotetune.recipes.data import cache
from remotetune.recipes.data.bad_rows import BadRows
from remotetune.recipes.data.dataset import Numbers, RowDataset
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.tokens import Example, Tokens
from remotetune.recipes.messages.notices import counting, notice

# Each array's type. `runs` has where each run ends, and `rows` where each row's runs end.
# `prompts` has how many tokens each run has before its first learned one.
_ARRAYS = {
    **{"ids": "i4", "learned": "?", "runs": "i8", "prompts": "i4"},
    **{"rows": "i8", "labels": "i4", "traits": "u1"},
}
_NOTES = "notes.json"
_TOKENS_AT_ONCE = 2**22
_BYTES_AT_ONCE = 2**17


class Trait(enum.IntFlag):
    # It has lost some tokens, or its whole answer.
    TRUNCATED = enum.auto()
    DROPPED = enum.auto()
    # The template has refused it.
    BAD = enum.auto()
    QUOTED = enum.auto()
    PARTIAL = enum.auto()
    SAME_PAIR = enum.auto()
    UNASKED_REASONING = enum.auto()


@dataclass(frozen=True)
class Tokenizing:
    example: Callable[[Row], Example]
    # All that decides what `example` gives, as JSON can hold it.
    key: object
    max_length: int
    skips_bad_rows: bool
    # Entered for some rows at a time, around their examples.
    prefetched: Callable[[Sequence[Row]], AbstractContextManager[object]] = contextlib.nullcontext


class TokenizedDataset(Sequence[Example]):
    """Those of a table's rows that have something to learn."""

    def __init__(self, rows: RowDataset, folder: Path | None) -> None:
        self._arrays = {
            name: cache.mapped(folder / name, kind) if folder else np.zeros(1, kind)
            for name, kind in _ARRAYS.items()
        }
        self._rows = rows
        self._traits = self._arrays["traits"][rows.numbers]
        self._kept = np.flatnonzero(~self._mask(Trait.DROPPED | Trait.BAD))
        self._numbers = rows.numbers[self._kept]

    @classmethod
    def of(cls, rows: RowDataset, tokenizing: Tokenizing, kind: str) -> Self:
        """`kind` is what messages call the rows."""
        if not rows:
            return cls(rows, None)
        key = [rows.facts.key, tokenizing.key, tokenizing.max_length, tokenizing.skips_bad_rows]

        def cached() -> Path:
            return cache.entry("tokens", key, lambda new: _write(rows.whole, tokenizing, new))

        folder = when_there_is_room(cached, notice)
        for note in json.loads((folder / _NOTES).read_bytes()):
            notice(note)
        examples = cls(rows, folder)
        examples._report(f"max_length={tokenizing.max_length}", kind)
        return examples

    @property
    def rows(self) -> RowDataset:
        """The row of each example."""
        return self._rows.subset(self._kept)

    def having(self, trait: Trait) -> int:
        return int(self._mask(trait).sum())

    @property
    def lengths(self) -> Numbers:
        """The tokens of each example."""
        ends, sequences = self._arrays["rows"], self._arrays["runs"]
        lengths: Numbers = sequences[ends[self._numbers + 1]] - sequences[ends[self._numbers]]
        return lengths

    @property
    def labels(self) -> Numbers:
        """How many of each example's tokens are learned."""
        labels: Numbers = self._arrays["labels"][self._numbers].astype(np.int64)
        return labels

    @property
    def sequence_lengths(self) -> Numbers:
        ends = self._arrays["rows"]
        is_ours = np.zeros(len(ends) - 1, bool)
        is_ours[self._numbers] = True
        lengths: Numbers = np.diff(self._arrays["runs"])[np.repeat(is_ours, np.diff(ends))]
        return lengths

    def lost_to(self, max_length: int, *, paired: bool) -> tuple[int, int]:
        """How many examples this limit would cut short, and how many it would leave no answer."""
        ends = self._arrays["rows"]

        def runs_past(counts: Numbers) -> Numbers:
            before = np.concatenate([[0], np.cumsum(counts > max_length)])
            past: Numbers = before[ends[self._numbers + 1]] - before[ends[self._numbers]]
            return past

        unanswered = runs_past(self._arrays["prompts"] + 1)
        dropped = unanswered >= (1 if paired else np.diff(ends)[self._numbers])
        truncated = (runs_past(np.diff(self._arrays["runs"])) > 0) & ~dropped
        return int(truncated.sum()), int(dropped.sum())

    def among(self, tokens: Collection[int]) -> list[int]:
        """Those of these tokens that occur in the examples' table."""
        ids, found = self._arrays["ids"], np.zeros(max(tokens, default=0) + 1, bool)
        for start in range(0, len(ids), _TOKENS_AT_ONCE):
            some = ids[start : start + _TOKENS_AT_ONCE]
            found[some[some < len(found)]] = True
        return sorted(token for token in tokens if found[token])

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        arrays, number = self._arrays, self._numbers[index]
        first, last = arrays["rows"][number : number + 2]
        edges = arrays["runs"][first : last + 1].tolist()
        spans = map(slice, edges, edges[1:])
        sequences = tuple(Tokens(arrays["ids"][span], arrays["learned"][span]) for span in spans)
        return Example(sequences, bool(arrays["traits"][number] & Trait.TRUNCATED))

    def _mask(self, traits: Trait) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
        return np.asarray(self._traits & int(traits), bool)

    def _report(self, limit: str, kind: str) -> None:
        total = f"{len(self._rows):,} {kind} rows"
        # The few that the seed has held out are no reason to refuse the others.
        if not self and (kind == "training" or len(self._rows) == len(self._rows.whole)):
            if not self.having(Trait.DROPPED):
                raise DataError(
                    f"The chat template refuses all {total}.\n"
                    "  Leave data.skip_bad_rows out to see why, and mend them."
                )
            raise DataError(
                f"{limit} cuts off the whole answer of all {total}.\n"
                "  Raise data.max_length (up to the model's own limit), or change the rows."
            )
        if dropped := self.having(Trait.DROPPED):
            notice(
                f"{limit} cuts off the whole answer of {dropped:,} of {total}, which are left out "
                f"(the first is {self._first(Trait.DROPPED)})."
            )
        if truncated := self.having(Trait.TRUNCATED):
            notice(f"A length limit cuts {truncated:,} of {total} short ({limit}).")
        if quoted := self.having(Trait.QUOTED):
            notice(
                f"In {quoted:,} of {total} a message spells a special token, which is kept as "
                f"plain text (the first is {self._first(Trait.QUOTED)})."
            )
        if partial := self.having(Trait.PARTIAL):
            notice(
                f"In {partial:,} of {total} text follows the end of the last answer, and is not "
                f"learned (the first is {self._first(Trait.PARTIAL)})."
            )
        if unasked := self.having(Trait.UNASKED_REASONING):
            notice(
                f"Warning: in {unasked:,} of {total} an answer has reasoning, and the template's "
                f"prompt turns thinking off (the first is {self._first(Trait.UNASKED_REASONING)}). "
                "It is learned after that prompt. To use the model's own thinking mode, turn that "
                "on in data.chat_template_kwargs, usually with enable_thinking."
            )

    def _first(self, trait: Trait) -> str:
        return self._rows[int(self._mask(trait).argmax())].place


def _write(rows: RowDataset, tokenizing: Tokenizing, folder: Path) -> None:
    problems = BadRows(rows.facts.name, tokenizing.skips_bad_rows)
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}

        def append(name: str, values: npt.ArrayLike) -> None:
            files[name].write(np.asarray(values, _ARRAYS[name]).tobytes())

        append("runs", tokens := 0)
        append("rows", count := 0)
        remaining = counting(rows, f"Tokenizing {rows.facts.name}", "rows")
        for size in rows.chunk_sizes(_BYTES_AT_ONCE):
            with tokenizing.prefetched(chunk := list(itertools.islice(remaining, size))):
                examples = [_example(row, tokenizing, problems) for row in chunk]
            each = [example.sequences if example else () for example in examples]
            sequences = list(itertools.chain(*each))
            for seq in sequences:
                append("ids", seq.ids)
                append("learned", seq.learned)
            append("runs", tokens + np.cumsum([len(seq.ids) for seq in sequences]))
            append("prompts", [seq.learned.argmax() for seq in sequences])
            append("rows", count + np.cumsum(list(map(len, each))))
            append("labels", [example.labels if example else 0 for example in examples])
            append("traits", [_traits(one) if one else Trait.BAD for one in examples])
            tokens, count = tokens + sum(len(seq.ids) for seq in sequences), count + len(sequences)
    (folder / _NOTES).write_text(json.dumps(problems.settle(len(rows))))


def _example(row: Row, tokenizing: Tokenizing, problems: BadRows) -> Example | None:
    try:
        return tokenizing.example(row)
    except DataError as error:
        cause, _, problems.remedy = str(error).rpartition("\n  ")
        problems.add(cause if cause.startswith(row.place) else f"{row.place}: {cause}")
        return None


def _traits(example: Example) -> int:
    if not (sequences := example.sequences):
        return Trait.DROPPED
    is_same = len(sequences) == 2 and np.array_equal(sequences[0].ids, sequences[1].ids)
    return (
        Trait.TRUNCATED * example.truncated
        + Trait.QUOTED * example.quoted
        + Trait.PARTIAL * example.partial
        + Trait.SAME_PAIR * is_same
        + Trait.UNASKED_REASONING * example.unasked_reasoning
    )
