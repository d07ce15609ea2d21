"""The rows of dpo: a chosen and a rejected answer to one prompt."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

from remotetune.recipes.data.schemas import columns
from remotetune.recipes.data.schemas.cell_values import BadRowError, normalized
from remotetune.recipes.data.schemas.columns import CONVERSATIONS, Free, Named, Synonyms
from remotetune.recipes.data.schemas.messages import Message, as_system
from remotetune.recipes.data.schemas.row_schemas import SIDES, Cells, Row

_OPENERS = ("system", "user")


class Schema(columns.TaskSchema):
    shapes = (("prompt", *SIDES), ("instruction", *SIDES), SIDES)
    advice = "chosen and rejected, and the prompt unless they hold it"
    synonyms: ClassVar[Synonyms] = {
        "chosen": ("preferred_output", "chosen_response", "chosen_messages"),
        "rejected": ("non_preferred_output", "rejected_response", "rejected_messages"),
        "prompt": ("question", "query", "problem", "input", *CONVERSATIONS, "messages"),
    }
    learns = "preferences"

    def row(self, cells: Cells) -> Row:
        chosen, rejected = _pair(cells)
        return dataclasses.replace(chosen, rejected=rejected)

    def is_suggested_by(self, unused: set[str], *, learns_whole_text: bool) -> bool:
        return unused.issuperset(SIDES) or not unused.isdisjoint(self.synonyms["rejected"])

    def candidates(self, free: Free, named: Named) -> list[Free]:
        synonyms = dict(self.synonyms)
        if free.keys() & {"rejected_response", "rejected_messages"}:
            # ms-swift adds the rejected answer to a row for sft.
            synonyms["chosen"] += ("messages", *CONVERSATIONS, *columns.ANSWERS)
        if "instruction" in (*free, *named):
            synonyms["prompt"] = ()
        return [columns.with_synonyms(free, named, synonyms)]


def _pair(cells: Cells) -> Sequence[Row]:
    asking = cells.prompt_role
    first, second = map(cells.answer, SIDES)
    is_response = normalized(cells.columns.required["rejected"]) == "rejected_response"
    if is_response and not _last_question(second):
        if cells.is_text("rejected") and isinstance(cells.cell("rejected"), list):
            raise BadRowError("there are several rejected answers; give each a row of its own")
        # ms-swift's rejected answer replaces all that follows the last question.
        second = [*first[: _last_question(first)], *second]
    # Many sets repeat the prompt in both conversations, beside a column that has it too.
    if first[0]["role"] in _OPENERS or not (asking or any(map(cells.is_text, SIDES))):
        unmarked = ([one | {"weight": 0} for one in turns] for turns in (first, second))
        if not (shared := _common(*unmarked)):
            raise BadRowError("the two conversations do not open with the same prompt")
        context = first[:shared]
        if asking and not cells.is_text(asking):
            context = _joined(cells.prompt(asking), context)
        return [cells.conversation(context, turns[shared:]) for turns in (first, second)]
    if asking:
        return [cells.answered(side) for side in SIDES]
    texts = [cells.text(side) for side in SIDES]
    shared = _common(*texts)
    shared -= texts[0][shared - 1 : shared] == " "  # A space is part of the next word's token.
    if shared <= 0 or cells.is_text("chosen") != cells.is_text("rejected"):
        raise BadRowError(
            "the two texts do not open with the same prompt; if a column has it, name that in "
            "data.columns.prompt"
        )
    cells.check_needs_no_template("whole texts take none", as_system(cells.cell("system")))
    return [Row(cells.place, text, starts=(shared,)) for text in texts]


def _common(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of what both open with, which leaves each something of its own."""
    most = min(len(first), len(second)) - 1
    return next((index for index in range(most) if first[index] != second[index]), most)


def _joined(prompt: list[Message], context: list[Message]) -> list[Message]:
    is_repeated = prompt[: len(context)] == context or all(one in context for one in prompt)
    return context if is_repeated else [*prompt, *context]


def _last_question(messages: list[Message]) -> int:
    """How many messages there are up to the user's last."""
    return max((n for n, one in enumerate(messages, 1) if one["role"] == "user"), default=0)
