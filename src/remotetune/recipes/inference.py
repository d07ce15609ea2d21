"""Opens a model, with or without an adapter, to be asked rather than trained."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from remotetune.recipes import engines
from remotetune.recipes.adapter import Adapter
from remotetune.recipes.config import EngineName, TuningConfig
from remotetune.recipes.data.tokenize import Codec
from remotetune.recipes.engines.base import Engine, EngineSetup
from remotetune.recipes.models import Model

# A name or path, or the keys of that section of the settings.
Section = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Inference:
    engine: EngineName
    model: Model
    adapter: Adapter | None
    codec: Codec

    @classmethod
    def open(cls, config: TuningConfig, adapter: str | os.PathLike[str] | None) -> Self:
        source = os.fspath(adapter) if adapter else config.model.adapter
        engine = engines.choose(config.engine)
        model = Model.open(config.model, source)
        engines.check_supports(engine, model)
        return cls(
            engine,
            model,
            Adapter.load(source) if source else None,
            model.load_codec(config.data.max_length),
        )

    def load_engine(self) -> Engine:
        adapter = self.adapter
        return engines.load(
            self.engine,
            EngineSetup(self.model, lambda shapes: adapter and adapter.fitted_to(shapes)),
        )
