"""A finished run as report.html, and as a notebook shows it."""

from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from remotetune.display import charts, html
from remotetune.display.text import clock, counted, size
from remotetune.recipes.distributed.mesh import MeshSizes
from remotetune.recipes.output.result import TuningResult
from remotetune.recipes.reporting import summary
from remotetune.recipes.reporting.load_runs import in_words, settings_of

_UNSET: tuple[object, ...] = (None, [], {})
_SCORES = ("Loss", "Eval loss", "Eval accuracy")


def as_page(result: TuningResult, config: Mapping[str, Any]) -> str:
    """`config` is the run's config.json."""
    settings = settings_of(config)
    model = settings["model.name"].rstrip("/").rpartition("/")[2]
    idle = {"dpo", "mlflow"} - {settings["task"], *settings["track"]}
    given = [
        (name, in_words(value))
        for name, value in settings.items()
        if value not in _UNSET and name.partition(".")[0] not in idle
    ]
    return html.page(
        f"{model}, tuned with {config['task']}",
        html.tiles(summary.outcome(result.metrics)),
        _charts(result, *_SCORES, "Learning rate"),
        html.element("h2", "Samples") if result.samples else Markup(),
        _samples(result),
        html.element("h2", "Speed, memory and gradients"),
        html.table(_costs(result)),
        _charts(result, "Seconds per step, with any evaluation", "Gradient norm"),
        html.element("h2", "Settings"),
        html.table(given),
        html.element("h2", "Versions"),
        html.table(list(config["versions"].items())),
    )


def as_cell(result: TuningResult) -> str:
    places = [(result.adapter.name.capitalize(), result.adapter), ("Report", result.report)]
    return html.fragment(
        html.table([*summary.outcome(result.metrics), *places]),
        _charts(result, *_SCORES),
        _samples(result),
    )


def _charts(result: TuningResult, *titles: str) -> Markup:
    curves = summary.curves(result.history, result.metrics)
    return charts.row(*(charts.chart(title, {title: curves[title]}) for title in titles))


def _samples(result: TuningResult) -> Markup:
    if not result.samples:
        return Markup()
    count = 3 + any(sample.expected is not None for sample in result.samples)
    rows = [
        [one.prompt, one.before, one.after, one.expected or ""][:count] for one in result.samples
    ]
    return html.table(rows, ["Prompt", "Before", "After", "Expected"][:count], of_texts=True)


def _costs(result: TuningResult) -> list[tuple[str, str]]:
    metrics = result.metrics
    mesh = MeshSizes(**metrics["mesh"])
    took = clock(result.history[-1]["elapsed"])
    lost = (f"{metrics[f'{how}_rows']:,} {how}" for how in ("truncated", "dropped", "skipped"))
    return [
        ("Device", f"{metrics['device']}, with {metrics['engine']}; {mesh}"),
        ("Training", f"{counted(metrics['steps'], 'step')} in {took}"),
        ("Speed", f"{metrics['tokens_per_second']:,.0f} of the rows' own tokens a second"),
        (
            "Memory",
            f"{size(metrics['memory_before_bytes'])} before, {size(metrics['peak_memory_bytes'])} "
            f"at the peak, {size(metrics['memory_after_bytes'])} after",
        ),
        (
            "Weights",
            f"{size(metrics['weight_bytes'])}, and {metrics['trainable_parameters']:,} parameters "
            "to train",
        ),
        (
            "Rows",
            f"{metrics['train_rows']:,} to train on, {metrics['eval_rows']:,} to evaluate on; "
            + ", ".join(lost),
        ),
    ]
