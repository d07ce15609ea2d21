"""Other trainers' marks: on a turn that is not to be learned, and on an answer that is bad."""

import math
from collections.abc import Iterable
from typing import Any

from remotetune.recipes.data.schemas.cell_values import BadRowError, as_text, decoded

# OpenAI's; Axolotl's; ms-swift's; LLaMA-Factory's.
_WEIGHTS = ("weight", "train", "training", "loss", "loss_scale", "loss_weight")
_SPANS = ("train_detail", "training_detail")
_SWITCHES = {"true": "1", "yes": "1", "false": "0", "no": "0"}

_VERDICTS = {
    **dict.fromkeys(("true", "good", "desirable", "chosen", "preferred"), True),
    **dict.fromkeys(("false", "bad", "undesirable", "rejected", "non-preferred"), False),
}
# These are as likely to be the classes of a dataset that was made from a classifier's.
_VERDICTS_OR_CLASSES = {"1": True, "yes": True, "0": False, "-1": False, "no": False}


def take_weight(marked: dict[str, Any]) -> float | None:
    """Removes the marks of a message or a part. None if it has none."""
    given = {key: marked.pop(key) for key in _WEIGHTS if key in marked}
    weights = [_weight(key, text) for key, mark in given.items() if (text := _word(mark))]
    spans = [decoded(marked.pop(key)) for key in _SPANS if key in marked]
    if weights:
        return math.prod(weights)
    listed = (span for some in spans if isinstance(some, list) for span in some)
    return common_weight(take_weight(dict(span)) for span in listed if isinstance(span, dict))


def common_weight(weights: Iterable[float | None]) -> float | None:
    """Of a turn's pieces. One with no mark is learned."""
    every = list(weights)
    if 0 in every and any(weight != 0 for weight in every):
        raise BadRowError(
            "only part of a turn is marked to be learned, and a turn is learned whole or not at "
            "all; mark the whole turn, or give the row as segments"
        )
    given = {weight for weight in every if weight is not None}
    if len(given) > 1:
        raise unequal(given)
    return next(iter(given), None)


def unequal(weights: Iterable[float]) -> BadRowError:
    listed = " and ".join(f"{weight:g}" for weight in sorted(weights))
    return BadRowError(
        f"the weights {listed} differ, and all that is learned counts alike; use only 0 and 1, "
        "and to stress some rows, repeat them or weight their file in data.mix"
    )


def may_be_verdicts(cells: Iterable[object]) -> bool:
    """One plainly bad answer is enough, so that an odd label cannot get it learned."""
    words = set(filter(None, map(_word, cells)))
    has_bad = any(_VERDICTS.get(word) is False for word in words)
    return has_bad or words <= {*_VERDICTS, *_VERDICTS_OR_CLASSES}


def may_be_a_class(cell: object) -> bool:
    return _word(cell) in _VERDICTS_OR_CLASSES


def verdict_of(cell: object, column: str) -> bool:
    """Whether the answer is good. One with no label is."""
    word = _word(cell)
    if (verdict := _VERDICTS.get(word, _VERDICTS_OR_CLASSES.get(word))) is None and word:
        raise BadRowError(
            f"{column!r} is {word[:40]!r}, which is neither true nor false; if it does not judge "
            "the answer, set data.columns.label to ''"
        )
    return verdict is not False


def _weight(key: str, text: str) -> float:
    try:
        weight = float(_SWITCHES.get(text, text))
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise BadRowError(f"{key!r} is {text[:40]!r}, not true, false or a number from 0 up")
    return weight


def _word(cell: object) -> str:
    return as_text(cell).strip().lower().removesuffix(".0")
