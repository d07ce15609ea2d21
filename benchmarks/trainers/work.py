"""What every trainer is given, and what it reports."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from remotetune import TuningConfig
from remotetune.recipes.data.loading import load_dataset
from remotetune.recipes.data.preference_pairs import pair_example
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.models.model_info import Model

LEARNING_RATE = 2e-4
BETA = 0.1


@dataclass(frozen=True)
class Work:
    task: str
    model: str
    # Exactly the rows of the steps, in their order.
    data: Path
    adapter: Path
    # The first is not timed.
    steps: int
    batch_size: int
    quantize: str = "none"
    # For grpo, the limit of a completion.
    completion_tokens: int = 0

    def batches(self) -> list[list[Example]]:
        config = TuningConfig(task=self.task, model=self.model)
        encoder = Model.open(config.model).load_encoder(config.data.max_length)
        examples = [
            pair_example(row, encoder, config.dpo) if self.task == "dpo" else encoder.example(row)
            for row in load_dataset(self.data, config.data, self.task)
        ]
        size = self.batch_size
        return [examples[step * size : (step + 1) * size] for step in range(self.steps)]


@dataclass(frozen=True)
class Measurement:
    # Of each step that is timed.
    seconds: list[float]
    last_loss: float
    peak_bytes: int
    # For grpo, the mean length of one.
    completion_tokens: float = 0


def gaps(clock: Sequence[float]) -> list[float]:
    """The seconds of each step but the first, from when each ended."""
    return [later - earlier for earlier, later in itertools.pairwise(clock)]
