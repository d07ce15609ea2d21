"""A model with or without an adapter, and how it was trained."""

import os
from dataclasses import dataclass

from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.notes import Notes


@dataclass(frozen=True)
class Tuned:
    # The settings that were given, over those of the notes.
    config: TuningConfig
    model: Model
    adapter: Adapter | None
    notes: Notes
    # Where the adapter is.
    source: str | None

    @property
    def labels(self) -> tuple[str, ...]:
        """Empty unless this is a classifier."""
        return (self.adapter.labels if self.adapter else ()) or self.model.labels

    def folders(self, adapter: str | os.PathLike[str] | None) -> list[str | None]:
        """What it is read from, which no output may replace. `adapter` is as it was given."""
        given = os.fspath(adapter) if adapter else None
        return [self.model.repository.name, self.model.vocabulary.name, self.source, given]
