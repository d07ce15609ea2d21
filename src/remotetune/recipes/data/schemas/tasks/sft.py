"""The rows of sft: conversations, prompts with their answers, or text."""

import re
from typing import ClassVar

from remotetune.recipes.data.schemas import columns
from remotetune.recipes.data.schemas.answer_markers import find_breaks
from remotetune.recipes.data.schemas.cell_values import BadRowError, as_text, decoded
from remotetune.recipes.data.schemas.columns import Free, Named, Purpose, Synonyms, TaskSchema
from remotetune.recipes.data.schemas.loss_flags import verdict_of
from remotetune.recipes.data.schemas.messages import as_messages
from remotetune.recipes.data.schemas.row_schemas import Cells, Row

# Vaguer names, for a file that has no other for the role.
_LAST_RESORTS: Synonyms = {
    "prompt": ("input_text", "message_1", "article", "context"),
    "completion": (
        *("output_text", "message_2", "summary", "generation", "revision"),
        *("target", "targets"),
    ),
}
_QUESTIONS = ("prompt", "instruction", "question", "query", "source", "input", "text")


class Schema(TaskSchema):
    shapes = (
        ("messages",),
        ("prompt", "completion"),
        ("instruction", "output"),
        ("text",),
        ("segments",),
    )
    advice = "messages; prompt and completion; instruction, input and output; or text"
    synonyms: ClassVar[Synonyms] = {
        "messages": columns.CONVERSATIONS,
        "prompt": ("instruction", "question", "query", "problem", "input"),
        "completion": columns.COMPLETIONS,
    }
    optional = TaskSchema.optional | {
        "reasoning": ("reasoning_content", "reasoning", "thinking"),
        "label": ("kto_tag", "label"),
    }
    takes_answer_marker = True

    def row(self, cells: Cells) -> Row:
        roles = cells.columns.required
        if "text" in roles:
            return _marked(cells, cells.text("text"))
        if "segments" in roles:
            return _segments(cells)
        if "messages" in roles:
            return cells.conversation([], as_messages(cells.cell("messages")))
        return cells.answered("completion" if "completion" in roles else "output")

    def candidates(self, free: Free, named: Named) -> list[Free]:
        # With several columns that could be the answer, only the user can say which is.
        if len(columns.answer_columns(free)) > 1 and "completion" not in named:
            return [free]
        known = columns.with_synonyms(free, named, self.synonyms)
        return [free, known, columns.with_synonyms(known, named, _LAST_RESORTS)]

    def explain(self, task: Purpose, free: Free) -> tuple[str, str]:
        if columns.schema_of("dpo").required(free, {}):
            return "holds preference pairs", "Pass task='dpo'."
        question = next((free[word] for word in _QUESTIONS if word in free), "COLUMN")
        answers = columns.answer_columns(free) or ["COLUMN"]
        problem = "has no known pair of columns for the question and the answer"
        if len(answers) > 1:
            problem = f"has several columns that could be the answer: {', '.join(answers)}"
        flags = f"--data.columns.prompt {question} --data.columns.completion {answers[0]}"
        hint = ". If the file has no header, add one." * (not columns.count_known(free, {}))
        return problem, f"Name the columns: {flags}{hint}"


def _segments(cells: Cells) -> Row:
    """Axolotl's form for text that takes no template."""
    segments = decoded(cells.cell("segments"))
    if not isinstance(segments, list) or not all(
        isinstance(one, dict) and {"label", "text"} <= one.keys() for one in segments
    ):
        raise BadRowError("the segments are not a JSON list of objects with label and text")
    text, starts, stops = "", [], []
    for segment in segments:
        piece = as_text(segment["text"])
        if piece and verdict_of(segment["label"], "label"):
            starts.append(len(text))
            stops.append(len(text) + len(piece))
        text += piece
    if not starts:
        raise BadRowError("no segment has a true label, so there is nothing to learn")
    return Row(cells.place, text, starts=tuple(starts), stops=tuple(stops))


def _marked(cells: Cells, text: str) -> Row:
    if not (marker := cells.settings.answer_marker):
        return Row(cells.place, text)
    starts = tuple(found.end() for found in re.finditer(re.escape(marker), text))
    if not starts:
        # A shell passes \n on as two characters.
        escaped = "\\n" in marker and marker.replace("\\n", "\n") in text
        hint = ", which has a backslash and an n where the text has a line break" * escaped
        raise BadRowError(f"the text lacks the answer marker {marker!r}{hint}")
    if not text[starts[-1] :].strip():
        raise BadRowError("nothing follows the answer marker")
    return Row(cells.place, text, starts=starts, breaks=find_breaks(text, starts))
