"""What an evaluation has found, as a whole and for each row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from remotetune.recipes.output.metrics import Metrics, is_better


@dataclass(frozen=True)
class Evaluation:
    # Empty if there are no eval rows.
    metrics: Metrics = field(default_factory=dict)
    # Each row's `loss`, and its score under each metric's name.
    scores: dict[str, list[float | None]] = field(default_factory=dict)
    # Each row's answer or label. Empty unless something has scored those.
    answers: list[str | None] = field(default_factory=list)
    # Why a metric has no value, by its name.
    errors: dict[str, str] = field(default_factory=dict)
    # How many answers reached their limit of tokens.
    cut_answers: int = 0


@dataclass
class Evaluations:
    """What a run keeps of its evaluations, besides the lines of its history."""

    first: Evaluation = field(default_factory=Evaluation)
    last: Evaluation = field(default_factory=Evaluation)
    best_step: int | None = None
    # Each metric's latest.
    errors: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Evaluations":
        first, last = (Evaluation(**stored[name]) for name in ("first", "last"))
        return cls(first, last, stored["best_step"], stored["errors"])


@dataclass(frozen=True)
class ScoredRow:
    """A line of answers.jsonl."""

    # Where the row is in its file.
    place: str
    prompt: str
    expected: str | None
    before: str | None
    after: str | None
    scores_before: dict[str, float | None]
    scores: dict[str, float | None]


@dataclass(frozen=True)
class ShownCompletion:
    text: str
    # Its reward, its advantage, and what each function gave it.
    figures: dict[str, float | None]
    # What the functions have passed to `log_extra`.
    extras: dict[str, str]


@dataclass(frozen=True)
class Group:
    """A prompt's completions in a step of GRPO."""

    step: int
    prompt: str
    completions: list[ShownCompletion]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Group":
        completions = [ShownCompletion(**one) for one in stored["completions"]]
        return cls(stored["step"], stored["prompt"], completions)


def decline(before: Mapping[str, float | None], after: Mapping[str, float | None]) -> list[float]:
    """By how much each of a row's scores got worse. The loss counts only where it is alone."""
    pairs = {name: (before.get(name), value) for name, value in after.items()}
    known = {name: (a, b) for name, (a, b) in pairs.items() if a is not None and b is not None}
    judged = {name: pair for name, pair in known.items() if name != "loss"} or known
    return [abs(a - b) for name, (a, b) in judged.items() if is_better(name, a, b)]
