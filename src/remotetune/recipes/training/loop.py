"""The training loop, written once for every task and both engines."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from remotetune.display.status import TRAINING
from remotetune.errors import TrainingError
from remotetune.recipes.config.lr_schedule import Schedule
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data import sampling
from remotetune.recipes.engines.base import Engine
from remotetune.recipes.engines.microbatching import Microbatcher, Step
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.output.checkpoint import TrainState
from remotetune.recipes.output.metrics import Metrics, finite
from remotetune.recipes.tasks.base import Task
from remotetune.recipes.training.checkpointer import Checkpointer
from remotetune.recipes.training.evaluator import Evaluator
from remotetune.recipes.training.progress import Progress

MAX_SKIPS_IN_A_ROW = 10
# float16 gradients are scaled up so that they do not round to zero.
LARGEST_LOSS_SCALE = 2.0**16
STEPS_BETWEEN_DOUBLINGS = 200


@dataclass(frozen=True)
class Loop:
    engine: Engine
    task: Task
    microbatcher: Microbatcher
    config: TuningConfig
    progress: Progress
    evaluator: Evaluator

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.config.train, len(self.task.training))

    def batches(self, start: int, stop: int) -> Iterator[list[int]]:
        """The rows of each step after `start`, up to `stop`."""
        config, rows = self.config, len(self.task.training)
        order = sampling.batches(
            rows, config.train.batch_size, shuffle=config.data.shuffle, seed=config.seed
        )
        return itertools.islice(order, start, min(stop, self.schedule.steps))

    def run(
        self, state: TrainState, log: Callable[[Metrics], None], saver: Checkpointer, traces: Path
    ) -> None:
        """Take the steps that `state` has not, and keep it up to date."""
        settings, schedule = self.config.train, self.schedule
        if schedule.warmup_steps > schedule.steps:
            notice(
                "The warm-up is longer than the run, so the learning rate never reaches its peak."
            )
        if late := [step for step in settings.profile_steps if step > schedule.steps]:
            notice(f"The run has {schedule.steps} steps, so step {late[0]} is not profiled.")
        started = time.monotonic() - (state.history[-1]["elapsed"] if state.history else 0)
        self.progress.begin(schedule.steps, state)
        with ThreadPoolExecutor(1) as reader:
            for step, batch in enumerate(self._prefetched(state.step, reader), state.step + 1):
                if self.evaluator.is_out_of_patience(state):
                    break
                with contextlib.ExitStack() as stack:
                    if step in settings.profile_steps:
                        stack.enter_context(self.engine.profiling(traces / f"step-{step}"))
                    step_started = time.monotonic()
                    line = self._step(step, batch, state)
                    state.busy_seconds += time.monotonic() - step_started
                state.tokens += sum(example.tokens for example in batch.examples)
                # The weights have changed, so the step counts even if its evaluation is cut short.
                state.history.append(line)
                line["elapsed"] = time.monotonic() - started
                self.evaluator.evaluate_if_due(state)
                line["elapsed"] = time.monotonic() - started
                log(line)
                self.progress.stepped(state)

                recent = state.history[-MAX_SKIPS_IN_A_ROW:]
                if sum("skipped" in line for line in recent) == MAX_SKIPS_IN_A_ROW:
                    raise _diverged(f"{MAX_SKIPS_IN_A_ROW} steps in a row, up to step {step}")
                is_last = step == schedule.steps or self.evaluator.is_out_of_patience(state)
                if saver.is_due(schedule, is_last=is_last):
                    self.progress.phase("saving", silent=True)
                    saver.save()
                    self.progress.phase(TRAINING, silent=True)
                self.microbatcher.stop.check()
        if 2 * len(state.losses) < state.step:
            raise _diverged(f"{state.step - len(state.losses)} of {state.step} steps")
        if self.task.held_out and state.history[-1].get("eval_loss") is None:
            raise _diverged("the eval rows at the end")

    def _prefetched(self, start: int, reader: ThreadPoolExecutor) -> Iterator[Step]:
        """A step's rows are read and packed while the step before it runs."""
        started = (
            reader.submit(self.microbatcher.step, self.engine, self.task.training, rows)
            for rows in self.batches(start, self.schedule.steps)
        )
        for current, _ in itertools.pairwise(itertools.chain(started, [None])):
            assert current
            yield current.result()

    def _step(self, step: int, batch: Step, state: TrainState) -> Metrics:
        engine, rate = self.engine, self.schedule.learning_rate(step)
        scale = 1.0
        if engine.dtype == "float16":
            growth = 2 if step % STEPS_BETWEEN_DOUBLINGS == 0 else 1
            scale = min((state.loss_scale or LARGEST_LOSS_SCALE) * growth, LARGEST_LOSS_SCALE)
        metrics, norm = self._gradient(step, batch, scale)
        # An overflow costs another try and not the step, so the curve is that of float32.
        while scale > 1 and math.isfinite(metrics["loss"]) and not math.isfinite(norm):
            engine.discard_gradient()
            scale /= 2
            metrics, norm = self._gradient(step, batch, scale)
        line: Metrics = {"step": step}
        line |= finite(metrics | {"learning_rate": rate, "grad_norm": norm})
        if engine.dtype == "float16":
            line["loss_scale"] = scale
        if math.isfinite(metrics["loss"] + norm):
            # A skipped step says nothing of the scale, since none would have served.
            state.loss_scale = line.get("loss_scale")
            limit = self.config.train.max_grad_norm or math.inf
            engine.optim_step(rate, (limit / norm if norm > limit else 1.0) / scale)
            return line
        engine.discard_gradient()
        notice(f"Step {step} is skipped, because its loss or gradient is not finite.")
        return line | {"skipped": True}

    def _gradient(self, step: int, batch: Step, scale: float) -> tuple[Metrics, float]:
        # Drawn from the step, so that a resumed run needs no stored random state.
        entropy = np.random.SeedSequence([self.config.seed, step])

        def find() -> tuple[Metrics, float]:
            self.engine.seed_dropout(int(entropy.generate_state(1)[0]) >> 1)
            metrics = self.task.accumulate(self.engine, self.microbatcher, batch, scale)
            return metrics, self.engine.gradient_norm() / scale

        return self.microbatcher.within_memory(self.engine, batch, find)


def _diverged(when: str) -> TrainingError:
    return TrainingError(
        f"The loss or gradient was not finite for {when}.\n"
        "  Lower train.learning_rate, or set model.dtype='float32'."
    )
