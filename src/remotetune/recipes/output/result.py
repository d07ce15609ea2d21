"""What a run gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ADAPTER = "adapter"
BEST = "best"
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
    def best(self) -> Path:
        """The same from the step with the best evaluation. With no evaluations, it is `adapter`."""
        step = self.metrics.get("best_step")
        is_kept_once = self.metrics.get("weights") == MODEL and step == self.metrics["steps"]
        return self.adapter if step is None or is_kept_once else self.output / BEST

    @property
    def report(self) -> Path:
        """One self-contained page with the curves, the samples and the settings."""
        return self.output / REPORT

    def _repr_html_(self) -> str:
        from remotetune.display import html
        from remotetune.recipes.output.metrics import outcome
        from remotetune.recipes.output.result_html import result_charts, sample_table, verdict_lines

        return html.fragment(
            html.table([*outcome(self.metrics), *places(self)]),
            verdict_lines(self.history, self.metrics),
            result_charts(self.history, self.metrics),
            sample_table(self.samples),
        )


def places(result: TuningResult) -> list[tuple[str, Path]]:
    is_last = result.metrics.get("best_step") in (None, result.metrics["steps"])
    found = [result.adapter] if is_last else [result.adapter, result.best]
    return [*((path.name.capitalize(), path) for path in found), ("Report", result.report)]
