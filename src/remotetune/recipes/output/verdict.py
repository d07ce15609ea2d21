"""What a finished run's figures mean, where that is not simply that it has got better."""

import statistics
from collections.abc import Sequence

from remotetune.display.text import counted
from remotetune.recipes.output.metrics import Metrics, eval_names, formatted, is_better

TO_VARY_REWARDS = (
    "Give partial credit, use prompts that the model gets right only sometimes, raise "
    "grpo.num_generations or grpo.temperature, or first teach the answers' form with sft."
)
_MOSTLY = 0.9


def verdict(summary: Metrics, history: Sequence[Metrics]) -> list[str]:
    """Its closing lines."""
    lines, steps, best = [], summary["steps"], summary.get("best_step")
    name = summary.get("best_by") or "eval_loss"
    if summary.get("stopped_early"):
        lines.append(
            f"The run stopped early, after step {steps:,}, since {name} no longer improved."
        )
    if best not in (None, steps):
        last = "no value" if summary.get(name) is None else formatted(name, summary[name])
        lines.append(
            f"The best step is {best:,} and not the last: {name} is "
            f"{formatted(name, summary['best_metrics'][name])} there, and {last} at step "
            f"{steps:,}. Use best/, since {summary['weights']}/ is the last step's."
        )
    if fall := _fall(summary, name):
        lines.append(
            f"Warning: the run ended worse than it began: {fall}. {_remedy(summary, history, name)}"
        )
    elif falls := [
        x for other in eval_names(summary) if other != "eval_loss" and (x := _fall(summary, other))
    ]:
        lines.append(
            f"Warning: {', and '.join(falls)}, though {name} got no worse. See the report's rows "
            "that got worse. If that matters more, name it in train.best_by, and try a lower "
            "train.learning_rate or more rows like those."
        )
    equal = statistics.fmean(line.get("equal_rewards_share", 0) for line in history or [{}])
    if equal >= _MOSTLY:
        lines.append(
            f"Warning: in {equal:.0%} of the groups all completions got the same reward, and such "
            f"a group teaches nothing. {TO_VARY_REWARDS}"
        )
    for metric, error in summary.get("metric_errors", {}).items():
        lines.append(f"Warning: an evaluation has no {metric}, since that metric {error}")
    if cut := summary.get("cut_answers"):
        lines.append(
            f"{counted(cut, 'answer')} of the last evaluation reached the length limit before "
            "ending. If answers are meant to be that long, raise metric_tokens."
        )
    return lines


def _fall(summary: Metrics, name: str) -> str | None:
    before, after = summary.get(f"{name}_before"), summary.get(name)
    if before is None or after is None or not is_better(name, before, after):
        return None
    ends = formatted(name, before), formatted(name, after)
    return None if ends[0] == ends[1] else f"{name} went from {ends[0]} to {ends[1]}"


def _remedy(summary: Metrics, history: Sequence[Metrics], name: str) -> str:
    if summary.get("train_reward") is not None:
        return "Lower train.learning_rate, or hold the model nearer to its start with grpo.beta."
    losses = [line["loss"] for line in history if "skipped" not in line]
    some = max(1, len(losses) // 5)
    best = (summary.get("best_metrics") or {}).get(name)
    was_better = best is not None and is_better(name, best, summary[f"{name}_before"])
    if len(losses) == 1 or statistics.fmean(losses[-some:]) > statistics.fmean(losses[:some]):
        return "The training loss did not fall either, so lower train.learning_rate, to a tenth."
    if was_better and summary.get("stopped_early"):
        return "It has overfitted, and best/ is from before that. More rows would put that off."
    if was_better:
        return "It has overfitted. Use best/, or take fewer steps, or set train.patience."
    return (
        "The training loss fell, so it has learned its rows and not the task. Take fewer steps, "
        "lower train.learning_rate, or add rows that are like the eval rows."
    )
