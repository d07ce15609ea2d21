"""The rows of kto: an answer, and whether it is good."""

import dataclasses
from typing import ClassVar

from remotetune.recipes.data.schemas import columns
from remotetune.recipes.data.schemas.cell_values import BadRowError
from remotetune.recipes.data.schemas.columns import Free, Purpose, Synonyms, TaskSchema
from remotetune.recipes.data.schemas.loss_flags import verdict_of
from remotetune.recipes.data.schemas.row_schemas import Cells, Row
from remotetune.recipes.data.schemas.tasks import sft

GOOD, BAD = "true", "false"


class Schema(TaskSchema):
    shapes = (
        ("prompt", "completion", "label"),
        ("messages", "label"),
        ("instruction", "output", "label"),
    )
    advice = "label, with prompt and completion or with messages"
    synonyms: ClassVar[Synonyms] = sft.Schema.synonyms | {"label": ("kto_tag",)}
    optional: ClassVar[Synonyms] = {
        role: names for role, names in sft.Schema.optional.items() if role != "label"
    }

    def row(self, cells: Cells) -> Row:
        """The label judges the last answer alone."""
        column, label = cells.columns.required["label"], cells.text("label")
        try:
            is_good = verdict_of(label, column)
        except BadRowError:
            raise BadRowError(f"{column!r} is {label[:40]!r}, not true or false") from None
        row = sft.Schema().row(cells)
        return dataclasses.replace(row, answers=row.answers[-1:], label=GOOD if is_good else BAD)

    def explain(self, task: Purpose, free: Free) -> tuple[str, str]:
        if columns.schema_of("dpo").required(free, {}):
            return "holds preference pairs", "Pass task='dpo'."
        return super().explain(task, free)
