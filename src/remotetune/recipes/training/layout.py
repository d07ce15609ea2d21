"""Runs examples through an engine in bins. That changes speed and memory, and not the loss."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from remotetune.recipes.config import TuningConfig
from remotetune.recipes.data.pack import Bin, pack
from remotetune.recipes.data.tokenize import Example
from remotetune.recipes.engines.base import Engine, Loss
from remotetune.recipes.notices import notice
from remotetune.recipes.sections import Packing
from remotetune.recipes.team import ALONE, Team, Vector


@dataclass(frozen=True)
class Layout:
    packing: Packing
    bin_tokens: int
    team: Team
    paired: bool

    @classmethod
    def choose(
        cls,
        engine: Engine,
        config: TuningConfig,
        examples: Sequence[Example],
        team: Team = ALONE,
        *,
        paired: bool = False,
    ) -> Self:
        bin_tokens = config.train.micro_batch_tokens or (512 if engine.device.is_cpu else 2048)
        packing = config.data.packing
        longest = max(len(run.ids) for example in examples for run in example.runs)
        fullest = min(bin_tokens, sum(example.tokens for example in examples))
        if packing != "none" and not engine.can_pack(fullest, longest):
            notice("This kind of model cannot take packed rows, so they are padded instead.")
            packing = "none"
        return cls(packing, bin_tokens, team, paired)

    def bins(self, examples: Sequence[Example]) -> Iterator[Bin]:
        """This process's share of them."""
        return pack(
            examples, self.packing, self.bin_tokens, paired=self.paired, share=self.team.share
        )

    def forward(self, engine: Engine, examples: Sequence[Example]) -> Vector:
        """Each run's log-probability."""
        sums = np.zeros(sum(len(example.runs) for example in examples), np.float32)
        for batch in self.bins(examples):
            np.add.at(sums, batch.runs, engine.forward(batch))
        return self.team.total(sums) if examples else sums

    def backward(self, engine: Engine, examples: Sequence[Example], loss: Loss) -> Vector:
        """Add up the loss's gradient, and return each run's log-probability."""
        pending = []
        for batch in self.bins(examples):
            present = np.isin(np.arange(len(loss.terms)), batch.runs)
            part = dataclasses.replace(loss, terms=loss.terms * present[:, None])
            pending.append((batch, engine.forward_backward(batch, part)))
        sums = np.zeros(len(loss.terms), np.float32)
        for batch, scores in pending:
            np.add.at(sums, batch.runs, scores())
        return self.team.total(sums)
