"""The rows of a file of prompts. They end where the model is to answer."""

import dataclasses
from typing import ClassVar

from remotetune.recipes.data.schemas import columns
from remotetune.recipes.data.schemas.columns import Free, Named, Purpose, Synonyms, TaskSchema
from remotetune.recipes.data.schemas.messages import as_messages
from remotetune.recipes.data.schemas.row_schemas import Cells, Row

# Text beside an answer's column is its question, and a pair may hold its prompt.
_LAST_RESORTS: Synonyms = {"prompt": ("text", "article"), "messages": ("chosen",)}


class Schema(TaskSchema):
    shapes = (
        ("messages",),
        ("prompt",),
        ("text",),
        # For the columns that a run was given.
        ("prompt", "completion"),
        ("instruction",),
        ("instruction", "output"),
    )
    advice = "messages, or prompt"
    synonyms: ClassVar[Synonyms] = {
        "messages": columns.CONVERSATIONS,
        "prompt": (
            *("instruction", "question", "query", "problem", "input", "input_text"),
            *("message", "prompts"),
        ),
    }

    takes_answer_marker = True

    def row(self, cells: Cells) -> Row:
        is_text = "text" in cells.columns.required
        if role := cells.prompt_role:
            asked = cells.prompt(role)
        elif is_text:
            text, marker = cells.text("text"), cells.settings.answer_marker
            opening = marker and "".join(text.rpartition(marker)[:2])
            asked = [{"role": "user", "content": opening or text}]
        else:
            asked = as_messages(cells.cell("messages"))
        if asked and asked[-1]["role"] == "assistant":  # The row's own answer.
            asked.pop()
        row = cells.conversation(asked, [{"role": "assistant", "content": ""}])
        return dataclasses.replace(
            row, messages=row.messages[:-1], answers=(), asks_in_text=is_text
        )

    def candidates(self, free: Free, named: Named) -> list[Free]:
        [known] = super().candidates(free, named)
        return [known, columns.with_synonyms(known, named, _LAST_RESORTS)]

    def explain(self, task: Purpose, free: Free) -> tuple[str, str]:
        remedy = "Name it: --data.columns.prompt COLUMN. If the file has no header, add one."
        return "has no known column for the prompt", remedy
