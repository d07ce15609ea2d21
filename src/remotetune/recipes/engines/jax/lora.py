"""Applies Qwix's LoRA and quantisation to a layer, and maps its matrices to and from PEFT's."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx

from remotetune.recipes.adapter import Adapter, Weights
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.attention import rotation

# bitsandbytes' block size, so that both engines round to the same values.
_TILE = 64


@dataclass(frozen=True)
class Rules:
    quantize: str
    # The projections that have an adapter in any layer.
    adapted: frozenset[str] = frozenset()
    rank: int = 0
    alpha: float = 0.0
    dropout: float = 0.0


def rules_for(shape: Architecture, quantize: str, adapter: Adapter | None, dropout: float) -> Rules:
    if adapter is None:
        return Rules(quantize)
    adapted = (key for key in shape.projections if adapter.weights.keys() & shape.module_names(key))
    return Rules(quantize, frozenset(adapted), adapter.rank, adapter.alpha, dropout)


def module(layer: nnx.Module, projection: str) -> Any:
    parent, name = _path(projection)
    return getattr(getattr(layer, parent), name)


def apply(layer: nnx.Module, shape: Architecture, rules: Rules, rngs: nnx.Rngs) -> nnx.Module:
    """Qwix finds the weights by running the layer once."""
    turn = rotation(jnp.zeros((1, 1)), jnp.zeros(shape.head_dim // 2))
    inputs = jnp.zeros((1, 1, shape.width), shape.dtype), turn, None, jnp.ones((1, 1, 1), bool)
    return qwix.apply_lora_to_model(layer, _provider(shape, rules, dropout=0), *inputs, rngs=rngs)


def with_dropout(
    layer: nnx.Module, shape: Architecture, rules: Rules, key: jax.Array
) -> nnx.Module:
    """Qwix's dropout cannot be turned off, so the model has none and training adds it."""
    provider = _provider(shape, rules, dropout=rules.dropout)
    rngs = nnx.Rngs(dropout=key)
    layer = qwix.apply_lora_to_model(layer, provider, rngs=rngs, skip_nnx_init=True)
    layer.set_attributes(qwix_rngs=rngs)
    return layer


def put(layers: nnx.Module, shape: Architecture, rules: Rules, weights: Weights) -> None:
    for projection in rules.adapted:
        inputs, outputs = shape.projections[projection]
        # With both matrices at zero neither has a gradient, so a layer that is left out stays out.
        absent = np.zeros((rules.rank, inputs)), np.zeros((outputs, rules.rank))
        pairs = [weights.get(name, absent) for name in shape.module_names(projection)]
        a, b = (
            np.stack([matrix.T for matrix in matrices]) for matrices in zip(*pairs, strict=True)
        )
        module(layers, projection).kernel_lora_a = nnx.LoRAParam(jnp.asarray(a, jnp.float32))
        module(layers, projection).kernel_lora_b = nnx.LoRAParam(jnp.asarray(b, jnp.float32))


def take(state: nnx.State, shape: Architecture, rules: Rules) -> Weights:
    """The matrices of every layer, from a decoder's LoRA state or its gradient."""
    weights: Weights = {}
    for projection in rules.adapted:
        parent, name = _path(projection)
        node = state["layers"][parent][name]
        a, b = (np.array(node[f"kernel_lora_{letter}"][...]) for letter in "ab")
        weights |= {name: (a[i].T, b[i].T) for i, name in enumerate(shape.module_names(projection))}
    return weights


def _path(projection: str) -> list[str]:
    return projection.replace("self_attn.", "attn.").split(".")


def _provider(shape: Architecture, rules: Rules, *, dropout: float) -> qwix.LoraProvider:
    listed = []
    for projection, (inputs, _) in shape.projections.items():
        settings: dict[str, Any] = {"module_path": "/".join(_path(projection))}
        if rules.quantize != "none":
            # A tile has to divide the inputs. int8 has one scale for each output.
            tile = math.gcd(inputs, _TILE) if rules.quantize == "nf4" else None
            settings |= {"weight_qtype": rules.quantize, "tile_size": tile}
        if projection in rules.adapted:
            listed.append(
                qwix.LoraRule(rank=rules.rank, alpha=rules.alpha, dropout=dropout, **settings)
            )
        else:
            listed.append(qwix.QuantizationRule(**settings))
    return qwix.LoraProvider(listed)
