"""The parts of a result that both a notebook's cell and report.html show."""

from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from remotetune.display import charts, html
from remotetune.recipes.output.metrics import Metrics, curves, eval_names, sampled_titles, title_of
from remotetune.recipes.output.verdict import verdict


def curve_charts(history: Sequence[Metrics], summary: Metrics, *titles: str) -> Markup:
    found = curves(history, summary)
    return charts.row(*(charts.chart(title, {title: found[title]}) for title in titles))


def result_charts(history: Sequence[Metrics], summary: Metrics, *more: str) -> Markup:
    first, *others = sampled_titles(history).values() or ["Loss"]
    evaluated = map(title_of, eval_names(summary, *history))
    return curve_charts(history, summary, first, *evaluated, *others, *more)


def verdict_lines(history: Sequence[Metrics], summary: Metrics) -> Markup:
    return Markup().join(html.element("p", line) for line in verdict(summary, history))


def sample_table(samples: Sequence[Any]) -> Markup:
    if not samples:
        return Markup()
    count = 3 + any(sample.expected is not None for sample in samples)
    rows = [[one.prompt, one.before, one.after, one.expected or ""][:count] for one in samples]
    return html.table(rows, ["Prompt", "Before", "After", "Expected"][:count], of_texts=True)
