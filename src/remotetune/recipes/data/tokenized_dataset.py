"""Tokenizes a dataset once, into memory-mapped files, and reports rows that are cut or dropped."""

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
from remotetune.full_disk import retry_if_disk_full
from remotetune.recipes.data import cache
from remotetune.recipes.data.bad_rows import BadRows
from remotetune.recipes.data.dataset import Numbers, RowDataset
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.tokens import Example, Tokens
from remotetune.recipes.messages.notices import counting, notice

# Each array's type. `runs` has where each sequence ends, and `rows` where each row's last one is.
# `prompts` has how many tokens each sequence has before its first learned one.
_ARRAYS = {
    **{"ids": "i4", "learned": "?", "runs": "i8", "prompts": "i4"},
    **{"rows": "i8", "labels": "i4", "traits": "u1"},
}
_NOTES = "notes.json"
_TOKENS_AT_ONCE = 2**22
_BYTES_AT_ONCE = 2**17


class RowFlag(enum.IntFlag):
    # It has lost some tokens, or its whole answer.
    TRUNCATED = enum.auto()
    DROPPED = enum.auto()
    # The template has refused it.
    BAD = enum.auto()
    ESCAPED = enum.auto()
    PARTIAL = enum.auto()
    SAME_PAIR = enum.auto()
    UNASKED_REASONING = enum.auto()


_NOTICES = {
    RowFlag.DROPPED: "{limit} cuts off the whole answer of {rows}, which are left out {first}.",
    RowFlag.TRUNCATED: "A length limit cuts {rows} short ({limit}).",
    RowFlag.ESCAPED: "In {rows} a message spells a special token, which is kept as plain text "
    "{first}.",
    RowFlag.PARTIAL: "In {rows} text follows the end of the last answer, and is not learned "
    "{first}.",
    RowFlag.UNASKED_REASONING: "Warning: in {rows} an answer has reasoning, and the template's "
    "prompt turns thinking off {first}. It is learned after that prompt. To use the model's own "
    "thinking mode, turn that on in data.chat_template_kwargs, usually with enable_thinking.",
}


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
    """Those of a dataset's rows that have something to learn."""

    def __init__(self, rows: RowDataset, folder: Path | None) -> None:
        self._arrays = {
            name: cache.mapped(folder / name, kind) if folder else np.zeros(1, kind)
            for name, kind in _ARRAYS.items()
        }
        self._rows = rows
        self._flags = self._arrays["traits"][rows.numbers]
        self._kept = np.flatnonzero(~self._mask(RowFlag.DROPPED | RowFlag.BAD))
        self._numbers = rows.numbers[self._kept]

    @classmethod
    def of(cls, rows: RowDataset, tokenizing: Tokenizing, kind: str) -> Self:
        """`kind` is what messages call the rows."""
        if not rows:
            return cls(rows, None)
        key = [rows.facts.key, tokenizing.key, tokenizing.max_length, tokenizing.skips_bad_rows]

        def cached() -> Path:
            return cache.entry("tokens", key, lambda new: _write(rows.whole, tokenizing, new))

        folder = retry_if_disk_full(cached, notice)
        for note in json.loads((folder / _NOTES).read_bytes()):
            notice(note)
        examples = cls(rows, folder)
        examples._report(f"max_length={tokenizing.max_length}", kind)
        return examples

    @property
    def rows(self) -> RowDataset:
        """The row of each example."""
        return self._rows.subset(self._kept)

    def having(self, flag: RowFlag) -> int:
        return int(self._mask(flag).sum())

    @property
    def lengths(self) -> Numbers:
        """The tokens of each example."""
        return self._per_example(self._arrays["runs"])

    @property
    def labels(self) -> Numbers:
        """How many of each example's tokens are learned."""
        return np.asarray(self._arrays["labels"][self._numbers], np.int64)

    @property
    def sequence_lengths(self) -> Numbers:
        ends = self._arrays["rows"]
        is_ours = np.zeros(len(ends) - 1, bool)
        is_ours[self._numbers] = True
        return np.diff(self._arrays["runs"]).compress(np.repeat(is_ours, np.diff(ends)))

    def lost_to(self, max_length: int, *, paired: bool) -> tuple[int, int]:
        """How many examples this limit would cut short, and how many it would leave no answer."""

        def count_past(counts: Numbers) -> Numbers:
            return self._per_example(np.concatenate([[0], np.cumsum(counts > max_length)]))

        unanswered = count_past(self._arrays["prompts"] + 1)
        dropped = unanswered >= (1 if paired else np.diff(self._arrays["rows"])[self._numbers])
        truncated = (count_past(np.diff(self._arrays["runs"])) > 0) & ~dropped
        return int(truncated.sum()), int(dropped.sum())

    def among(self, tokens: Collection[int]) -> list[int]:
        """Those of these tokens that occur anywhere in the dataset."""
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
        return Example(sequences, bool(arrays["traits"][number] & RowFlag.TRUNCATED))

    def _per_example(self, totals: Numbers) -> Numbers:
        """Each example's share of a running total over the sequences."""
        ends = self._arrays["rows"]
        return np.asarray(totals[ends[self._numbers + 1]] - totals[ends[self._numbers]])

    def _mask(self, flags: RowFlag) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
        return np.asarray(self._flags & int(flags), bool)

    def _report(self, limit: str, kind: str) -> None:
        total = f"{len(self._rows):,} {kind} rows"
        # The few that the seed has held out are no reason to refuse the others.
        if not self and (kind == "training" or len(self._rows) == len(self._rows.whole)):
            if not self.having(RowFlag.DROPPED):
                raise DataError(
                    f"The chat template refuses all {total}.\n"
                    "  Leave data.skip_bad_rows out to see why, and fix them."
                )
            raise DataError(
                f"{limit} cuts off the whole answer of all {total}.\n"
                "  Raise data.max_length (up to the model's own limit), or change the rows."
            )
        for flag, text in _NOTICES.items():
            if count := self.having(flag):
                first = f"(the first is {self._rows[int(self._mask(flag).argmax())].place})"
                notice(text.format(limit=limit, rows=f"{count:,} of {total}", first=first))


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
            append("traits", [_flags(one) if one else RowFlag.BAD for one in examples])
            tokens, count = tokens + sum(len(seq.ids) for seq in sequences), count + len(sequences)
    (folder / _NOTES).write_text(json.dumps(problems.finish(len(rows))))


def _example(row: Row, tokenizing: Tokenizing, problems: BadRows) -> Example | None:
    try:
        return tokenizing.example(row)
    except DataError as error:
        cause, _, problems.remedy = str(error).rpartition("\n  ")
        problems.add(cause if cause.startswith(row.place) else f"{row.place}: {cause}")
        return None


def _flags(example: Example) -> int:
    if not (sequences := example.sequences):
        return RowFlag.DROPPED
    is_same = len(sequences) == 2 and np.array_equal(sequences[0].ids, sequences[1].ids)
    return (
        RowFlag.TRUNCATED * example.truncated
        + RowFlag.ESCAPED * example.escaped
        + RowFlag.PARTIAL * example.partial
        + RowFlag.SAME_PAIR * is_same
        + RowFlag.UNASKED_REASONING * example.unasked_reasoning
    )
