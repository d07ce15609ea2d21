"""The rows of grpo: a prompt, which may have an answer for rewards to compare with."""

from typing import ClassVar

from remotetune.recipes.data.schemas import columns
from remotetune.recipes.data.schemas.cell_values import BadRowError, as_text
from remotetune.recipes.data.schemas.columns import Free, Named, Purpose, Synonyms, TaskSchema
from remotetune.recipes.data.schemas.messages import Message, as_messages, holds_messages
from remotetune.recipes.data.schemas.row_schemas import Cells, Row


class Schema(TaskSchema):
    shapes = (("prompt",), ("instruction",), ("messages",))
    advice = "prompt or messages, and completion if there is an answer"
    synonyms: ClassVar[Synonyms] = {
        "messages": columns.CONVERSATIONS,
        "prompt": ("instruction", "question", "query", "problem"),
    }
    optional = TaskSchema.optional | {"completion": (*columns.ANSWERS, "ground_truth")}

    def row(self, cells: Cells) -> Row:
        """Its last message is its answer, which is empty if it has none."""
        role = cells.prompt_role
        asked = cells.prompt(role) if role else as_messages(cells.cell("messages"))
        own = asked.pop() if asked and asked[-1]["role"] == "assistant" else None
        if own and role:
            raise BadRowError(
                "its prompt ends with the assistant's turn, which cannot be continued; "
                "end it with the question"
            )
        answer = own or _answer(cells.cell("completion"))
        if role and cells.is_text(role) and not cells.settings.template:
            return cells.continued(role, answer["content"])
        return cells.conversation(
            asked, [{**answer, "weight": 1} if "weight" in answer else answer]
        )

    def candidates(self, free: Free, named: Named) -> list[Free]:
        [known] = super().candidates(free, named)
        vaguer: Synonyms = {"prompt": ("input", "input_text", "text", "prompts")}
        return [free, known, columns.with_synonyms(known, named, vaguer)]

    def explain(self, task: Purpose, free: Free) -> tuple[str, str]:
        return columns.schema_of("sample").explain(task, free)


def _answer(cell: object) -> Message:
    if cell is not None and holds_messages(cell) and (turns := as_messages(cell)):
        return turns[-1] | {"role": "assistant"}
    return {"role": "assistant", "content": as_text(cell)}
