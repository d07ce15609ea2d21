"""Cuts the rows of a tree into chunks, for layers that carry a state along a row."""

from dataclasses import dataclass

import numpy as np

from remotetune.recipes.data.packing import Indices

# Work within a chunk grows with its square, and a state is formed for each.
SIZE = 64


@dataclass(frozen=True)
class Chunks:
    """Every row is cut at the same positions, and a chunk that rows share is there once.

    They are in the order of their depth, so each comes after the one that it continues.
    """

    # [chunks, size]: the nodes of each, and -1 after a row's end.
    nodes: Indices
    # The chunk that each continues, or -1. That one is always full.
    parents: Indices
    # How many there are at each depth.
    levels: tuple[int, ...]
    # For each node, one of its places among the flattened `nodes`.
    places: Indices


def predecessors(positions: Indices) -> Indices:
    """For each node of a tree that is laid out depth first, the one before it in its row, or -1."""
    latest: dict[int, int] = {}
    found = np.empty(len(positions), np.int32)
    for node, position in enumerate(positions.tolist()):
        found[node], latest[position] = latest.get(position - 1, -1), node
    return found


def chunks_of(positions: Indices, size: int) -> Chunks:
    before = predecessors(positions)
    # A chunk is known by its last node: one at a cut, or a leaf.
    is_leaf = np.append(positions[1:] <= positions[:-1], True)
    [lasts] = np.nonzero(is_leaf | (positions % size == size - 1))
    lasts = lasts[np.argsort(positions[lasts] // size, kind="stable")]
    nodes = np.full((len(lasts), size), -1, np.int32)
    reached = lasts.copy()
    for column in reversed(range(size)):
        has_it = column <= positions[lasts] % size
        nodes[has_it, column] = reached[has_it]
        reached[has_it] = before[reached[has_it]]
    # Both have a spare last entry, for -1.
    numbers, places = np.full((2, len(positions) + 1), -1, np.int32)
    numbers[lasts] = np.arange(len(lasts))
    places[nodes.ravel()] = np.arange(nodes.size)
    levels = tuple(np.bincount(positions[lasts] // size).tolist())
    return Chunks(nodes, numbers[reached], levels, places[:-1])
