"""Runs examples through an engine in bins. That changes speed and memory, and not the loss."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt

from remotetune.recipes.config.sections import Packing
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.packing import pack
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.distributed.preemption import Stop
from remotetune.recipes.distributed.process_group import ALONE, Team, Vector
from remotetune.recipes.engines.base import Engine, Loss, Round, Scored
from remotetune.recipes.messages.notices import notice

# Agreeing whether to stop makes processes wait for each other, and empties a pipeline.
_ROUNDS_BETWEEN_CHECKS = 4


@dataclass(frozen=True)
class Step:
    """The rows of one optimizer step, in their bins."""

    rows: list[int]
    examples: list[Example]
    rounds: list[Round]


@dataclass(frozen=True)
class Layout:
    packing: Packing
    bin_tokens: int
    team: Team
    paired: bool
    stop: Stop

    @classmethod
    def choose(
        cls,
        engine: Engine,
        config: TuningConfig,
        run_lengths: npt.ArrayLike,
        team: Team = ALONE,
        *,
        paired: bool = False,
    ) -> Self:
        bin_tokens = tokens_per_bin(config, on_cpu=engine.device.is_cpu)
        packing = config.data.packing
        longest, fullest = int(np.max(run_lengths)), min(bin_tokens, int(np.sum(run_lengths)))
        if packing != "none" and not team.broadcast(engine.can_pack(fullest, longest)):
            notice("This kind of model cannot take packed rows, so they are padded instead.")
            packing = "none"
        return cls(packing, bin_tokens, team, paired, Stop(team))

    def forward(self, engine: Engine, examples: Sequence[Example]) -> Vector:
        """Each run's log-probability."""
        runs = sum(len(example.runs) for example in examples)
        return self._summed(engine.forward, engine, examples, (runs,))

    def classify(self, engine: Engine, examples: Sequence[Example], classes: int) -> Vector:
        """The log-probability of each class, for each example."""
        return self._summed(engine.classify, engine, examples, (len(examples), classes))

    def step(self, engine: Engine, training: Sequence[Example], rows: list[int]) -> Step:
        examples = [training[row] for row in rows]
        return Step(rows, examples, list(self._rounds(engine, examples)))

    def backward(self, engine: Engine, step: Step, loss: Loss) -> Vector:
        """Add up the loss's gradient, and return each run's log-probability."""
        sums = np.zeros(len(loss.terms), np.float32)
        earlier: Callable[[], Scored] = list
        for rounds in self._in_turn(engine, step.rounds):
            # The device has its next work before we wait for the last.
            started = engine.forward_backward(rounds, loss)
            _add(sums, earlier())
            earlier = started
        _add(sums, earlier())
        return self.team.total(sums)

    def _summed(
        self,
        score: Callable[[list[Round]], Scored],
        engine: Engine,
        examples: Sequence[Example],
        shape: tuple[int, ...],
    ) -> Vector:
        sums = np.zeros(shape, np.float32)
        for rounds in self._in_turn(engine, self._rounds(engine, examples)):
            _add(sums, score(rounds))
        return self.team.total(sums) if examples else sums

    def _rounds(self, engine: Engine, examples: Sequence[Example]) -> Iterator[Round]:
        count = engine.mesh.lanes
        shares = (slice(lane, None, count) for lane in range(count))
        lanes = [
            pack(examples, self.packing, self.bin_tokens, paired=self.paired, share=share)
            for share in shares
        ]
        return itertools.zip_longest(*lanes)

    def _in_turn(self, engine: Engine, every: Iterable[Round]) -> Iterator[list[Round]]:
        """A few at a time, so that a long step or evaluation can be broken off between them."""
        rounds = iter(every)
        at_once = _ROUNDS_BETWEEN_CHECKS * engine.mesh.pp if self.team.size > 1 else 1
        for number in itertools.count():
            some: list[Round] = list(itertools.islice(rounds, at_once))
            if not some:
                return
            if number:
                self.stop.check()
            yield some


def tokens_per_bin(config: TuningConfig, *, on_cpu: bool) -> int:
    return config.train.micro_batch_tokens or (512 if on_cpu else 2048)


def _add(sums: Vector, scored: Scored) -> None:
    for batch, scores in scored:
        np.add.at(sums, batch.runs, scores)
