"""The parts of a result that both a notebook's cell and report.html show."""

from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from remotetune.display import charts, html
from remotetune.recipes.output.metrics import Metrics, curves

RESULTS = ("Loss", "Eval loss", "Eval accuracy")


def curve_charts(history: Sequence[Metrics], summary: Metrics, *titles: str) -> Markup:
    found = curves(history, summary)
    return charts.row(*(charts.chart(title, {title: found[title]}) for title in titles))


def sample_table(samples: Sequence[Any]) -> Markup:
    if not samples:
        return Markup()
    count = 3 + any(sample.expected is not None for sample in samples)
    rows = [[one.prompt, one.before, one.after, one.expected or ""][:count] for one in samples]
    return html.table(rows, ["Prompt", "Before", "After", "Expected"][:count], of_texts=True)
