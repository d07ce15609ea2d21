"""Evaluates a run at its steps, keeps the best of them, and says when patience has run out."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.output.checkpoint import TrainState
from remotetune.recipes.output.evaluation import Evaluation
from remotetune.recipes.output.metrics import Metrics, is_better
from remotetune.recipes.tasks.scorer import Scorer
from remotetune.recipes.training.progress import Progress
from remotetune.recipes.training.run_weights import RunWeights


@dataclass(frozen=True)
class Evaluator:
    scorer: Scorer
    weights: RunWeights
    microbatcher: Microbatcher
    progress: Progress
    steps: Collection[int]

    def begin(self, batches: Iterable[list[int]]) -> Evaluation:
        """Before the first step."""
        engine, task = self.weights.engine, self.scorer.task
        self.progress.phase("evaluating", silent=not task.held_out)
        found = task.begin(engine, self.microbatcher, batches)
        return self.scorer.score(engine, self.microbatcher, found)

    def evaluate_if_due(self, state: TrainState) -> None:
        """Completes the last step's line."""
        if not state.step:
            return
        engine, kept, line = self.weights.engine, state.evaluations, state.history[-1]
        if state.step in self.steps and self.scorer.task.main_metric not in line:
            self.progress.phase("evaluating", silent=True)
            found = self.scorer.task.evaluate(engine, self.microbatcher)
            kept.last = self.scorer.score(engine, self.microbatcher, found)
            kept.errors |= kept.last.errors
            line |= kept.last.metrics
        if line.get(self.weights.run.best_by) is None:
            return
        if not kept.best_step or self._beats(line, state.history[kept.best_step - 1]):
            is_last = state.step == max(self.steps, default=0)
            # At its end, a whole model is its own best.
            if (is_last and not engine.initial) or self.weights.keep_as_best(is_last=is_last):
                kept.best_step = state.step

    def is_out_of_patience(self, state: TrainState) -> bool:
        name, patience = self.weights.run.best_by, self.weights.run.config.train.patience
        if not patience or state.step not in self.steps:
            return False
        values = [line[name] for line in state.history if line.get(name) is not None]
        earlier, recent = values[:-patience], values[-patience:]
        return any(not any(is_better(name, new, old) for new in recent) for old in earlier)

    def _beats(self, line: Metrics, best: Metrics) -> bool:
        """A share of a few rows is often the same twice, and the task's own figure then decides."""
        name = self.weights.run.best_by
        name = name if line[name] != best[name] else self.scorer.task.main_metric
        return None not in (line[name], best[name]) and is_better(name, line[name], best[name])
