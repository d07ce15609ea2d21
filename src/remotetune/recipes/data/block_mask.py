"""Finds the parts of a packed microbatch's attention that are not masked."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from remotetune.recipes.data.packing import Indices, Microbatch

# Shorter chunks cost more in calls than they save, and longer ones fall out of the cache.
_SHORTEST, _LONGEST = 64, 128


def query_chunks(subtree_end: Indices) -> Iterator[slice]:
    """Cuts a line after its leaves, since the tokens of a branch see the same keys."""
    length = len(subtree_end)
    after_leaves = np.flatnonzero(subtree_end == np.arange(1, length + 1)) + 1
    start = 0
    while start < length:
        end = int(after_leaves[np.searchsorted(after_leaves, min(start + _SHORTEST, length))])
        parts = -(-(end - start) // _LONGEST)
        end = start + (end - start) // parts
        yield slice(start, end)
        start = end


def visible_keys(batch: Microbatch, queries: slice, window: int | None) -> Any:
    """The indices of the keys that these queries may see: their own, and the first's ancestors."""
    positions = batch.positions[0]
    is_seen = batch.subtree_end[0, : queries.stop] > queries.start
    if window:
        is_seen &= positions[: queries.stop] > positions[queries].min() - window
    return np.flatnonzero(is_seen)


def blocks(positions: Any, subtree_end: Any, first: Any, size: int) -> tuple[Any, Any]:
    """By block of queries and block of keys: whether any pair may be visible, and whether all are.

    A query sees no position before its `first`.
    """
    positions, ends, first = (x.reshape(-1, size) for x in (positions, subtree_end, first))
    keys = np.arange(len(ends)) * size
    queries = keys[:, None]
    some = (keys <= queries) & (queries < ends.max(1))
    every = (keys < queries) & (queries + size <= ends.min(1))
    some &= first.min(1)[:, None] <= positions.max(1)
    every &= first.max(1)[:, None] <= positions.min(1)
    return some, every
