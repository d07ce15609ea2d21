"""What a tracker offers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.output.metrics import Metrics
from remotetune.recipes.output.result import TuningResult


@dataclass(frozen=True)
class TrackedRun:
    # The same after a resume.
    id: str
    name: str
    output: Path
    config: TuningConfig
    stored_config: Mapping[str, Any]
    resumed_after: int

    @property
    def parameters(self) -> dict[str, Any]:
        """The resolved settings by their dotted names."""
        flat: dict[str, Any] = {}
        for name, value in self.stored_config.items():
            if name in TuningConfig.model_fields and isinstance(value, dict):
                flat |= {f"{name}.{key}": inner for key, inner in value.items()}
            elif name in TuningConfig.model_fields:
                flat[name] = value
        return flat


class Tracker(Protocol):
    """Called from one thread. After a failure, `open` is called again."""

    def open(self) -> int:
        """Find or start the tracked run. Returns the last step that it has, or -1."""

    def log(self, lines: Sequence[Metrics]) -> None: ...

    def close(self, result: TuningResult | None) -> None:
        """With no result, the run has failed."""


def numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {
        key: float(value)
        for key, value in values.items()
        if isinstance(value, int | float) and key != "step"
    }
