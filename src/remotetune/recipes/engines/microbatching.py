"""Runs examples through an engine in microbatches, which change speed and memory, not the loss."""

import functools
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
import numpy.typing as npt

from remotetune.recipes.config.sections import Packing
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.packing import Indices, Packer, label_starts
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.distributed.preemption import Stop
from remotetune.recipes.distributed.process_group import SINGLE_PROCESS, ProcessGroup, Vector
from remotetune.recipes.engines.base import Engine, Loss, MicrobatchGroup, TokenLogprobs, TokenLoss
from remotetune.recipes.engines.memory_budget import MemoryBudget
from remotetune.recipes.messages.error_text import first_line
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.messages.oom import is_out_of_memory

T = TypeVar("T")

# Agreeing whether to stop makes processes wait for each other, and empties a pipeline.
_GROUPS_BETWEEN_CHECKS = 4


@dataclass(frozen=True)
class Step:
    """The rows of one optimizer step, in their microbatches."""

    rows: list[int]
    examples: list[Example]
    groups: list[MicrobatchGroup]
    # The limit that they were packed to.
    micro_batch_tokens: int


class _OutOfMemoryError(RuntimeError):
    """Raised in every process at the same point, whichever of them has run out."""


@dataclass(frozen=True)
class Microbatcher:
    packing: Packing
    budget: MemoryBudget
    process_group: ProcessGroup
    paired: bool
    stop: Stop
    # Of a failed pass. Processes that compute a pass together would be left waiting within it.
    can_tell_others: bool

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
        budget, packing = MemoryBudget.of(config, engine), config.data.packing
        are_apart = config.engine == "torch" and not engine.mesh.splits_weights
        can_tell = process_group.size > 1 and are_apart
        made = cls(packing, budget, process_group, paired, Stop(process_group), can_tell)
        if packing != "none" and not made._can_pack(engine, np.asarray(sequence_lengths)):
            notice("This kind of model cannot take packed rows, so they are padded instead.")
            return replace(made, packing="none")
        return made

    def forward(self, engine: Engine, examples: Sequence[Example]) -> Vector:
        """Each sequence's log-probability."""
        sequences = sum(len(example.sequences) for example in examples)
        return self._summed(engine.forward, engine, examples, (sequences,))

    def token_logprobs(
        self, engine: Engine, examples: Sequence[Example], temperature: float
    ) -> Vector:
        """Those of each sequence's labels in turn."""
        starts, compute = (
            label_starts(examples),
            functools.partial(engine.forward, temperature=temperature),
        )
        return self._summed(compute, engine, examples, (int(starts[-1]),), starts)

    def classify(self, engine: Engine, examples: Sequence[Example], classes: int) -> Vector:
        """The log-probability of each class, for each example."""
        return self._summed(engine.classify, engine, examples, (len(examples), classes))

    def step(self, engine: Engine, training: Sequence[Example], rows: list[int]) -> Step:
        examples, limit = [training[row] for row in rows], self.budget.micro_batch_tokens
        return Step(rows, examples, list(self._groups(engine, examples, limit)), limit)

    def backward(self, engine: Engine, step: Step, loss: Loss | TokenLoss) -> Vector:
        """Add up the loss's gradient, and return the log-probabilities that it has read."""
        limit = self.budget.micro_batch_tokens
        is_current = step.micro_batch_tokens == limit
        groups = step.groups if is_current else self._groups(engine, step.examples, limit)
        totals = np.zeros(len(loss.loss_inputs), np.float32)
        starts = loss.starts if isinstance(loss, TokenLoss) else None
        return self._added_up(
            lambda some: engine.forward_backward(some, loss), engine, groups, totals, starts
        )

    def within_memory(self, engine: Engine, step: Step, work: Callable[[], T]) -> T:
        """`work` finds the step's whole gradient. Out of memory, it starts again with less."""
        return self._retrying(
            engine, work, lambda: self._largest(engine, step.examples), trains=True
        )

    def _retrying(
        self,
        engine: Engine,
        work: Callable[[], T],
        largest: Callable[[], tuple[int, int]],
        *,
        trains: bool = False,
    ) -> T:
        """`largest` gives the tokens of the work's largest microbatch, and of its largest row."""
        while True:
            try:
                return work()
            except (RuntimeError, ValueError) as error:
                is_alone = self.process_group.size == 1 and is_out_of_memory(error)
                is_lack = is_alone or isinstance(error, _OutOfMemoryError)
                if not (less := is_lack and self.budget.lower(engine, *largest(), trains=trains)):
                    raise
            # Only now has the traceback let go of the tensors, of which some are in cycles.
            gc.collect()
            if trains:
                engine.discard_gradient()
            notice(f"A device ran out of memory, so the run tries again and goes on with {less}.")

    def _largest(self, engine: Engine, examples: Sequence[Example]) -> tuple[int, int]:
        packer = Packer(examples, self.packing, paired=self.paired)
        groups = packer.shapes(self.budget.micro_batch_tokens, engine.mesh.dp_size)
        return max((x.tokens for group in groups for x in group), default=0), packer.largest_row

    def _can_pack(self, engine: Engine, lengths: npt.NDArray[np.int64]) -> bool:
        def sizes() -> tuple[int, int]:
            return min(self.budget.micro_batch_tokens, int(lengths.sum())), int(lengths.max())

        def probe() -> bool:
            return bool(self.process_group.broadcast(engine.can_pack(*sizes())))

        return self._retrying(engine, probe, sizes)

    def _summed(
        self,
        compute: Callable[[list[MicrobatchGroup]], TokenLogprobs],
        engine: Engine,
        examples: Sequence[Example],
        shape: tuple[int, ...],
        starts: Indices | None = None,
    ) -> Vector:
        def start(some: list[MicrobatchGroup]) -> Callable[[], TokenLogprobs]:
            return compute(some).copy

        def work() -> Vector:
            groups = self._groups(engine, examples, self.budget.micro_batch_tokens)
            return self._added_up(start, engine, groups, np.zeros(shape, np.float32), starts)

        if not examples:
            return np.zeros(shape, np.float32)
        return self._retrying(engine, work, lambda: self._largest(engine, examples))

    def _added_up(
        self,
        start: Callable[[list[MicrobatchGroup]], Callable[[], TokenLogprobs]],
        engine: Engine,
        groups: Iterable[MicrobatchGroup],
        totals: Vector,
        starts: Indices | None,
    ) -> Vector:
        """By sequence, or with `starts` by label.

        A process that runs out of memory still joins each exchange, and says so in the last.
        """
        earlier: Callable[[], TokenLogprobs] = list
        failure = None
        for some in self._in_chunks(engine, groups):
            try:
                # The device has its next work before we wait for the last.
                started = list if failure else start(some)
            except (RuntimeError, ValueError) as error:
                if not (self.can_tell_others and is_out_of_memory(error)):
                    raise
                failure, started = first_line(error), list
            _add(totals, earlier(), starts)
            earlier = started
        _add(totals, earlier(), starts)
        summed = self.process_group.all_reduce(np.append(totals, np.float32(bool(failure))))
        if summed[-1]:
            raise _OutOfMemoryError(f"A process is out of memory. {failure or ''}")
        return summed[:-1].reshape(totals.shape)

    def _groups(
        self, engine: Engine, examples: Sequence[Example], limit: int
    ) -> Iterator[MicrobatchGroup]:
        return Packer(examples, self.packing, paired=self.paired).groups(limit, engine.mesh.dp_size)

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


def _add(totals: Vector, results: TokenLogprobs, starts: Indices | None) -> None:
    for batch, logps in results:
        np.add.at(
            totals, batch.sequence_ids if starts is None else batch.label_numbers(starts), logps
        )
