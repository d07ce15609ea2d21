"""The rows of classify: a text and its label."""

from typing import ClassVar

from remotetune.recipes.data.schemas.cell_values import BadRowError
from remotetune.recipes.data.schemas.columns import Synonyms, TaskSchema
from remotetune.recipes.data.schemas.row_schemas import Cells, Row


class Schema(TaskSchema):
    shapes = (("text", "label"),)
    advice = "text and label"
    synonyms: ClassVar[Synonyms] = {
        "text": ("sentence", "content", "review", "utterance"),
        "label": ("labels", "category", "class", "intent", "sentiment", "target"),
    }
    optional: ClassVar[Synonyms] = {}
    learns = "labels"

    def row(self, cells: Cells) -> Row:
        text, label = cells.text("text"), cells.cell("label")
        if isinstance(label, list | dict):
            raise BadRowError(f"{cells.columns.required['label']!r} is not one label")
        if isinstance(label, float) and label.is_integer():  # As pandas may write a number.
            return Row(cells.place, text, label=str(int(label)))
        return Row(cells.place, text, label=cells.text("label").strip())

    def is_suggested_by(self, unused: set[str], *, learns_whole_text: bool) -> bool:
        return learns_whole_text and not unused.isdisjoint(("label", *self.synonyms["label"]))
