"""Opens a model, with or without an adapter, for inference."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from remotetune.errors import ConfigError
from remotetune.recipes import engines
from remotetune.recipes.config.tuning_config import EngineName, TuningConfig
from remotetune.recipes.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from remotetune.recipes.engines.base import Engine, EngineSetup
from remotetune.recipes.files.hub import Repository
from remotetune.recipes.files.temporary import TempFolders
from remotetune.recipes.models.lora import CONFIG_FILE, Adapter
from remotetune.recipes.models.lora_targets import LoraTargets
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.notes import Notes
from remotetune.recipes.models.tuned import Tuned
from remotetune.recipes.planning.inputs import find_adapter

Location = str | os.PathLike[str]
# A name or path, or the keys of that section of the settings.
Section = Location | Mapping[str, Any]


@dataclass(frozen=True)
class Inference(Tuned):
    engine: EngineName
    # Holds any files that had to be fetched or unpacked.
    scratch: TempFolders
    # The processes that hold the model together.
    group: ProcessGroup = SINGLE_PROCESS

    @classmethod
    def open(cls, config: TuningConfig, adapter: Location | None) -> Self:
        engine, scratch = engines.choose(config.engine), TempFolders()
        tuned = open_tuned(config, adapter, scratch)
        engines.check_supports(engine, tuned.model, tuned.config)
        return cls(**vars(tuned), engine=engine, scratch=scratch)

    def load_engine(self, on_base: Callable[[LoraTargets], object] = id) -> Engine:
        """`on_base` sees the model before it gets its adapter."""

        def make(targets: LoraTargets) -> Adapter | None:
            on_base(targets)
            return self.adapter and self.adapter.fitted_to(targets)

        setup = EngineSetup(self.model, make, self.config, self.labels, self.group)
        return engines.load(self.engine, setup)


def open_tuned(config: TuningConfig, adapter: Location | None, scratch: TempFolders) -> Tuned:
    """A run that trained every weight gives a whole model as its adapter, which is the model."""
    settings = config.model
    if adapter and settings.adapter and os.fspath(adapter) != settings.adapter:
        raise ConfigError("adapter and model.adapter name two adapters.\n  Give one of them.")
    given = os.fspath(adapter) if adapter else settings.adapter
    source = find_adapter(given, scratch) if given else None
    if source and not (whole := _whole_model(source)):
        loaded = Adapter.load(source)
        config = loaded.notes.applied_to(config)
        model = Model.open(config.model, source, notes=loaded.notes)
        return Tuned(config, model, loaded, loaded.notes, source)
    named = {"name": whole} if source else {}
    notes = Notes.of_model(settings.model_copy(update=named))
    config = notes.applied_to(config)
    model = Model.open(config.model.model_copy(update=named))
    return Tuned(config, model, None, notes, source)


def _whole_model(source: str) -> str | None:
    if not os.path.isabs(source) or os.path.exists(os.path.join(source, CONFIG_FILE)):
        return None
    for folder in (os.path.join(source, "model"), source):
        if "model_type" in Repository(folder, None).json("config.json"):
            return folder
    return None
