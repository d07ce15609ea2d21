"""remotetune, through its recipes and with its defaults."""

import tempfile
import time
from typing import Any
from unittest import mock

from remotetune import TuningResult, recipes
from remotetune.recipes.tasks.dpo import Dpo
from trainers.work import BETA, LEARNING_RATE, Measurement, Work, gaps


def settings(work: Work, engine: str, steps: int, **train: Any) -> dict[str, Any]:
    return {
        "model": {"name": work.model, "adapter": work.adapter, "quantize": work.quantize},
        "data": {"path": work.data, "eval": 0, "shuffle": False},
        "train": {
            "steps": steps,
            "batch_size": work.batch_size,
            "learning_rate": LEARNING_RATE,
            "schedule": "constant",
            "warmup": 0,
            **train,
        },
        "dpo": {"beta": BETA},
        "engine": engine,
        "samples": [],
    }


def tune(work: Work, engine: str, steps: int) -> TuningResult:
    with tempfile.TemporaryDirectory() as output:
        return getattr(recipes, work.task)(**settings(work, engine, steps), output=output)


def measure(work: Work, engine: str) -> Measurement:
    """JAX is timed in a second epoch, when every shape is compiled.

    The peers score DPO's reference in each step, so a step of ours bears its share of that too.
    """
    epochs = 2 if engine == "jax" else 1
    begin, reference = Dpo.begin, [0.0]

    def timed_begin(task: Dpo, engine: Any, microbatcher: Any, steps: Any) -> Any:
        steps = list(steps)
        begin(task, engine, microbatcher, steps if epochs > 1 else steps[:1])
        started = time.monotonic()
        scores = begin(task, engine, microbatcher, steps[1:])
        reference[0] = (time.monotonic() - started) / len(steps[1:])
        return scores

    with mock.patch.object(Dpo, "begin", timed_begin):
        result = tune(work, engine, epochs * work.steps)
    clock = [line["elapsed"] for line in result.history[-work.steps :]]
    return Measurement(
        [seconds + reference[0] for seconds in gaps(clock)],
        result.history[work.steps - 1]["loss"],
        result.metrics["peak_memory_bytes"],
    )
