"""Tunix's Gemma 4 layer: Gemma 3's, with a scale, and perhaps experts or an input of its own."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from remotetune.recipes.engines.jax.layers import gemma3
from remotetune.recipes.engines.jax.modules import experts
from remotetune.recipes.engines.jax.modules.attention import Attention, normalized
from remotetune.recipes.engines.jax.modules.builder import Buffer, Builder, parameter
from remotetune.recipes.engines.jax.modules.context import Context
from remotetune.recipes.engines.jax.tunix_imports import gemma4

_AFTER_MLPS = {
    "dense_post_ffw_norm": "post_feedforward_layernorm_1",
    "moe_post_ffw_norm": "post_feedforward_layernorm_2",
}
NAMES = gemma3.NAMES | _AFTER_MLPS | {"moe": "", "skip_scale": "layer_scalar"}
SCALES_EMBEDDINGS = True

new_embedder = gemma3.new_embedder


def new_layer(build: Builder) -> nnx.Module:
    arch, has_experts = build.arch, build.shape.has("experts")
    own = {"num_embed": arch.vocabulary, "per_layer_input_dim": arch.layer_input_width}
    config = gemma4.ModelConfig(**own, **arch.tunix_sizes)
    layer = _Layer(config, gemma4.AttentionType.GLOBAL, rngs=build.rngs)
    layer.config = dataclasses.replace(config, enable_moe=has_experts)
    layer.attn = _Attention(build)
    layer.skip_scale = Buffer(jnp.ones(1))
    build.add_linears(layer, "")
    build.add_linears(layer.mlp, "mlp")
    for norm in gemma3.NAMES | (_AFTER_MLPS if has_experts else {}):
        setattr(layer, norm, build.norm())
    if arch.layer_input_width:
        layer.post_per_layer_input_norm = build.norm()
    if has_experts:
        # Tunix's router reads the experts' normed input, and transformers' the layer's own.
        layer.moe_pre_ffw_norm, layer.moe = nnx.identity, _Mixture(build)
    return layer


class _Layer(gemma4.DecoderLayer):
    def __call__(self, x: jax.Array, context: Context, cache: Any, mask: jax.Array) -> Any:
        cache, result, _ = self.block(x, context, cache, mask, context.layer_input)
        return cache, result.astype(x.dtype)


class _Attention(Attention):
    def __call__(self, *inputs: Any, kv_shared_cache: None) -> Any:  # type: ignore[override]
        """Shared keys and values come in the context, and leave as the cache."""
        return *super().__call__(*inputs), None


class _Mixture(nnx.Module):
    def __init__(self, build: Builder) -> None:
        self.router = _Router(build)
        self.pre_feedforward_layernorm_2 = build.norm()
        self.experts = experts.Experts(build, "experts", _gated)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.experts(self.pre_feedforward_layernorm_2(x), *self.router(x))


class _Router(nnx.Module):
    def __init__(self, build: Builder) -> None:
        self.arch = build.arch
        self.proj = build.linear("router.proj")
        self.scale = parameter(self.arch.width)
        self.per_expert_scale = parameter(self.proj.out_features)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        scaled = normalized(x, self.arch.norm_eps) * self.scale[...] * self.arch.width**-0.5
        chosen, weights = experts.choose(self.arch, self.proj(scaled.astype(x.dtype)))
        return chosen, weights * self.per_expert_scale[...][chosen]


def _gated(both: jax.Array) -> jax.Array:
    gate, up = jnp.split(both, 2, axis=-1)
    return jax.nn.gelu(gate) * up
