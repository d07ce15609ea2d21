"""Lays a step's rows out in bins, as a prefix tree, end to end, or padded.

Rows share prefixes: the template, the system prompt, few-shot examples. In a tree each shared
token is computed once. The tree is laid out depth first, so the tokens that may attend to token
`i` are those from `i` up to `subtree_end[i]`. The other two layouts are forests of the same kind.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from remotetune.recipes.config import Packing
from remotetune.recipes.data.tokenize import Example, Tokens, shared_length

Indices = npt.NDArray[np.int32]


@dataclass(frozen=True)
class Bin:
    """The input of one forward pass."""

    # All three are [lines, length]. A packed bin has one line.
    tokens: Indices
    positions: Indices
    subtree_end: Indices
    # For each label: the node that predicts it (an index into the flattened tokens), the token to
    # predict, and the row that it came from. A shared node has a label for each of its rows.
    nodes: Indices
    targets: Indices
    rows: Indices
    # Each line's length before its padding, or None if the bin is packed.
    lengths: Indices | None = None


@dataclass(frozen=True)
class _Run:
    row: int
    tokens: Tokens

    @property
    def inputs(self) -> Indices:
        """The last token is only ever a target."""
        return self.tokens.ids[:-1]


def pack(examples: Sequence[Example], packing: Packing, bin_tokens: int) -> Iterator[Bin]:
    """Bins of at most `bin_tokens`. A row that is longer than that gets a bin of its own."""
    runs = [_Run(row, run) for row, example in enumerate(examples) for run in example.runs]
    if packing == "none":
        return _padded_bins(sorted(runs, key=lambda run: -len(run.inputs)), bin_tokens)
    if packing == "tree":
        # Dictionary order is the trie's depth-first order.
        runs.sort(key=lambda run: run.inputs.astype(">u4").tobytes())
    return _packed_bins(runs, bin_tokens, share=packing == "tree")


def _packed_bins(runs: list[_Run], bin_tokens: int, *, share: bool) -> Iterator[Bin]:
    members: list[tuple[_Run, int]] = []
    size = 0
    for run in runs:
        shared = shared_length(members[-1][0].inputs, run.inputs) if share and members else 0
        if members and size + len(run.inputs) - shared > bin_tokens:
            yield _tree(members, size)
            members, size, shared = [], 0, 0
        members.append((run, shared))
        size += len(run.inputs) - shared
    if members:
        yield _tree(members, size)


def _tree(members: list[tuple[_Run, int]], size: int) -> Bin:
    """Each run comes with the number of tokens that it shares with the one before."""
    tokens, positions, subtree_end = np.zeros((3, 1, size), np.int32)
    paths = []
    path, used = np.zeros(0, np.int32), 0
    for run, shared in members:
        fresh = np.arange(used, used + len(run.inputs) - shared, dtype=np.int32)
        used += len(fresh)
        tokens[0, fresh] = run.inputs[shared:]
        positions[0, fresh] = np.arange(shared, len(run.inputs))
        path = np.concatenate([path[:shared], fresh])
        subtree_end[0, path] = used
        paths.append(path)
    return Bin(tokens, positions, subtree_end, *_labels([run for run, _ in members], paths))


def _padded_bins(runs: list[_Run], bin_tokens: int) -> Iterator[Bin]:
    start = 0
    while start < len(runs):
        width = len(runs[start].inputs)
        members = runs[start : start + max(1, bin_tokens // width)]
        start += len(members)
        lengths = np.array([len(run.inputs) for run in members], np.int32)
        tokens = np.zeros((len(members), width), np.int32)
        for line, run in enumerate(members):
            tokens[line, : lengths[line]] = run.inputs
        positions = np.tile(np.arange(width, dtype=np.int32), (len(members), 1))
        # Padding attends to itself alone.
        subtree_end = np.maximum(lengths[:, None], positions + 1)
        paths = [line * width + positions[line, :length] for line, length in enumerate(lengths)]
        yield Bin(tokens, positions, subtree_end, *_labels(members, paths), lengths)


def _labels(runs: list[_Run], paths: list[Indices]) -> tuple[Indices, Indices, Indices]:
    nodes = [path[run.tokens.learned[1:]] for run, path in zip(runs, paths, strict=True)]
    targets = [run.tokens.ids[run.tokens.learned] for run in runs]
    rows = np.repeat([run.row for run in runs], [len(part) for part in nodes])
    return np.concatenate(nodes), np.concatenate(targets), rows.astype(np.int32)
