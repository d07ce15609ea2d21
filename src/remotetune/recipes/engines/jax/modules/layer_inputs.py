"""Gemma 4's input for each layer, from a token's row of a second table and from its embedding."""

import jax
import jax.numpy as jnp
from flax import nnx

from remotetune.recipes.engines.jax.modules.builder import Builder


class LayerInputs(nnx.Module):
    def __init__(self, build: Builder) -> None:
        self.arch = arch = build.arch
        size = (
            max(arch.layer_input_vocabulary, arch.vocabulary),
            arch.layers * arch.layer_input_width,
        )
        self.embed_tokens_per_layer = nnx.Embed(*size, rngs=build.rngs)
        self.per_layer_model_projection = build.linear("per_layer_model_projection")
        self.per_layer_projection_norm = build.norm(arch.layer_input_width)

    def __call__(self, tokens: jax.Array, x: jax.Array) -> jax.Array:
        """[layers, rows, length, width]"""
        by_layer = (*tokens.shape, self.arch.layers, -1)
        rows = self.embed_tokens_per_layer.embedding[...][tokens].astype(x.dtype).reshape(by_layer)
        projected = self.per_layer_model_projection(x) * self.arch.width**-0.5
        projected = self.per_layer_projection_norm(projected.reshape(by_layer))
        return jnp.moveaxis((projected + rows * self.arch.layer_input_width**0.5) * 0.5**0.5, 2, 0)
