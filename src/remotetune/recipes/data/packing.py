"""Packs a step's rows into microbatches: as a prefix tree, end to end, or padded.

Rows share prefixes: the template, the system prompt, few-shot examples. In a tree each shared
token is computed once. The tree is laid out depth first, so the tokens that may attend to token
`i` are those from `i` up to `subtree_end[i]`. The other two layouts are forests of the same kind.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from remotetune.recipes.config.sections import Packing
from remotetune.recipes.data.dealing import Rows, deal, deal_padded
from remotetune.recipes.data.tokens import Example, Tokens, shared_length

Indices = npt.NDArray[np.int32]


@dataclass(frozen=True)
class Microbatch:
    """The input of one forward pass."""

    # All three are [rows, length]. A packed microbatch has one row.
    tokens: Indices
    positions: Indices
    subtree_end: Indices
    # For each label: the node that predicts it (an index into the flattened tokens), the token to
    # predict, and its sequence, counted over all the examples. A shared node has several labels.
    nodes: Indices
    targets: Indices
    sequence_ids: Indices
    # Each row's length before its padding, or None if the microbatch is packed.
    lengths: Indices | None = None

    def label_numbers(self, starts: Indices) -> Indices:
        """Each label's place among those of all the examples, whose `label_starts` these are."""
        ids, index = self.sequence_ids, np.arange(len(self.sequence_ids), dtype=np.int32)
        first = np.maximum.accumulate(index * (np.diff(ids, prepend=-1) != 0))
        numbers: Indices = starts[ids] + index - first
        return numbers


@dataclass(frozen=True)
class _Sequence:
    number: int
    tokens: Tokens

    @property
    def inputs(self) -> Indices:
        """The last token is only ever a target."""
        return self.tokens.ids[:-1]


class Shape(NamedTuple):
    """Of a microbatch."""

    rows: int
    length: int
    labels: int

    @property
    def tokens(self) -> int:
        return self.rows * self.length


# Sequences that stay in one microbatch.
_Unit = list[_Sequence]
# Each sequence, with how many tokens it shares with the one before.
_Linked = list[tuple[_Sequence, int]]


class Packer:
    """With `paired`, an example's sequences stay in one microbatch, for a loss that needs all."""

    def __init__(self, examples: Sequence[Example], packing: Packing, *, paired: bool) -> None:
        numbers = itertools.count()
        units = [[_Sequence(next(numbers), seq) for seq in one.sequences] for one in examples]
        if not paired:
            units = [[seq] for unit in units for seq in unit]
        if packing == "none":
            units.sort(key=lambda unit: -_width(unit))
        if packing == "tree":
            # Dictionary order is the trie's depth-first order.
            units.sort(key=lambda unit: unit[0].inputs.astype(">u4").tobytes())
        self._units, self._packing = units, packing
        self._known: dict[tuple[int, int], int] = {}

    def groups(self, limit: int, ranks: int) -> Iterator[list[Microbatch | None]]:
        """A microbatch for each dp rank, or None. A row past `limit` tokens gets its own."""
        for group in self._dealt(limit, ranks):
            is_padded = self._packing == "none"
            batches = (_padded(held) if is_padded else _tree(self._linked(held)) for held in group)
            yield [*batches, *[None] * (ranks - len(group))]

    def shapes(self, limit: int, ranks: int) -> list[list[Shape]]:
        """Those of the microbatches in `groups`, which are not built."""
        return [[self._shape(held) for held in group] for group in self._dealt(limit, ranks)]

    @property
    def largest_row(self) -> int:
        """The tokens below which no limit takes the largest microbatch."""
        return max((self._shape(unit).tokens for unit in self._units), default=0)

    def _dealt(self, limit: int, ranks: int) -> list[list[list[_Sequence]]]:
        units = self._units
        if self._packing == "none":
            groups = deal_padded(list(map(_width, units)), list(map(len, units)), limit, ranks)
        else:
            groups = deal(self._rows, limit, ranks)
        return [[[seq for n in hand for seq in units[n]] for hand in group] for group in groups]

    @cached_property
    def _rows(self) -> Rows:
        """A pair counts as sharing no more than its answers do, so no microbatch is underrated."""
        links = iter(self._linked([seq for unit in self._units for seq in unit]))
        by_unit = [list(itertools.islice(links, len(unit))) for unit in self._units]
        sizes = [_size(linked) + linked[0][1] for linked in by_unit]
        return Rows(sizes, [min(shared for _, shared in linked) for linked in by_unit])

    def _linked(self, held: list[_Sequence]) -> _Linked:
        pairs = zip([None, *held], held, strict=False)
        return [(seq, self._shared(before, seq)) for before, seq in pairs]

    def _shared(self, before: _Sequence | None, seq: _Sequence) -> int:
        if not before or self._packing != "tree":
            return 0
        if (key := (before.number, seq.number)) not in self._known:
            self._known[key] = shared_length(before.inputs, seq.inputs)
        return self._known[key]

    def _shape(self, held: list[_Sequence]) -> Shape:
        labels = sum(int(np.count_nonzero(seq.tokens.learned)) for seq in held)
        if self._packing == "none":
            return Shape(len(held), _width(held), labels)
        return Shape(1, _size(self._linked(held)), labels)


