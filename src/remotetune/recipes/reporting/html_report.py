"""A finished run as report.html."""

from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from remotetune.display import html
from remotetune.display.text import clock, counted, size
from remotetune.recipes.config.tuning_config import TASK_SECTIONS
from remotetune.recipes.distributed.mesh import MeshSizes
from remotetune.recipes.output.evaluation import Group, ScoredRow
from remotetune.recipes.output.metrics import outcome
from remotetune.recipes.output.result import TuningResult
from remotetune.recipes.output.result_html import (
    curve_charts,
    result_charts,
    sample_table,
    verdict_lines,
)
from remotetune.recipes.reporting.group_tables import group_tables
from remotetune.recipes.reporting.load_runs import format_value, settings_of
from remotetune.recipes.reporting.row_tables import confusion_matrix, rows_that_got_worse

_UNSET: tuple[object, ...] = (None, [], {})
_COSTS = ("Seconds per step, with any evaluation", "Gradient norm")


def as_page(
    result: TuningResult,
    config: Mapping[str, Any],
    rows: Sequence[ScoredRow] | None,
    groups: Sequence[Group],
) -> str:
    """`config` is the run's config.json. `rows` is None if none has a score from before."""
    settings = settings_of(config)
    model = settings["model.name"].rstrip("/").rpartition("/")[2]
    unused = {*TASK_SECTIONS, "mlflow"} - {settings["task"], *settings["track"]}
    given = [
        (name, format_value(value))
        for name, value in settings.items()
        if value not in _UNSET and name.partition(".")[0] not in unused
    ]
    return html.page(
        f"{model}, tuned with {config['task']}",
        html.tiles(outcome(result.metrics)),
        verdict_lines(result.history, result.metrics),
        result_charts(result.history, result.metrics, "Learning rate"),
        confusion_matrix(result.metrics.get("confusion", {})),
        Markup() if rows is None else rows_that_got_worse(rows, result.metrics),
        group_tables(groups),
        html.element("h2", "Samples") if result.samples else Markup(),
        sample_table(result.samples),
        html.element("h2", "Speed, memory and gradients"),
        html.table(_costs(result)),
        curve_charts(result.history, result.metrics, *_COSTS),
        html.element("h2", "Settings"),
        html.table(given),
        html.element("h2", "Versions"),
        html.table(list(config["versions"].items())),
    )


def _costs(result: TuningResult) -> list[tuple[str, str]]:
    metrics = result.metrics
    mesh = MeshSizes(**metrics["mesh"])
    took = clock(result.history[-1]["elapsed"])
    lost = (f"{metrics[f'{how}_rows']:,} {how}" for how in ("truncated", "dropped", "skipped"))
    before, peak, after = (
        size(metrics[f"{name}_bytes"]) for name in ("memory_before", "peak_memory", "memory_after")
    )
    trained = f"{metrics['trainable_parameters']:,} parameters to train"
    rows = f"{metrics['train_rows']:,} to train on, {metrics['eval_rows']:,} to evaluate on"
    return [
        ("Device", f"{metrics['device']}, with {metrics['engine']}; {mesh}"),
        ("Training", f"{counted(metrics['steps'], 'step')} in {took}"),
        ("Speed", f"{metrics['tokens_per_second']:,.0f} of the rows' own tokens a second"),
        ("Memory", f"{before} before, {peak} at the peak, {after} after"),
        ("Weights", f"{size(metrics['weight_bytes'])}, and {trained}"),
        ("Rows", f"{rows}; {', '.join(lost)}"),
    ]
