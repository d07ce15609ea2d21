"""Tunix's Qwen3 layer. Apart from attention and the MLP, most families' are the same."""

import jax
import jax.numpy as jnp
from flax import nnx

from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.modules.attention import Attention
from remotetune.recipes.engines.jax.modules.builder import Builder
from remotetune.recipes.engines.jax.modules.experts import Experts, Router
from remotetune.recipes.engines.jax.modules.linear_attention import LinearAttention
from remotetune.recipes.engines.jax.tunix_imports import qwen3

NAMES: dict[str, str] = {}
SCALES_EMBEDDINGS = False


def new_embedder(arch: Architecture, rngs: nnx.Rngs) -> nnx.Module:
    size = arch.vocabulary, arch.width
    return qwen3.Embedder(*size, rngs=rngs, dtype=arch.dtype, param_dtype=arch.dtype)


def new_layer(build: Builder) -> nnx.Module:
    arch = build.arch
    own = {"vocab_size": arch.vocabulary, "norm_eps": arch.norm_eps, "dtype": arch.dtype}
    config = qwen3.ModelConfig(rope_theta=0, **own, **arch.tunix_sizes)
    layer = qwen3.DecoderLayer(config, rngs=build.rngs)
    layer.input_layernorm, layer.post_attention_layernorm = build.norm(), build.norm()
    layer.attn = (LinearAttention if build.shape.is_recurrent else Attention)(build)
    if build.shape.has("experts"):
        layer.mlp = _Mixture(build, layer.mlp)
    build.add_linears(layer.mlp, "mlp")
    return layer


class _Mixture(nnx.Module):
    """Tunix's computes every expert for every token, except on a TPU."""

    def __init__(self, build: Builder, mlp: nnx.Module) -> None:
        self.gate = Router(build)
        self.experts = Experts(build, "mlp.experts", _gated)
        self.shared_expert = mlp if build.shape.has("shared_expert") else None
        build.add_linears(mlp, "mlp.shared_expert")

    def __call__(self, x: jax.Array) -> jax.Array:
        mixed = self.experts(x, *self.gate(x))
        if self.shared_expert is None:
            return mixed
        return mixed + jax.nn.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)


def _gated(both: jax.Array) -> jax.Array:
    gate, up = jnp.split(both, 2, axis=-1)
    return jax.nn.silu(gate) * up