def pack(
    examples: Sequence[Example], packing: Packing, micro_batch_tokens: int, *, paired: bool = False
) -> Iterator[Microbatch]:
    """The microbatches of a single dp rank."""
    groups = Packer(examples, packing, paired=paired).groups(micro_batch_tokens, 1)
    return (batch for [batch] in groups if batch)


def label_starts(examples: Sequence[Example]) -> Indices:
    """How many labels come before each sequence's, and last how many there are in all."""
    counts = [int(np.count_nonzero(seq.learned)) for one in examples for seq in one.sequences]
    return np.cumsum([0, *counts], dtype=np.int32)


def rounded(length: int, least: int = 64) -> int:
    """For an engine that compiles each shape anew: 64, 96, 128, 192, 256 and so on."""
    power = 1 << (max(length, least) - 1).bit_length()
    return power * 3 // 4 if max(length, least) <= power * 3 // 4 else power


def padded_length(length: int, *, on_cpu: bool) -> int:
    """A CPU takes less time to compile a shape than a few steps lose to its padding."""
    return -(-length // 64) * 64 if on_cpu and length <= 512 else rounded(length)


def _size(held: _Linked) -> int:
    return sum(len(seq.inputs) - shared for seq, shared in held)


def _tree(held: _Linked) -> Microbatch:
    tokens, positions, subtree_end = np.zeros((3, 1, _size(held)), np.int32)
    paths = []
    path, used = np.zeros(0, np.int32), 0
    for seq, shared in held:
        fresh = np.arange(used, used + len(seq.inputs) - shared, dtype=np.int32)
        used += len(fresh)
        tokens[0, fresh] = seq.inputs[shared:]
        positions[0, fresh] = np.arange(shared, len(seq.inputs))
        path = np.concatenate([path[:shared], fresh])
        subtree_end[0, path] = used
        paths.append(path)
    return Microbatch(tokens, positions, subtree_end, *_labels([seq for seq, _ in held], paths))


def _width(held: list[_Sequence]) -> int:
    return max(len(seq.inputs) for seq in held)


def _padded(held: list[_Sequence]) -> Microbatch:
    width, lengths = _width(held), np.array([len(seq.inputs) for seq in held], np.int32)
    tokens = np.zeros((len(held), width), np.int32)
    for line, seq in enumerate(held):
        tokens[line, : lengths[line]] = seq.inputs
    positions = np.tile(np.arange(width, dtype=np.int32), (len(held), 1))
    # Padding attends to itself alone.
    subtree_end = np.maximum(lengths[:, None], positions + 1)
    paths = [line * width + positions[line, :length] for line, length in enumerate(lengths)]
    return Microbatch(tokens, positions, subtree_end, *_labels(held, paths), lengths)


def _labels(sequences: list[_Sequence], paths: list[Indices]) -> tuple[Indices, Indices, Indices]:
    nodes = [path[seq.tokens.learned[1:]] for seq, path in zip(sequences, paths, strict=True)]
    targets = [seq.tokens.ids[seq.tokens.learned] for seq in sequences]
    numbers = np.repeat([seq.number for seq in sequences], [len(part) for part in nodes])
    return np.concatenate(nodes), np.concatenate(targets), numbers.astype(np.int32)
