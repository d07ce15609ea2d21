"""Several sources as one dataset, and an epoch in which each has its share of the rows."""

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from remotetune.errors import DataError
from remotetune.recipes.config.sections import DataConfig, MixSource
from remotetune.recipes.data import cache
from remotetune.recipes.data.dataset import Facts, RowDataset, Writer
from remotetune.recipes.data.loading import joined_digest, load_dataset
from remotetune.recipes.data.schemas.columns import Purpose
from remotetune.recipes.data.sources import Wanted
from remotetune.recipes.messages.notices import notice

_MAX_ROWS = 50_000_000


def load_sources(
    sources: Sequence[DataConfig],
    task: Purpose,
    usual: Sequence[str] = ("train",),
    *,
    keeps_records: bool = False,
) -> RowDataset:
    """Their rows, one source after another. `usual` are the splits to take if none is named."""
    datasets = [
        load_dataset(
            str(one.path),
            one,
            task,
            Wanted(one.config, one.split, usual),
            keeps_records=keeps_records,
        )
        for one in sources
    ]
    if len(datasets) == 1:
        return datasets[0]
    parts = [one.facts for one in datasets]
    key = joined_digest([part.key for part in parts])

    def fill(folder: Path) -> None:
        with contextlib.closing(Writer(folder)) as writer:
            for row in itertools.chain(*datasets):
                writer.add(row)
            unused = dict.fromkeys(name for part in parts for name in part.unused_columns)
            facts = Facts(
                name=" + ".join(part.name for part in parts),
                digest=joined_digest([part.digest for part in parts]),
                key=key,
                columns=parts[0].columns,
                unused_columns=list(unused),
                likelier_task=next(filter(None, (part.likelier_task for part in parts)), None),
                skipped=sum(part.skipped for part in parts),
                sources=[(one.facts.name, len(one)) for one in datasets],
            )
            writer.describe(facts)

    return RowDataset(cache.entry("mix", key, fill))


def weighted(rows: RowDataset, mix: Sequence[MixSource], rng: np.random.Generator) -> RowDataset:
    """The shortest epoch that has every row, and each source in proportion to its weight."""
    if len(mix) < 2 or not any(source.weight for source in mix):
        return rows
    names, sizes = zip(*rows.facts.sources, strict=True)
    groups = np.split(np.arange(len(rows)), np.searchsorted(rows.numbers, np.cumsum(sizes)[:-1]))
    counts = np.array([len(group) for group in groups])
    if not counts.all():
        raise DataError(
            f"Every row of {names[counts.argmin()]} is held out for evaluation.\n"
            "  Give it more rows, or set data.eval to other data or to 0."
        )
    weights = np.array([source.weight or 1 for source in mix])
    wanted = np.round(weights * (counts / weights).max())
    if not wanted.sum() <= _MAX_ROWS:
        raise DataError(
            f"The weights of data.mix make an epoch of {wanted.sum():,.0f} rows, and the limit is "
            f"{_MAX_ROWS:,}.\n  Bring them nearer the sources' sizes, or slice a source's split."
        )
    taken = []
    for group, count in zip(groups, wanted.astype(int), strict=True):
        passes, rest = divmod(count, len(group))
        taken.append(np.concatenate([np.tile(group, passes), rng.permutation(group)[:rest]]))
    shares = (
        f"{name} {share / wanted.sum():.0%} ({count:,} rows, {share / count:.3g} times each)"
        for name, count, share in zip(names, counts, wanted, strict=True)
    )
    notice(f"An epoch of the mix: {', '.join(shares)}.")
    # Spread evenly, so that the shares hold without shuffling too.
    places = np.concatenate([(np.arange(len(some)) + 0.5) / len(some) for some in taken])
    return rows.subset(np.concatenate(taken)[np.argsort(places, kind="stable")])
