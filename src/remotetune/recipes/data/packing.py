"""Packs a step's rows into microbatches: as a prefix tree, end to end, or padded.

Rows share prefixes: the template, the system prompt, few-shot examples. In a tree each shared
token is computed once. The tree is laid out depth first, so the tokens that may attend to token
`i` are those from `i` up to `subtree_end[i]`. The other two layouts are forests of the same kind.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from remotetune.recipes.config.sections import Packing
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


@dataclass(frozen=True)
class _Sequence:
    number: int
    tokens: Tokens

    @property
    def inputs(self) -> Indices:
        """The last token is only ever a target."""
        return self.tokens.ids[:-1]


# Sequences that stay in one microbatch.
_Group = list[_Sequence]
# Each sequence, with how many tokens it shares with the one before.
_Linked = list[tuple[_Sequence, int]]


def pack(
    examples: Sequence[Example],
    packing: Packing,
    micro_batch_tokens: int,
    *,
    paired: bool = False,
    share: slice = slice(None),
) -> Iterator[Microbatch]:
    """Microbatches for the examples in `share`. A row past `micro_batch_tokens` gets its own.

    With `paired`, an example's sequences stay in one microbatch, since its loss needs them all.
    """
    numbers = itertools.count()
    groups = [[_Sequence(next(numbers), seq) for seq in one.sequences] for one in examples][share]
    if not paired:
        groups = [[seq] for group in groups for seq in group]
    if packing == "none":
        return _padded(sorted(groups, key=lambda group: -_width(group)), micro_batch_tokens)
    if packing == "tree":
        # Dictionary order is the trie's depth-first order.
        groups.sort(key=lambda group: group[0].inputs.astype(">u4").tobytes())
    return _packed(groups, micro_batch_tokens, merge=packing == "tree")


def rounded(length: int, least: int = 64) -> int:
    """For an engine that compiles each shape anew: 64, 96, 128, 192, 256 and so on."""
    power = 1 << (max(length, least) - 1).bit_length()
    return power * 3 // 4 if max(length, least) <= power * 3 // 4 else power


def padded_length(length: int, *, on_cpu: bool) -> int:
    """A CPU takes less time to compile a shape than a few steps lose to its padding."""
    return -(-length // 64) * 64 if on_cpu and length <= 512 else rounded(length)


def _packed(groups: list[_Group], micro_batch_tokens: int, *, merge: bool) -> Iterator[Microbatch]:
    def following(last: _Sequence | None, group: _Group) -> tuple[_Linked, int]:
        """The group after `last`, and how many tokens it adds."""
        linked = [
            (seq, shared_length(before.inputs, seq.inputs) if merge and before else 0)
            for before, seq in zip([last, *group], group, strict=False)
        ]
        return linked, sum(len(seq.inputs) - shared for seq, shared in linked)

    held: _Linked = []
    size = 0
    for group in groups:
        linked, added = following(held[-1][0] if held else None, group)
        if held and size + added > micro_batch_tokens:
            yield _tree(held, size)
            held, size = [], 0
            linked, added = following(None, group)
        held += linked
        size += added
    if held:
        yield _tree(held, size)


def _tree(held: _Linked, size: int) -> Microbatch:
    tokens, positions, subtree_end = np.zeros((3, 1, size), np.int32)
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


def _width(group: _Group) -> int:
    return max(len(seq.inputs) for seq in group)


def _padded(groups: list[_Group], micro_batch_tokens: int) -> Iterator[Microbatch]:
    start = 0
    while start < len(groups):
        width = _width(groups[start])
        room = micro_batch_tokens // width
        lines = itertools.accumulate(map(len, groups[start : start + room]))
        taken = groups[start : start + max(1, sum(count <= room for count in lines))]
        start += len(taken)
        held = [seq for group in taken for seq in group]
        lengths = np.array([len(seq.inputs) for seq in held], np.int32)
        tokens = np.zeros((len(held), width), np.int32)
        for line, seq in enumerate(held):
            tokens[line, : lengths[line]] = seq.inputs
        positions = np.tile(np.arange(width, dtype=np.int32), (len(held), 1))
        # Padding attends to itself alone.
        subtree_end = np.maximum(lengths[:, None], positions + 1)
        paths = [line * width + positions[line, :length] for line, length in enumerate(lengths)]
        yield Microbatch(tokens, positions, subtree_end, *_labels(held, paths), lengths)


def _labels(sequences: list[_Sequence], paths: list[Indices]) -> tuple[Indices, Indices, Indices]:
    nodes = [path[seq.tokens.learned[1:]] for seq, path in zip(sequences, paths, strict=True)]
    targets = [seq.tokens.ids[seq.tokens.learned] for seq in sequences]
    numbers = np.repeat([seq.number for seq in sequences], [len(part) for part in nodes])
    return np.concatenate(nodes), np.concatenate(targets), numbers.astype(np.int32)
