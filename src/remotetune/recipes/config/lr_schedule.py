"""The length of a run, and the learning rate of each step."""

import math
from dataclasses import dataclass
from typing import Self

from remotetune.recipes.config.sections import TrainConfig
from remotetune.recipes.config.tuning_config import TuningConfig


@dataclass(frozen=True)
class Schedule:
    train: TrainConfig
    rows: int
    # How many steps each batch serves.
    repeats: int = 1

    @classmethod
    def of(cls, config: TuningConfig, rows: int) -> Self:
        return cls(config.train, rows, config.grpo.num_iterations if config.task == "grpo" else 1)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.train.batch_size) * self.repeats

    @property
    def steps(self) -> int:
        return self.train.steps or _ceiling((self.train.epochs or 1) * self.steps_per_epoch)

    @property
    def warmup_steps(self) -> int:
        warmup = self.train.warmup
        return _ceiling(warmup * self.steps if warmup < 1 else warmup)

    def is_due(self, interval: int | str | None, step: int) -> bool:
        """Never, for an interval that is a time."""
        every = self.steps_per_epoch if interval == "epoch" else interval
        return isinstance(every, int) and every > 0 and step % every == 0

    def learning_rate(self, step: int) -> float:
        """Steps count from 1, and none has a rate of zero."""
        train, warmup = self.train, self.warmup_steps
        assert train.learning_rate is not None
        if step <= warmup:
            return train.learning_rate * step / warmup
        progress = (step - 1 - warmup) / (self.steps - warmup)
        factors = {
            "constant": 1.0,
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "step": train.decay_factor
            ** ((step - 1) // (train.decay_every or self.steps_per_epoch)),
        }
        return train.learning_rate * factors[train.schedule]


def _ceiling(value: float) -> int:
    return math.ceil(round(value, 9))  # 0.1 * 30 is a hair above 3.
