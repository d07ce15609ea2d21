"""Whether an optional column holds what its name suggests. A patient's history, say, is prose."""

import re
from collections.abc import Sequence

from remotetune.recipes.config.sections import DataConfig, Role
from remotetune.recipes.data.schemas.cell_values import decoded, normalized
from remotetune.recipes.data.schemas.loss_flags import may_be_verdicts

# An object, or a list that is empty or holds lists or objects, perhaps as JSON text.
_NESTED = re.compile(r"""["\\]*(\{|\[\s*([]\[({]|["'\\]+\{))""")
# Some sets say under these names whether, or how hard, the model was to think.
_SWITCH = re.compile(r"on|off|true|false|yes|no|none|low|medium|high|[\d.]+")


def can_be(
    role: Role, name: str, cells: Sequence[object], answers: Sequence[object], settings: DataConfig
) -> bool:
    """`answers` are the cells of the answer's column, in the same rows."""
    if role not in ("history", "tools", "reasoning", "label"):
        return True
    texts = [text for cell in cells if (text := _text(cell))]
    if role == "reasoning":
        return settings.template and not (texts and all(map(_SWITCH.fullmatch, texts)))
    if role == "label":
        is_the_answer = list(map(_text, cells)) == list(map(_text, answers))
        return normalized(name) != "label" or (may_be_verdicts(cells) and not is_the_answer)
    is_listed = role == "history" and any(isinstance(decoded(cell), list) for cell in cells)
    return not texts or is_listed or any(map(_NESTED.match, texts))


def _text(cell: object) -> str:
    return "" if cell is None else str(cell).strip().lower()
