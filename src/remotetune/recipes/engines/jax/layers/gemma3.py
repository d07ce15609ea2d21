"""Tunix's Gemma 3 layer, which has a norm on either side of attention and of the MLP."""

from flax import nnx

from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.tunix_imports import gemma3

NORMS = {
    "pre_attention_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "pre_ffw_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
SCALES_EMBEDDINGS = True


def new_embedder(arch: Architecture, rngs: nnx.Rngs) -> nnx.Module:
    return gemma3.Embedder(arch.vocabulary, arch.width, rngs=rngs, param_dtype=arch.dtype)


def new_layer(arch: Architecture, rngs: nnx.Rngs) -> nnx.Module:
    config = gemma3.ModelConfig(num_embed=arch.vocabulary, **arch.tunix_sizes)
    return gemma3.DecoderLayer(config, gemma3.AttentionType.GLOBAL, rngs=rngs)
