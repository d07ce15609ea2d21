"""The parts of report.html that go by the eval rows: which got worse, and what was mistaken."""

from collections.abc import Mapping, Sequence

from markupsafe import Markup

from remotetune.display import html
from remotetune.recipes.output.evaluation import ScoredRow, decline
from remotetune.recipes.output.metrics import Metrics

_ROWS_SHOWN = 20
_TEXT_SHOWN = 600
# With more labels than these the matrix is folded away, or left to summary.json.
_LABELS_SHOWN, _LABELS_DRAWN = 12, 150


def rows_that_got_worse(rows: Sequence[ScoredRow], summary: Metrics) -> Markup:
    worse = [row for row in rows if decline(row.scores_before, row.scores)]
    worse.sort(key=lambda row: sum(decline(row.scores_before, row.scores)), reverse=True)
    count = f"{len(worse):,} of {summary['eval_rows']:,} eval rows scored worse after the last step"
    count += f". These {_ROWS_SHOWN} fell the most" * (len(worse) > _ROWS_SHOWN)
    heading = html.element("h2", "Rows that got worse") + html.element("p", f"{count}.")
    if not worse:
        return heading
    columns = 5 if any(row.after is not None for row in rows) else 3 if worse[0].prompt else 1
    cells = [
        [_changes(row), *map(shortened, (row.prompt, row.expected, row.before, row.after))][
            :columns
        ]
        for row in worse[:_ROWS_SHOWN]
    ]
    header = ["Row", "Prompt", "Expected", "Before", "After"][:columns]
    return heading + html.table(cells, header, of_texts=True)


def confusion_matrix(counts: Mapping[str, Mapping[str, int]]) -> Markup:
    labels = sorted({*counts, *(label for found in counts.values() for label in found)})
    if not labels:
        return Markup()
    heading = html.element("h2", "Confusion matrix")
    matrix = Markup()
    if len(labels) <= _LABELS_DRAWN:
        cells = [[own, *(found.get(x, 0) for x in labels)] for own, found in counts.items()]
        matrix = html.element(
            "p", "A row counts the texts of one label, by the label that they got."
        )
        matrix += html.table(cells, ["", *labels])
    if len(labels) <= _LABELS_SHOWN:
        return heading + matrix
    mistakes = [(own, x, n) for own, found in counts.items() for x, n in found.items() if x != own]
    commonest = sorted(mistakes, key=lambda mistake: -mistake[2])[:_ROWS_SHOWN]
    listed = html.table(commonest, ["Label", "Most often mistaken for", "Rows"])
    return heading + listed + (matrix and html.folded(f"All {len(labels)} labels", matrix))


def _changes(row: ScoredRow) -> str:
    pairs = ((name, row.scores_before.get(name), after) for name, after in row.scores.items())
    changes = (
        f"{name} {a:.4g} to {b:.4g}" for name, a, b in pairs if a is not None and b is not None
    )
    return "\n".join([row.place, *changes])


def shortened(text: str | None) -> str:
    return (text or "")[:_TEXT_SHOWN] + "..." * (len(text or "") > _TEXT_SHOWN)
