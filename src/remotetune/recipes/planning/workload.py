"""What a run's steps hold, from its tokenized rows."""

import itertools
from dataclasses import dataclass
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

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.config.train, len(self.task.training))

    @cached_property
    def visits(self) -> Numbers:
        """How often the run takes each example."""
        rows, config = self.schedule.rows, self.config
        epochs, steps = divmod(self.schedule.steps, self.schedule.steps_per_epoch)
        visits = np.full(rows, epochs)
        order = sampling.order(rows, epochs, shuffle=config.data.shuffle, seed=config.seed)
        visits[order[: steps * config.train.batch_size]] += 1
        return visits

    @cached_property
    def tokens(self) -> int:
        """The rows' own, over the whole run."""
        return int(self.visits @ self.task.training.lengths)

    @property
    def padded_tokens(self) -> int:
        """If each step's rows were padded to its longest, as most trainers do."""
        lengths = ([len(x.ids) - 1 for one in step for x in one.sequences] for step in self._sample)
        return self._scaled(sum(max(step) * len(step) for step in lengths))

    def packed(self, micro_batch_tokens: int, dp_size: int, max_length: int | None) -> Packed:
        """`max_length` may be lower than the one that the rows were tokenized with."""

        def shapes(whole: list[Example]) -> list[Shape]:
            examples = [one.head(max_length) for one in whole] if max_length else whole
            packer = Packer(examples, self.packing, paired=self.task.paired)
            return [one for group in packer.shapes(micro_batch_tokens, dp_size) for one in group]

        sampled = [shape for step in self._sample for shape in shapes(step)]
        training = self.task.training
        longest = training[int((training.lengths * (self.visits > 0)).argmax())]
        largest = max([*sampled, *shapes([longest])], key=lambda one: one.rows * one.length)
        return Packed(self._scaled(sum(one.rows * one.length for one in sampled)), largest)

    @cached_property
    def _sample(self) -> list[list[Example]]:
        config, total, size = self.config, self.schedule.rows, self.config.train.batch_size
        steps = sampling.batches(total, size, shuffle=config.data.shuffle, seed=config.seed)
        count = min(self.schedule.steps, max(1, _SAMPLED // size))
        return [[self.task.training[n] for n in rows] for rows in itertools.islice(steps, count)]

    def _scaled(self, count: int) -> int:
        sampled = sum(example.tokens for step in self._sample for example in step)
        return round(count * self.tokens / sampled)
