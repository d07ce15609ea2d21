"""Which rows are held out, and which go into each step. Only the seed decides, never the engine."""

import itertools
from collections.abc import Iterator

import numpy as np

from remotetune.errors import DataError

_MOST_HELD_OUT_BY_DEFAULT = 100
# Streams of the seed.
_HOLD_OUT, _ORDER = 0, 1


def held_out(rows: int, fraction: float | None, seed: int) -> list[int]:
    if fraction is None:
        count = min(rows // 10, _MOST_HELD_OUT_BY_DEFAULT)
    else:
        count = max(1, round(rows * fraction)) if fraction else 0
    if count >= rows:
        raise DataError(
            f"data.eval={fraction} holds out all {rows} row(s).\n"
            "  Lower it, or set it to 0 for no evaluation."
        )
    return sorted(np.random.default_rng([seed, _HOLD_OUT]).permutation(rows)[:count].tolist())


def batches(rows: int, batch_size: int, *, shuffle: bool, seed: int) -> Iterator[list[int]]:
    """The rows of each step, without end. An epoch's last batch may be smaller."""
    for epoch in itertools.count():
        generator = np.random.default_rng([seed, _ORDER, epoch])
        order = generator.permutation(rows).tolist() if shuffle else list(range(rows))
        yield from (order[start : start + batch_size] for start in range(0, rows, batch_size))
