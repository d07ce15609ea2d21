"""Runs examples through an engine in microbatches, which change speed and memory, not the loss."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt

from remotetune.recipes.config.sections import Packing
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.packing import Packer
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.distributed.preemption import Stop
from remotetune.recipes.distributed.process_group import SINGLE_PROCESS, ProcessGroup, Vector
from remotetune.recipes.engines.base import Engine, Loss, MicrobatchGroup, TokenLogprobs
from remotetune.recipes.messages.notices import notice

# Agreeing whether to stop makes processes wait for each other, and empties a pipeline.
_GROUPS_BETWEEN_CHECKS = 4


@dataclass(frozen=True)
class Step:
    """The rows of one optimizer step, in their microbatches."""

    rows: list[int]
    examples: list[Example]
    groups: list[MicrobatchGroup]


@dataclass(frozen=True)
class Microbatcher:
    packing: Packing
    micro_batch_tokens: int
    process_group: ProcessGroup
    paired: bool
    stop: Stop

    @classmethod
    def choose(
        cls,
        engine: Engine,
        config: TuningConfig,
        sequence_lengths: npt.ArrayLike,
        process_group: ProcessGroup = SINGLE_PROCESS,
        *,
        paired: bool = False,
    ) -> Self:
        limit, packing = microbatch_limit(config, on_cpu=engine.device.is_cpu), config.data.packing
        longest, fullest = int(np.max(sequence_lengths)), min(limit, int(np.sum(sequence_lengths)))
        if packing != "none" and not process_group.broadcast(engine.can_pack(fullest, longest)):
            notice("This kind of model cannot take packed rows, so they are padded instead.")
            packing = "none"
        return cls(packing, limit, process_group, paired, Stop(process_group))

    def forward(self, engine: Engine, examples: Sequence[Example]) -> Vector:
        """Each sequence's log-probability."""
        sequences = sum(len(example.sequences) for example in examples)
        return self._summed(engine.forward, engine, examples, (sequences,))

    def classify(self, engine: Engine, examples: Sequence[Example], classes: int) -> Vector:
        """The log-probability of each class, for each example."""
        return self._summed(engine.classify, engine, examples, (len(examples), classes))

    def step(self, engine: Engine, training: Sequence[Example], rows: list[int]) -> Step:
        examples = [training[row] for row in rows]
        return Step(rows, examples, list(self._groups(engine, examples)))

    def backward(self, engine: Engine, step: Step, loss: Loss) -> Vector:
        """Add up the loss's gradient, and return each sequence's log-probability."""
        totals = np.zeros(len(loss.loss_inputs), np.float32)
        earlier: Callable[[], TokenLogprobs] = list
        for groups in self._in_chunks(engine, step.groups):
            # The device has its next work before we wait for the last.
            started = engine.forward_backward(groups, loss)
            _add(totals, earlier())
            earlier = started
        _add(totals, earlier())
        return self.process_group.all_reduce(totals)

    def _summed(
        self,
        compute: Callable[[list[MicrobatchGroup]], TokenLogprobs],
        engine: Engine,
        examples: Sequence[Example],
        shape: tuple[int, ...],
    ) -> Vector:
        totals = np.zeros(shape, np.float32)
        for groups in self._in_chunks(engine, self._groups(engine, examples)):
            _add(totals, compute(groups))
        return self.process_group.all_reduce(totals) if examples else totals

    def _groups(self, engine: Engine, examples: Sequence[Example]) -> Iterator[MicrobatchGroup]:
        packer = Packer(examples, self.packing, paired=self.paired)
        return packer.groups(self.micro_batch_tokens, engine.mesh.dp_size)

    def _in_chunks(
        self, engine: Engine, every: Iterable[MicrobatchGroup]
    ) -> Iterator[list[MicrobatchGroup]]:
        """A few at a time, so that a long step or evaluation can be broken off between them."""
        groups = iter(every)
        at_once = _GROUPS_BETWEEN_CHECKS * engine.mesh.pp if self.process_group.size > 1 else 1
        for number in itertools.count():
            some: list[MicrobatchGroup] = list(itertools.islice(groups, at_once))
            if not some:
                return
            if number:
                self.stop.check()
            yield some


def microbatch_limit(config: TuningConfig, *, on_cpu: bool) -> int:
    return config.train.micro_batch_tokens or (512 if on_cpu else 2048)


def _add(totals: Vector, results: TokenLogprobs) -> None:
    for batch, logps in results:
        np.add.at(totals, batch.sequence_ids, logps)
