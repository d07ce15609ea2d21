"""What a run gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class StepMetrics:
    """A line of metrics.jsonl. A value that is not finite is None, since JSON has no NaN."""

    step: int
    loss: float | None
    learning_rate: float
    grad_norm: float | None
    elapsed: float
    eval_loss: float | None = None
    skipped: bool = False


@dataclass(frozen=True)
class Sample:
    """The model's answer to a prompt, before and after tuning. `expected` is the data's own."""

    prompt: str
    before: str
    after: str
    expected: str | None = None


@dataclass(frozen=True)
class TuningResult:
    """A finished run. `metrics` is summary.json, and `history` is metrics.jsonl."""

    output: Path
    metrics: dict[str, Any]
    history: list[dict[str, Any]] = field(repr=False)
    samples: list[Sample] = field(repr=False)

    @property
    def adapter(self) -> Path:
        """A standard PEFT adapter, with the tokenizer and a model card."""
        return self.output / "adapter"
