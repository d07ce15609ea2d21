"""What a run gives back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ADAPTER = "adapter"
MODEL = "model"
REPORT = "report.html"

# Values by name, as in a line of metrics.jsonl.
Metrics = dict[str, Any]


def finite(values: Mapping[str, float]) -> Metrics:
    """A value that is not finite becomes None, since JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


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
        """A PEFT adapter with the tokenizer and a model card, or with rank 0 a whole model."""
        is_whole = self.metrics.get("weights") == MODEL
        return self.output / (MODEL if is_whole else ADAPTER)

    @property
    def report(self) -> Path:
        """One self-contained page with the curves, the samples and the settings."""
        return self.output / REPORT

    def _repr_html_(self) -> str:
        from remotetune.recipes.reporting.html_report import as_cell

        return as_cell(self)
