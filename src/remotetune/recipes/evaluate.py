"""A model's loss on a data file."""

import os
from typing import Any, Literal

from remotetune.errors import ConfigError
from remotetune.recipes.config import TuningConfig
from remotetune.recipes.data.examples import tokenize_rows
from remotetune.recipes.data.rows import load_table
from remotetune.recipes.inference import Inference, Section
from remotetune.recipes.memory import explaining_memory_errors
from remotetune.recipes.run import Sources
from remotetune.recipes.training import loop


def evaluate(
    model: Section,
    data: Section,
    *,
    adapter: str | os.PathLike[str] | None = None,
    engine: Literal["auto", "jax", "torch"] = "auto",
) -> dict[str, Any]:
    """`eval_loss`, the mean loss per answer token over every row, and the number of `eval_rows`."""
    config = TuningConfig(model=model, data=data, engine=engine)
    if config.data.path is None:
        raise ConfigError("data has no path.\n  Name a JSON, JSON Lines or CSV file.")
    rows = load_table(Sources.of(config).data, config.data).rows
    inference = Inference.open(config, adapter)
    examples = tokenize_rows(rows, inference.codec, "eval").kept
    with explaining_memory_errors():
        loaded = inference.load_engine()
        layout = loop.Layout.choose(loaded, config, examples)
        return {"eval_loss": loop.mean_loss(loaded, layout, examples), "eval_rows": len(examples)}
