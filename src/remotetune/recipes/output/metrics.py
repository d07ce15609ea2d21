"""A run's metrics, and their labels and curves, which are the same wherever they are shown."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from remotetune.display.scales import Curves
from remotetune.display.text import counted, size

# Values by name, as in a line of metrics.jsonl.
Metrics = dict[str, Any]


def finite(values: Mapping[str, float]) -> Metrics:
    """A value that is not finite becomes None, since JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def outcome(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    taken = metrics["steps"] - metrics["skipped_steps"]
    speed = f"{metrics['tokens_per_second']:,.0f} tokens/s"
    return [
        ("Train loss", f"{metrics['train_loss']:.4f}, the mean of {counted(taken, 'step')}"),
        *evaluation(metrics),
        ("Speed", f"{speed} with {metrics['engine']} on {metrics['device']}"),
        ("Peak memory", size(metrics["peak_memory_bytes"])),
    ]


def evaluation(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = []
    before, after = metrics["eval_loss_before"], metrics["eval_loss"]
    if before is not None and after is not None:
        rows.append(("Eval loss", f"{before:.4f} before, {after:.4f} after"))
    if metrics.get("eval_accuracy") is not None:
        rows.append(("Eval accuracy", f"{metrics['eval_accuracy']:.1%}"))
    return rows


def curves(history: Sequence[Metrics], metrics: Mapping[str, Any]) -> Curves:
    """By their titles. One that was not measured is empty."""

    def of(name: str) -> dict[int, float]:
        return {line["step"]: line[name] for line in history if line.get(name) is not None}

    before = metrics.get("eval_loss_before")
    ends = itertools.pairwise([(0, 0.0), *of("elapsed").items()])
    return {
        "Loss": of("loss"),
        "Eval loss": ({} if before is None else {0: before}) | of("eval_loss"),
        "Eval accuracy": of("eval_accuracy"),
        "Learning rate": of("learning_rate"),
        "Gradient norm": of("grad_norm"),
        "Seconds per step, with any evaluation": {n: end - start for (_, start), (n, end) in ends},
    }
