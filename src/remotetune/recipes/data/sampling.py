"""Which rows are held out, and which go into each step. Only the seed decides, never the engine."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from remotetune.errors import DataError
from remotetune.recipes.config.sections import DataConfig
from remotetune.recipes.data.dataset import Numbers, RowDataset
from remotetune.recipes.data.mix import weighted
from remotetune.recipes.messages.notices import notice

_MAX_HELD_OUT_BY_DEFAULT = 100
# Of a group that is held out though it is larger than what was asked for.
_LARGEST_GROUP = 1000
# Streams of the seed.
_HOLD_OUT, _ORDER, _MIX = 0, 1, 2


def divided(
    data: RowDataset,
    others: RowDataset | None,
    settings: DataConfig,
    seed: int,
    numbers: Sequence[int] | None = None,
) -> tuple[RowDataset, RowDataset]:
    """The rows to train on and those to evaluate on: `others`, or those with these `numbers`."""
    if others is None:
        assert not isinstance(settings.eval, str)
        if numbers is None:
            numbers = held_out(len(data), settings.eval, seed, data.hashes())
        chosen = np.array(numbers, np.int64)
        data, others = data.subset(np.delete(np.arange(len(data)), chosen)), data.subset(chosen)
    # Only now, so that no copy of an eval row is trained on.
    return weighted(data, settings.mix, np.random.default_rng([seed, _MIX])), others


def held_out(
    rows: int, fraction: float | None, seed: int, groupings: Iterable[Numbers] | None = None
) -> list[int]:
    """A grouping has a hash for each row. The first by which any can be held out is used."""
    if fraction is None:
        count = min(rows // 10, _MAX_HELD_OUT_BY_DEFAULT)
    else:
        count = max(1, round(rows * fraction)) if fraction else 0
    if count >= rows:
        raise DataError(
            f"data.eval={fraction} holds out all {rows} row(s).\n"
            "  Lower it, or set it to 0 for no evaluation."
        )
    drawn = np.random.default_rng([seed, _HOLD_OUT]).permutation(rows)
    if groupings is None or not count:
        return sorted(drawn[:count].tolist())
    for hashes in groupings:
        if chosen := _whole_groups(hashes, drawn, count):
            return chosen
    notice("No row is held out, since the rows repeat each other. Name other data in data.eval.")
    return []


def _whole_groups(hashes: Numbers, drawn: Numbers, room: int) -> list[int]:
    """Those that fit, in the order in which their first rows are drawn, or else the smallest."""
    if np.diff(np.sort(hashes)).all():  # The same rows, in less time and memory.
        return sorted(drawn[:room].tolist())
    ranked = np.argsort(hashes, kind="stable")
    starts = np.flatnonzero(np.r_[True, np.diff(hashes[ranked]) != 0])
    sizes = np.zeros(len(hashes), np.int32)
    sizes[ranked[starts]] = np.diff(starts, append=len(hashes))
    del ranked, starts
    sizes = sizes[drawn]
    smallest = int(sizes[sizes > 0].min())
    if smallest <= min(len(hashes) // 2, _LARGEST_GROUP):
        room = max(room, smallest)
    taken = np.zeros(len(hashes), bool)
    while (fitting := (sizes > 0) & (sizes <= room) & ~taken).any():
        fitting &= np.cumsum(sizes * fitting) <= room
        room -= int(sizes[fitting].sum())
        taken |= fitting
    return list(np.flatnonzero(np.isin(hashes, hashes[drawn[taken]])).tolist())


def order(rows: int, epoch: int, *, shuffle: bool, seed: int) -> Numbers:
    generator = np.random.default_rng([seed, _ORDER, epoch])
    return generator.permutation(rows) if shuffle else np.arange(rows)


def batches(rows: int, batch_size: int, *, shuffle: bool, seed: int) -> Iterator[list[int]]:
    """The rows of each step, without end. An epoch's last batch may be smaller."""
    for epoch in itertools.count():
        numbers = order(rows, epoch, shuffle=shuffle, seed=seed)
        for start in range(0, rows, batch_size):
            yield numbers[start : start + batch_size].tolist()
