"""Applies Qwix's LoRA and quantization to a layer."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from flax import nnx

from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.attention import rotation
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.quantization import nf4_block


@dataclass(frozen=True)
class Rules:
    quantize: str
    # The projections that have an adapter in any layer.
    adapted: frozenset[str] = frozenset()
    rank: int = 0
    alpha: float = 0.0
    dropout: float = 0.0
    # Those whose embeddings are trained.
    tokens: tuple[int, ...] = ()


def rules_for(arch: Architecture, quantize: str, adapter: Adapter, dropout: float) -> Rules:
    adapted = (key for key in arch.projections if adapter.weights.keys() & arch.module_names(key))
    return Rules(quantize, frozenset(adapted), adapter.rank, adapter.alpha, dropout, adapter.tokens)


def apply(layer: nnx.Module, arch: Architecture, rules: Rules, rngs: nnx.Rngs) -> nnx.Module:
    """Qwix finds the weights by running the layer once."""
    if rules == Rules("none"):
        return layer
    rope = rotation(jnp.zeros((1, 1)), jnp.zeros(arch.head_dim // 2))
    inputs = jnp.zeros((1, 1, arch.width), arch.dtype), rope, None, jnp.ones((1, 1, 1), bool)
    return qwix.apply_lora_to_model(layer, _provider(arch, rules, dropout=0), *inputs, rngs=rngs)


def with_dropout(layer: nnx.Module, arch: Architecture, rules: Rules, key: jax.Array) -> nnx.Module:
    """Qwix's dropout cannot be turned off, so the model has none and training adds it."""
    provider = _provider(arch, rules, dropout=rules.dropout)
    rngs = nnx.Rngs(dropout=key)
    layer = qwix.apply_lora_to_model(layer, provider, rngs=rngs, skip_nnx_init=True)
    layer.set_attributes(qwix_rngs=rngs)
    return layer


def transpose_gradients(layer: nnx.Module, rules: Rules) -> None:
    """See `LoraLinear`."""
    for projection in rules.adapted:
        functools.reduce(getattr, path(projection), layer).adapter_scale = rules.alpha / rules.rank


def path(projection: str) -> list[str]:
    return projection.replace("self_attn.", "attn.").split(".")


def _provider(arch: Architecture, rules: Rules, *, dropout: float) -> qwix.LoraProvider:
    listed = []
    for projection, (inputs, _) in arch.projections.items():
        settings: dict[str, Any] = {"module_path": "/".join(path(projection))}
        if rules.quantize != "none":
            # int8 has one scale for each output.
            tile = nf4_block(inputs) if rules.quantize == "nf4" else None
            settings |= {"weight_qtype": rules.quantize, "tile_size": tile}
        if projection in rules.adapted:
            settings |= {"rank": rules.rank, "alpha": rules.alpha, "dropout": dropout}
            listed.append(qwix.LoraRule(**settings))
        else:
            listed.append(qwix.QuantizationRule(**settings))
    return qwix.LoraProvider(listed)
