"""What a run's steps hold, from its tokenized rows."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from remotetune.recipes.config.lr_schedule import Schedule
from remotetune.recipes.config.sections import Packing
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data import sampling
from remotetune.recipes.data.dataset import Numbers
from remotetune.recipes.data.packing import Packer, Shape
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.tasks.base import Task

# The rows that are really packed. The others are taken to pack as these do.
_SAMPLED = 2000
# Those whose steps are timed, in at least so many steps.
_TIMED, _TIMED_STEPS = 256, 4
_EPOCHS_SEARCHED = 10

# The microbatches of a step, by group.
Groups = list[list[Shape]]


@dataclass(frozen=True)
class Packed:
    # Over the whole run, with padding.
    tokens: int
    largest: Shape


@dataclass(frozen=True)
class Workload:
    task: Task
    config: TuningConfig
    packing: Packing
    _packers: dict[int | None, list[Packer]] = field(default_factory=dict, init=False)
    _packed: dict[tuple[int, int, int | None], Packed] = field(default_factory=dict, init=False)
    _first: dict[tuple[int, int, int | None], list[Groups]] = field(
        default_factory=dict, init=False
    )

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule.of(self.config, len(self.task.training))

    @cached_property
    def visits(self) -> Numbers:
        """How often the run takes each example."""
        rows, config = self.schedule.rows, self.config
        epochs, steps = divmod(self.schedule.steps, self.schedule.steps_per_epoch)
        repeats = self.schedule.repeats
        visits = np.full(rows, epochs * repeats)
        order = sampling.order(rows, epochs, shuffle=config.data.shuffle, seed=config.seed)
        before = np.arange(rows) // config.train.batch_size * repeats
        visits[order] += np.clip(steps - before, 0, repeats)
        return visits

    @cached_property
    def tokens(self) -> int:
        """The rows' own, over the whole run."""
        return int(self.visits @ self._lengths)

    @property
    def padded_tokens(self) -> int:
        """If each step's rows were padded to its longest, as most trainers do."""
        lengths = ([len(x.ids) - 1 for one in step for x in one.sequences] for step in self._sample)
        return self._scaled(sum(max(step) * len(step) for step in lengths))

    def packed(self, micro_batch_tokens: int, dp_size: int, max_length: int | None) -> Packed:
        """`max_length` may be lower than the one that the rows were tokenized with."""
        if (key := (micro_batch_tokens, dp_size, max_length)) not in self._packed:
            steps = [
                [one for group in packer.shapes(micro_batch_tokens, dp_size) for one in group]
                for packer in self._packers_for(max_length)
            ]
            tokens = sum(one.tokens for step in steps[: len(self._sample)] for one in step)
            self._packed[key] = Packed(self._scaled(tokens), _largest(itertools.chain(*steps)))
        return self._packed[key]

    def first_steps(
        self, micro_batch_tokens: int, dp_size: int, max_length: int | None
    ) -> tuple[list[Groups], int]:
        """Enough of them to compare times by, and their rows' own tokens."""
        sample = self._sample[: max(_TIMED_STEPS, _TIMED // self.config.train.batch_size)]
        if (key := (micro_batch_tokens, dp_size, max_length)) not in self._first:
            packers = self._packers_for(max_length)[: len(sample)]
            self._first[key] = [packer.shapes(micro_batch_tokens, dp_size) for packer in packers]
        return self._first[key], sum(example.tokens for step in sample for example in step)

    def largest_at_first(
        self, micro_batch_tokens: int, dp_size: int, max_length: int | None
    ) -> Shape:
        """Of those steps' microbatches, and the longest row's."""
        steps, _ = self.first_steps(micro_batch_tokens, dp_size, max_length)
        longest = self._packers_for(max_length)[-1].shapes(micro_batch_tokens, dp_size)
        return _largest(one for step in (*steps, longest) for group in step for one in group)

    def _packers_for(self, max_length: int | None) -> list[Packer]:
        """Of the sampled steps, and then of what may take more memory than they do."""
        if max_length not in self._packers:
            longest = self.task.planned(int((self._lengths * (self.visits > 0)).argmax()))
            steps = [*self._sample, list(map(self.task.planned, self._heaviest_step())), [longest]]
            if max_length:
                steps = [[one.head(max_length) for one in step] for step in steps]
            paired = self.task.paired
            self._packers[max_length] = [Packer(x, self.packing, paired=paired) for x in steps]
        return self._packers[max_length]

    @cached_property
    def _lengths(self) -> Numbers:
        return self.task.planned_sizes[0]

    def _heaviest_step(self) -> list[int]:
        config, schedule, lengths = self.config, self.schedule, self._lengths
        size, found = config.train.batch_size, []
        for epoch in range(min(_EPOCHS_SEARCHED, -(-schedule.steps // schedule.steps_per_epoch))):
            order = sampling.order(
                schedule.rows, epoch, shuffle=config.data.shuffle, seed=config.seed
            )
            order = order[: (schedule.steps - epoch * schedule.steps_per_epoch) * size]
            totals = np.add.reduceat(lengths[order], np.arange(0, len(order), size))
            start = int(totals.argmax()) * size
            found.append((int(totals.max()), order[start : start + size].tolist()))
        return list(max(found)[1])

    @cached_property
    def _sample(self) -> list[list[Example]]:
        config, total, size = self.config, self.schedule.rows, self.config.train.batch_size
        steps = sampling.batches(total, size, shuffle=config.data.shuffle, seed=config.seed)
        count = min(self.schedule.steps, max(1, _SAMPLED // size // self.task.sequences_per_row))
        return [list(map(self.task.planned, rows)) for rows in itertools.islice(steps, count)]

    def _scaled(self, count: int) -> int:
        sampled = sum(example.tokens for step in self._sample for example in step)
        return round(count * self.tokens / sampled)


def _largest(shapes: Iterable[Shape]) -> Shape:
    """With the most labels that any has."""
    every = list(shapes)
    return max(every, key=lambda one: one.tokens)._replace(labels=max(x.labels for x in every))
