"""The training loop, which drives a `Trainer` for every task and both engines."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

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
from remotetune.recipes.training.gradient import Batch
from remotetune.recipes.training.progress import Progress
from remotetune.recipes.training.trainer import Trainer

MAX_SKIPS_IN_A_ROW = 10


@dataclass(frozen=True)
class Loop:
    trainer: Trainer
    task: Task
    config: TuningConfig
    progress: Progress
    evaluator: Evaluator

    @property
    def engine(self) -> Engine:
        return self.trainer._engine

    @property
    def microbatcher(self) -> Microbatcher:
        return self.trainer._microbatcher

    @property
    def schedule(self) -> Schedule:
        return Schedule.of(self.config, len(self.task.training))

    def batches(self, start: int, stop: int) -> Iterator[list[int]]:
        """The rows of each step after `start`, up to `stop`."""
        config, rows = self.config, len(self.task.training)
        order = sampling.batches(
            rows, config.train.batch_size, shuffle=config.data.shuffle, seed=config.seed
        )
        repeats = self.schedule.repeats
        order = (batch for batch in order for _ in range(repeats))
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
            for step, rows in enumerate(self._prefetched(state.step, reader), state.step + 1):
                if self.evaluator.is_out_of_patience(state):
                    break
                with contextlib.ExitStack() as stack:
                    if step in settings.profile_steps:
                        stack.enter_context(self.engine.profiling(traces / f"step-{step}"))
                    step_started = time.monotonic()
                    line = self._step(step, rows, state)
                    state.busy_seconds += time.monotonic() - step_started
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
        if state.history[-1].get("eval_loss", 0) is None:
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

    def _step(self, step: int, rows: Step, state: TrainState) -> Metrics:
        model = self.engine, self.microbatcher
        learned = self.task.prepare(*model, rows, step)
        batch = Batch(learned, functools.partial(self.task.accumulate, *model, learned))
        metrics = self.trainer.forward_backward(batch)
        line = self.trainer.optim_step(self.schedule.learning_rate(step))
        state.tokens += sum(example.tokens for example in learned.examples)
        state.loss_scale = self.trainer._loss_scale
        return {"step": step} | finite(metrics) | line


def _diverged(when: str) -> TrainingError:
    return TrainingError(
        f"The loss or gradient was not finite for {when}.\n"
        "  Lower train.learning_rate, or set model.dtype='float32'."
    )
