"""Tunix's Qwen3 layer. Apart from attention, Llama's and Qwen2's are the same."""

from flax import nnx

from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.tunix_imports import qwen3

NORMS = {name: name for name in ("input_layernorm", "post_attention_layernorm")}
SCALES_EMBEDDINGS = False


def new_embedder(arch: Architecture, rngs: nnx.Rngs) -> nnx.Module:
    size = arch.vocabulary, arch.width
    return qwen3.Embedder(*size, rngs=rngs, dtype=arch.dtype, param_dtype=arch.dtype)


def new_layer(arch: Architecture, rngs: nnx.Rngs) -> nnx.Module:
    own = {"vocab_size": arch.vocabulary, "norm_eps": arch.norm_eps, "dtype": arch.dtype}
    return qwen3.DecoderLayer(qwen3.ModelConfig(rope_theta=0, **own, **arch.tunix_sizes), rngs=rngs)
