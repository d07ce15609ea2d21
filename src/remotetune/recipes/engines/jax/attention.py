"""The attention that takes the place of Tunix's own in its decoder layers.

Tunix's Llama and Qwen3 ignore `rope_theta` and have no rope scaling. Its Gemma measures the
window in indices, which is wrong in a packed microbatch, and fuses k and v, which then share one
LoRA matrix where PEFT has two. Here rotation and mask come from the caller, and each projection is
a linear module of its own.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.attention_kernels import Kernel
from remotetune.recipes.engines.jax.lora_linear import LoraLinear
from remotetune.recipes.engines.jax.tunix_imports import qwen3


class Rotation(NamedTuple):
    """Both are [rows, length, 1, head_dim / 2]."""

    sin: jax.Array
    cos: jax.Array


class LayerCache(NamedTuple):
    keys: jax.Array
    values: jax.Array
    used: jax.Array


def rotation(positions: jax.Array, frequencies: jax.Array) -> Rotation:
    angles = positions[:, :, None, None] * frequencies
    return Rotation(jnp.sin(angles), jnp.cos(angles))


def rms_norm(arch: Architecture, width: int, rngs: nnx.Rngs) -> nnx.Module:
    """Serves Gemma too, whose own norm in Tunix has a fixed epsilon; see `state_dict_map.py`."""
    return qwen3.RMSNorm(
        width, norm_eps=arch.norm_eps, rngs=rngs, dtype=arch.dtype, param_dtype=jnp.float32
    )


def linear(arch: Architecture, projection: str, rngs: nnx.Rngs) -> LoraLinear:
    biased = projection.partition(".")[2] in arch.biased
    inputs, outputs = arch.projections[projection]
    return LoraLinear(inputs, outputs, use_bias=biased, param_dtype=arch.dtype, rngs=rngs)


class Attention(nnx.Module):
    kernel: Kernel | None = None

    def __init__(self, arch: Architecture, rngs: nnx.Rngs) -> None:
        self.head_dim = arch.head_dim
        self.scale = arch.attention_scale
        self.q_proj = linear(arch, "self_attn.q_proj", rngs)
        self.k_proj = linear(arch, "self_attn.k_proj", rngs)
        self.v_proj = linear(arch, "self_attn.v_proj", rngs)
        self.o_proj = linear(arch, "self_attn.o_proj", rngs)
        self.has_qk_norm = arch.support.has_qk_norm
        if self.has_qk_norm:
            self.q_norm = rms_norm(arch, arch.head_dim, rngs)
            self.k_norm = rms_norm(arch, arch.head_dim, rngs)

    def __call__(
        self,
        x: jax.Array,
        rope: Rotation,
        cache: LayerCache | None,
        mask: jax.Array,
        segment_ids: None = None,
    ) -> tuple[LayerCache | None, jax.Array]:
        """The arguments are in the order in which Tunix's layers pass them."""
        by_head = (*x.shape[:2], -1, self.head_dim)
        projections = self.q_proj, self.k_proj, self.v_proj
        queries, keys, values = (project(x).reshape(by_head) for project in projections)
        if self.has_qk_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        queries, keys = _rotate(queries, rope), _rotate(keys, rope)
        if cache is not None:
            keys = jax.lax.dynamic_update_slice_in_dim(cache.keys, keys, cache.used, axis=1)
            values = jax.lax.dynamic_update_slice_in_dim(cache.values, values, cache.used, axis=1)
            cache = LayerCache(keys, values, cache.used + x.shape[1])
        if self.kernel and self.kernel.takes(*x.shape[:2]):
            mixed = self.kernel(queries * self.scale, keys, values, mask)
        else:
            # JAX asks for a float16 product that only GPUs have.
            lacks_type = x.dtype == jnp.float16 and jax.default_backend() != "gpu"
            parts = (x.astype(jnp.float32) if lacks_type else x for x in (queries, keys, values))
            mixed = jax.nn.dot_product_attention(*parts, mask=mask[:, None], scale=self.scale)
        return cache, self.o_proj(mixed.astype(x.dtype).reshape(*x.shape[:2], -1))


def _rotate(x: jax.Array, rope: Rotation) -> jax.Array:
    first, second = jnp.split(x, 2, axis=-1)
    halves = first * rope.cos - second * rope.sin, second * rope.cos + first * rope.sin
    return jnp.concatenate(halves, axis=-1).astype(x.dtype)
