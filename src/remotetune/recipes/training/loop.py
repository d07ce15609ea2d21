"""The training loop, written once for both engines."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from remotetune.errors import TrainingError
from remotetune.recipes.config import Packing, TuningConfig
from remotetune.recipes.data import split
from remotetune.recipes.data.pack import Bin, pack
from remotetune.recipes.data.tokenize import Example
from remotetune.recipes.engines.base import Engine
from remotetune.recipes.notices import notice
from remotetune.recipes.team import ALONE, Team
from remotetune.recipes.training.progress import Progress
from remotetune.recipes.training.result import StepMetrics
from remotetune.recipes.training.schedule import Schedule

MOST_SKIPS_IN_A_ROW = 10


@dataclass(frozen=True)
class Layout:
    """How rows become bins. It changes speed and memory, and not the loss."""

    packing: Packing
    bin_tokens: int
    team: Team

    @classmethod
    def choose(
        cls, engine: Engine, config: TuningConfig, examples: Sequence[Example], team: Team = ALONE
    ) -> Self:
        bin_tokens = config.train.micro_batch_tokens or (512 if engine.device.is_cpu else 2048)
        packing = config.data.packing
        longest = max(len(run.ids) for example in examples for run in example.runs)
        fullest = min(bin_tokens, sum(example.tokens for example in examples))
        if packing != "none" and not engine.can_pack(fullest, longest):
            notice("This model gives other results for packed rows, so rows are padded instead.")
            packing = "none"
        return cls(packing, bin_tokens, team)

    def bins(self, examples: Sequence[Example]) -> Iterator[Bin]:
        """This host's share of them."""
        return pack(self.team.share(examples), self.packing, self.bin_tokens)


@dataclass(frozen=True)
class Totals:
    steps: int
    skipped_steps: int
    train_loss: float
    eval_loss: float | None
    tokens_per_second: float


def mean_loss(engine: Engine, layout: Layout, examples: Sequence[Example]) -> float | None:
    """The mean negative log-likelihood per learned token, if there is one and it is finite."""
    total = sum(engine.forward(batch).sum(dtype=np.float64) for batch in layout.bins(examples))
    labels = sum(example.labels for example in examples)
    return _finite(-layout.team.sum(float(total)) / labels) if examples else None


def train(
    engine: Engine,
    layout: Layout,
    config: TuningConfig,
    examples: Sequence[Example],
    held_out: Sequence[Example],
    record: Callable[[StepMetrics], None],
) -> Totals:
    settings = config.train
    schedule = Schedule(settings, len(examples))
    order = split.batches(
        len(examples), settings.batch_size, shuffle=config.data.shuffle, seed=config.seed
    )
    losses: list[float] = []
    tokens, busy, skips_in_a_row, eval_loss = 0, 0.0, 0, None
    if schedule.warmup_steps > schedule.steps:
        notice("The warm-up is longer than the run, so the learning rate never reaches its peak.")
    started = time.monotonic()
    with Progress(schedule.steps) as progress:
        for step, indices in enumerate(itertools.islice(order, schedule.steps), 1):
            rows = [examples[index] for index in indices]
            rate = schedule.learning_rate(step)
            step_started = time.monotonic()
            # Every bin is weighted by the whole batch, so that its size does not matter.
            weight = 1 / sum(row.labels for row in rows)
            parts = [engine.forward_backward(batch, weight) for batch in layout.bins(rows)]
            loss, norm = layout.team.sum(sum(map(float, parts))), engine.gradient_norm()
            skipped = not math.isfinite(loss + norm)
            if skipped:
                engine.discard_gradient()
                notice(f"Step {step} is skipped, because its loss or gradient is not finite.")
            else:
                limit = settings.max_grad_norm or math.inf
                engine.optim_step(rate, limit / norm if norm > limit else 1.0)
                losses.append(loss)
            busy += time.monotonic() - step_started
            tokens += sum(row.tokens for row in rows)

            due = step == schedule.steps or (
                settings.eval_every and step % settings.eval_every == 0
            )
            eval_loss = mean_loss(engine, layout, held_out) if due else None
            elapsed = time.monotonic() - started
            metrics = StepMetrics(
                step, _finite(loss), rate, _finite(norm), elapsed, eval_loss, skipped
            )
            record(metrics)
            progress.show(metrics, tokens / busy)
            skips_in_a_row = skips_in_a_row + 1 if skipped else 0
            if skips_in_a_row == MOST_SKIPS_IN_A_ROW:
                raise _diverged(f"{skips_in_a_row} steps in a row, up to step {step}")
    steps = schedule.steps
    if 2 * len(losses) < steps:
        raise _diverged(f"{steps - len(losses)} of {steps} steps")
    if held_out and eval_loss is None:
        raise _diverged("the eval rows at the end")
    return Totals(steps, steps - len(losses), sum(losses) / len(losses), eval_loss, tokens / busy)


def _diverged(when: str) -> TrainingError:
    return TrainingError(
        f"The loss or gradient was not finite for {when}.\n"
        "  Lower train.learning_rate, or set model.dtype='float32'."
    )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
