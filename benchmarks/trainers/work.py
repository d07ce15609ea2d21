"""What every trainer is given, and what it reports."""

import itertools
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from remotetune import TuningConfig
from remotetune.recipes.data.loading import load_dataset
from remotetune.recipes.data.preference_pairs import pair_example
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.models.model_info import Model

T = TypeVar("T")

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


def gaps(clock: Sequence[float]) -> list[float]:
    """The seconds of each step but the first, from when each ended."""
    return [later - earlier for earlier, later in itertools.pairwise(clock)]


def isolated(engine: str, function: Callable[..., T], *arguments: Any) -> T:
    """In a new process, so that the peak memory is its own. It is heard only if it fails."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_quietly, engine, function, *arguments).result()


def _quietly(engine: str, function: Callable[..., T], *arguments: Any) -> T:
    if engine == "jax":  # As on a host with that extra alone. transformers and Tunix would load it.
        sys.modules["torch"] = None
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled")
    with tempfile.TemporaryFile("w+") as said:
        for stream in (1, 2):
            os.dup2(said.fileno(), stream)
        try:
            return function(*arguments)
        except Exception:
            said.seek(0)
            raise RuntimeError(f"{said.read()[-2000:]}\n{traceback.format_exc()}") from None
