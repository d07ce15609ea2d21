"""A run's metrics, and their labels and curves, which are the same wherever they are shown."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from remotetune.display.scales import Curves
from remotetune.display.text import counted, size

# Values by name, as in a line of metrics.jsonl.
Metrics = dict[str, Any]

_SHARES = {
    f"eval_{x}" for x in ("accuracy", "exact_match", "last_number", "json_valid", "json_match")
}


def finite(values: Mapping[str, float]) -> Metrics:
    """A value that is not finite becomes None, since JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def is_better(name: str, value: float, other: float) -> bool:
    return value < other if name.endswith("loss") else value > other


def title_of(name: str) -> str:
    """Of an evaluation's metric."""
    return name.replace("eval_", "Eval ", 1)


def formatted(name: str, value: float) -> str:
    return f"{value:.1%}" if name in _SHARES and 0 <= value <= 1 else f"{value:.4f}"


def eval_names(*values: Mapping[str, Any]) -> list[str]:
    """The metrics of an evaluation that these summaries or lines have a value for."""
    known = (name for one in values for name, value in one.items() if value is not None)
    names = (name.removesuffix("_before") for name in known if name.startswith("eval_"))
    return [name for name in dict.fromkeys(names) if name != "eval_rows"]


def outcome(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    taken = metrics["steps"] - metrics["skipped_steps"]
    speed = f"{metrics['tokens_per_second']:,.0f} tokens/s"
    name = "train_loss" if metrics.get("train_reward") is None else "train_reward"
    return [
        (
            name.replace("train_", "Train "),
            f"{metrics[name]:.4f}, the mean of {counted(taken, 'step')}",
        ),
        *evaluation(metrics),
        *_best(metrics),
        ("Speed", f"{speed} with {metrics['engine']} on {metrics['device']}"),
        ("Peak memory", size(metrics["peak_memory_bytes"])),
    ]


def evaluation(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = []
    for name in eval_names(metrics):
        values = {"before": metrics.get(f"{name}_before"), "after": metrics.get(name)}
        told = (f"{formatted(name, x)} {when}" for when, x in values.items() if x is not None)
        rows.append((title_of(name), ", ".join(told)))
    return rows


def _best(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    if metrics.get("best_step") in (None, metrics["steps"]):
        return []
    name = metrics["best_by"]
    value = formatted(name, metrics["best_metrics"][name])
    return [("Best step", f"{metrics['best_step']:,}, with {name} {value}")]


def sampled_titles(history: Sequence[Metrics]) -> dict[str, str]:
    """Of the metrics of GRPO's completions, by name. Empty for another task."""
    line = history[0] if history and "reward" in history[0] else {}
    parts = [name for name in line if name.startswith("reward_") and name != "reward_std"]
    titles = {
        "reward": "Reward",
        **{name: name.replace("reward_", "Reward: ", 1) for name in parts if len(parts) > 1},
        "completion_length": "Completion length",
        "truncated_share": "Share cut off",
        "equal_rewards_share": "Share of groups with equal rewards",
        "kl": "KL divergence",
    }
    return {name: title for name, title in titles.items() if name in line}


def curves(history: Sequence[Metrics], metrics: Mapping[str, Any]) -> Curves:
    """By their titles."""

    def of(name: str) -> dict[int, float]:
        return {line["step"]: line[name] for line in history if line.get(name) is not None}

    def evaluated(name: str) -> dict[int, float]:
        before = metrics.get(f"{name}_before")
        return ({} if before is None else {0: before}) | of(name)

    ends = itertools.pairwise([(0, 0.0), *of("elapsed").items()])
    return {
        "Loss": of("loss"),
        **{title: of(name) for name, title in sampled_titles(history).items()},
        **{title_of(name): evaluated(name) for name in eval_names(metrics, *history)},
        "Learning rate": of("learning_rate"),
        "Gradient norm": of("grad_norm"),
        "Seconds per step, with any evaluation": {n: end - start for (_, start), (n, end) in ends},
    }
