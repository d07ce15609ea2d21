"""gpt-oss's layer: Qwen3's, with biases in the router and the experts, and another gate."""

import jax
import jax.numpy as jnp
from flax import nnx

from remotetune.recipes.engines.jax.layers import qwen3
from remotetune.recipes.engines.jax.modules.builder import Builder
from remotetune.recipes.engines.jax.modules.experts import Experts, Router

NAMES = qwen3.NAMES
SCALES_EMBEDDINGS = False
# transformers has these built in, whatever config.json says.
_LIMIT, _SLOPE = 7.0, 1.702

new_embedder = qwen3.new_embedder


def new_layer(build: Builder) -> nnx.Module:
    layer = qwen3.new_layer(build)
    layer.mlp = _Mixture(build)
    return layer


class _Mixture(nnx.Module):
    def __init__(self, build: Builder) -> None:
        self.router = Router(build, has_bias=True)
        self.experts = Experts(build, "mlp.experts", _gated, has_bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.experts(x, *self.router(x))


def _gated(both: jax.Array) -> jax.Array:
    gate, up = jnp.unstack(both.reshape(len(both), -1, 2), axis=-1)
    gate, up = jnp.minimum(gate, _LIMIT), jnp.clip(up, -_LIMIT, _LIMIT)
    return gate * jax.nn.sigmoid(_SLOPE * gate) * (up + 1)
