"""The steps after which a run evaluates. They follow from token counts, and not from a clock."""

import math

from remotetune.recipes.engines.sampler import SMALL
from remotetune.recipes.planning.run_spec import RunSpec
from remotetune.recipes.planning.workload import Workload
from remotetune.recipes.tasks.base import Task

_SHARE = 0.1
_MOST = 20
# For a run that is to be steered by its evaluations.
_FEWEST_IF_ASKED = 10
# Work counts in tokens of a forward pass. A step of decoding reads every weight for a few rows.
_TO_TRAIN = 3
_TO_DECODE = 256


def eval_steps(run: RunSpec, task: Task) -> list[int]:
    """The last step is one. The model is also evaluated before the first."""
    workload, settings = Workload(task, run.config, "none"), run.config.train
    steps = workload.schedule.steps
    if not task.held_out:
        return []
    if settings.eval_every is not None:
        return [n for n in range(1, steps) if workload.schedule.is_due(settings.eval_every, n)] + [
            steps
        ]
    if run.begun and run.begun.get("eval_steps") and run.begun["train"]["eval_every"] is None:
        return list(run.begun["eval_steps"])
    allowed = _TO_TRAIN * workload.tokens * _SHARE / (1 - _SHARE)
    count = min(
        int(allowed / _work(task, is_scored=bool(run.config.metrics) or task.evaluates_answers)),
        _MOST,
    )
    if settings.patience or settings.best_by:
        count = max(count, _FEWEST_IF_ASKED, 3 * (settings.patience or 0))
    count = min(max(count, 1), steps)
    return [math.ceil(steps * n / count) for n in range(1, count + 1)]


def _work(task: Task, *, is_scored: bool) -> int:
    """Of one evaluation, if every answer were of the greatest length."""
    tokens = int(task.held_out.lengths.sum())
    if not is_scored:
        return tokens
    decoding = math.ceil(len(task.held_out) / SMALL.rows) * task.answer_tokens * _TO_DECODE
    return 2 * tokens - int(task.held_out.labels.sum()) + decoding
