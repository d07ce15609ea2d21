"""Reaches into the engines for what their protocol does not expose."""

import numpy as np

from remotetune.recipes import engines
from remotetune.recipes.adapter import Adapter
from remotetune.recipes.config import ModelConfig
from remotetune.recipes.data.rows import Row
from remotetune.recipes.engines.base import EngineSetup
from remotetune.recipes.models import Model


def load(engine, folder, adapter=None, *, quantize="none", dtype="float32", **setup):
    model = Model.open(ModelConfig(name=folder, dtype=dtype, quantize=quantize))
    loaded = adapter and Adapter.load(str(adapter))
    return engines.load(engine, EngineSetup(model, lambda shapes: loaded, **setup))


def examples(folder, rows):
    codec = Model.open(ModelConfig(name=folder)).load_codec(2048)
    turns = (
        (
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["completion"]},
        )
        for row in rows
    )
    return [codec.example(Row("a row", messages=pair, answers=(1,))) for pair in turns]


def jax_logits(engine, ids):
    import jax

    ids = np.array(ids)
    lines, length = ids.shape
    positions = np.tile(np.arange(length), (lines, 1))
    mask = np.tile(np.tri(length, dtype=bool), (lines, 1, 1))
    with jax.default_matmul_precision("highest"):
        return np.asarray(engine.decoder(ids, positions, None, mask)[0])


def gradients(engine):
    """The gradient added up so far, as PEFT's A and B for each module."""
    if hasattr(engine, "decoder"):
        from remotetune.recipes.engines.jax import lora

        return lora.take(engine._gradient, engine.decoder.config, engine.decoder.rules)
    return {name: [p.grad.cpu().numpy() for p in pair] for name, pair in engine._matrices.items()}
