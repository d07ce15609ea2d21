"""The share of the dp ranks' time that goes to useful tokens, counted with the real packer.

The ranks take a microbatch each and wait for the largest. A token is useful once: a prefix that
several microbatches compute again counts as waste, as waiting does.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from remotetune.recipes.config.sections import DEFAULT_MODEL, DataConfig, ModelConfig
from remotetune.recipes.data import sampling
from remotetune.recipes.data.loading import load_dataset
from remotetune.recipes.data.packing import Packer, pack
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.models.model_info import Model

HEADER = ("Rows", "Rows a step", "Ranks", "By stride", "By length", "Busy, by length")
# The rows of a step, and the ranks.
_CASES = ((64, 8), (8, 8), (8, 16))
_MICROBATCH = 2048
_ROWS = 6400
_MEDIAN, _SIGMA = 150, 0.8

# The tokens of each microbatch, by group.
_Sizes = list[list[int]]


def rows(data: Path | None = None, model: str = DEFAULT_MODEL) -> list[list[str]]:
    """The cells under `HEADER`. With a folder of data, also those of its instructions."""
    sources = {f"log-normal, median {_MEDIAN} tokens": _log_normal()}
    if data:
        sources["instructions"] = _instructions(data / "instructions.json", model)
    found = []
    for (name, examples), (size, ranks) in itertools.product(sources.items(), _CASES):
        steps = list(_steps(examples, size))
        before, _ = _shares(steps, ranks, _by_stride)
        shares = before, *_shares(steps, ranks, _by_length)
        found.append([name, str(size), str(ranks), *(f"{share:.0%}" for share in shares)])
    return found


def _shares(
    steps: list[list[Example]], ranks: int, deal: Callable[[list[Example], int], _Sizes]
) -> tuple[float, float]:
    """Of the ranks' time: what goes to useful tokens, and what goes to any."""
    useful = sum(batch.tokens.size for step in steps for batch in pack(step, "tree", 2**31))
    groups = [group for step in steps for group in deal(step, ranks)]
    taken = ranks * sum(map(max, groups))
    return useful / taken, sum(map(sum, groups)) / taken


def _by_length(step: list[Example], ranks: int) -> _Sizes:
    groups = Packer(step, "tree", paired=False).groups(_MICROBATCH, ranks)
    return [[batch.tokens.size for batch in group if batch] for group in groups]


def _by_stride(step: list[Example], ranks: int) -> _Sizes:
    by_rank = (pack(step[rank::ranks], "tree", _MICROBATCH) for rank in range(ranks))
    return [[x.tokens.size for x in group if x] for group in itertools.zip_longest(*by_rank)]


def _steps(examples: Sequence[Example], size: int) -> Iterator[list[Example]]:
    batches = sampling.batches(len(examples), size, shuffle=True, seed=0)
    for numbers in itertools.islice(batches, len(examples) // size):
        yield [examples[number] for number in numbers]


def _log_normal() -> list[Example]:
    draw = np.random.default_rng(0)
    lengths = draw.lognormal(np.log(_MEDIAN), _SIGMA, _ROWS).clip(2, _MICROBATCH).astype(int)
    return [Example.of_ids(draw.integers(50_000, size=length)) for length in lengths]


def _instructions(path: Path, model: str) -> list[Example]:
    encoder = Model.open(ModelConfig(name=model)).load_encoder(None, {})
    return list(filter(None, map(encoder.example, load_dataset(path, DataConfig(), "sft"))))
