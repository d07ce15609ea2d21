"""Reaches into the engines for what their protocol does not expose."""

import dataclasses

import numpy as np

from remotetune import TuningConfig
from remotetune.recipes import engines
from remotetune.recipes.config.sections import ModelConfig
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.engines import sampler
from remotetune.recipes.engines.base import EngineSetup, Sampling
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.model_info import Model


def load(engine, folder, adapter=None, *, quantize="none", dtype="float32", **settings):
    config = TuningConfig(model={"name": folder, "dtype": dtype, "quantize": quantize}, **settings)
    make = adapter if callable(adapter) else lambda _: adapter and Adapter.load(str(adapter))
    return engines.load(engine, EngineSetup(Model.open(config.model), make, config))


def examples(folder, rows):
    encoder = Model.open(ModelConfig(name=folder)).load_encoder(2048)
    turns = (
        (
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["completion"]},
        )
        for row in rows
    )
    return [encoder.example(Row("a row", messages=pair, answers=(1,))) for pair in turns]


def generate(engine, prompts, limits, *sampling):
    """With no end token. `limits` is one number, or one for each prompt."""
    each = np.broadcast_to(limits, len(prompts)).tolist()
    requests = [sampler.Request(ids, each[n], row=n) for n, ids in enumerate(prompts)]
    batches = sampler.sample(engine, requests, Sampling([], *sampling), 10**6, sampler.LARGE)
    return [ids for batch in batches for ids in batch]


def jax_logits(engine, ids):
    import jax

    ids = np.array(ids)
    lines, length = ids.shape
    positions = np.tile(np.arange(length), (lines, 1))
    mask = np.tile(np.tri(length, dtype=bool), (lines, 1, 1))
    with jax.default_matmul_precision("highest"):
        return np.asarray(engine.decoder(ids, positions, None, mask)[0])


def gradients(engine):
    """The gradient added up so far, under PEFT's names."""
    if hasattr(engine, "decoder"):
        pairs = zip(engine._slots, engine._gradient, strict=True)
        parts = (dataclasses.replace(slot, offset=0).split(np.array(x)) for slot, x in pairs)
        return {name: x for part in parts for name, x in part.items() if name in engine._names}
    return {name: p.grad.cpu().numpy() for name, p in engine._parallel.trained.parameters.items()}
