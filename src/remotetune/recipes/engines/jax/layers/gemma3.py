"""Tunix's Gemma 3 layer, which has a norm on either side of attention and of the MLP."""

from flax import nnx

from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.modules.attention import Attention
from remotetune.recipes.engines.jax.modules.builder import Builder
from remotetune.recipes.engines.jax.tunix_imports import gemma3

NAMES = {
    "pre_attention_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "pre_ffw_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
SCALES_EMBEDDINGS = True


def new_embedder(arch: Architecture, rngs: nnx.Rngs) -> nnx.Module:
    return gemma3.Embedder(arch.vocabulary, arch.width, rngs=rngs, param_dtype=arch.dtype)


def new_layer(build: Builder) -> nnx.Module:
    config = gemma3.ModelConfig(num_embed=build.arch.vocabulary, **build.arch.tunix_sizes)
    layer = gemma3.DecoderLayer(config, gemma3.AttentionType.GLOBAL, rngs=build.rngs)
    layer.attn = Attention(build)
    build.add_linears(layer.mlp, "mlp")
    for norm in NAMES:
        setattr(layer, norm, build.norm())
    return layer
