"""The part of report.html that shows some of GRPO's groups, each completion with its reward."""

from collections.abc import Sequence

from markupsafe import Markup

from remotetune.display import html
from remotetune.recipes.output.evaluation import Group, ShownCompletion
from remotetune.recipes.reporting.row_tables import shortened


def group_tables(groups: Sequence[Group]) -> Markup:
    if not groups:
        return Markup()
    return html.element("h2", "Groups") + Markup().join(map(_table, groups))


def _table(group: Group) -> Markup:
    rows = [[_figures(one), shortened(one.text)] for one in group.completions]
    asked = html.element("p", f"Step {group.step:,}: {shortened(group.prompt)}")
    return asked + html.table(rows, ["Reward", "Completion"], of_texts=True)


def _figures(one: ShownCompletion) -> str:
    lines = [f"{k} {'none' if v is None else format(v, '.4g')}" for k, v in one.figures.items()]
    return "\n".join(lines + [f"{name}: {shortened(text)}" for name, text in one.extras.items()])
