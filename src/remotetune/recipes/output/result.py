"""What a run gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ADAPTER = "adapter"
MODEL = "model"
REPORT = "report.html"


@dataclass(frozen=True)
class Sample:
    """The model's answer to a prompt, before and after tuning. `expected` is the data's own."""

    __module__ = "remotetune"

    prompt: str
    before: str
    after: str
    expected: str | None = None


@dataclass(frozen=True)
class TuningResult:
    """A finished run.

    Attributes:
        output: The run's folder on this machine.
        metrics: The contents of `summary.json`, such as `eval_loss`.
        history: The lines of `metrics.jsonl`, one for each step.
        samples: The model's answers to a few prompts, before and after tuning.
    """

    __module__ = "remotetune"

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
        from remotetune.display import html
        from remotetune.recipes.output.metrics import outcome
        from remotetune.recipes.output.result_html import RESULTS, curve_charts, sample_table

        places = [(self.adapter.name.capitalize(), self.adapter), ("Report", self.report)]
        return html.fragment(
            html.table([*outcome(self.metrics), *places]),
            curve_charts(self.history, self.metrics, *RESULTS),
            sample_table(self.samples),
        )
