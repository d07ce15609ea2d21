"""The attention that takes the place of Tunix's own in its decoder layers.

Tunix's Llama and Qwen3 ignore `rope_theta` and have no rope scaling. Its Gemma measures the
window in indices, which is wrong in a packed microbatch, and fuses k and v, which then share one
LoRA matrix where PEFT has two. Here rotation and mask come from the caller, and each projection is
a linear module of its own.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from remotetune.recipes.engines.jax import attention_kernels
from remotetune.recipes.engines.jax.modules.builder import Builder, parameter
from remotetune.recipes.engines.jax.modules.context import Context

# Both are [rows, tokens, heads, width].
KeysAndValues = tuple[jax.Array, jax.Array]


class Attention(nnx.Module):
    def __init__(self, build: Builder) -> None:
        self.arch, self.shape = build.arch, build.shape
        build.add_linears(self, "self_attn")
        if self.arch.support.has_qk_norm:
            self.q_norm = build.norm(self.shape.head_dim)
        if self.arch.support.has_qk_norm and self.shape.has_keys:
            self.k_norm = build.norm(self.shape.head_dim)
        self.sinks = parameter(self.arch.heads) if self.arch.support.has_sinks else None

    def __call__(
        self,
        x: jax.Array,
        context: Context,
        cache: KeysAndValues | None,
        mask: attention_kernels.Mask,
        segment_ids: None = None,
    ) -> tuple[KeysAndValues, jax.Array]:
        """The arguments are in the order in which Tunix's layers pass them."""
        arch, kernel = self.arch, context.kernel
        queries = self.q_proj(x).reshape(*x.shape[:2], arch.heads, -1)
        if is_gated := queries.shape[-1] > self.shape.head_dim:
            queries, gate = jnp.split(queries, 2, axis=-1)
        queries = _rotate(self.q_norm(queries) if arch.support.has_qk_norm else queries, context)
        if arch.query_growth:
            growth, step = arch.query_growth
            factors = 1 + growth * jnp.log1p(context.positions // step)
            queries *= factors[..., None, None].astype(x.dtype)
        keys, values = context.borrowed or self._keys_and_values(x, context, cache)
        sinks = None if self.sinks is None else self.sinks[...]
        if kernel:
            mixed = kernel(queries * arch.attention_scale, keys, values, mask, sinks)
        else:
            mixed = attention_kernels.plain(
                queries, keys, values, mask, sinks, arch.attention_scale
            )
        if is_gated:
            mixed *= jax.nn.sigmoid(gate)
        return (keys, values), self.o_proj(mixed.astype(x.dtype).reshape(*x.shape[:2], -1))

    def new_cache(self, rows: int, size: int) -> KeysAndValues | None:
        shape = (rows, size, self.shape.kv_heads, self.shape.head_dim)
        return (jnp.zeros(shape, self.arch.dtype),) * 2 if self.shape.has_keys else None

    def _keys_and_values(
        self, x: jax.Array, context: Context, cache: KeysAndValues | None
    ) -> KeysAndValues:
        support, by_head = self.arch.support, (*x.shape[:2], -1, self.shape.head_dim)
        keys = self.k_proj(x).reshape(by_head)
        values = self.v_proj(x).reshape(by_head) if self.shape.has("v_proj") else keys
        keys = _rotate(self.k_norm(keys) if support.has_qk_norm else keys, context)
        if support.has_value_norm:
            values = normalized(values, self.arch.norm_eps).astype(x.dtype)
        if cache is None:
            return keys, values
        keys = jax.lax.dynamic_update_slice_in_dim(cache[0], keys, context.used, axis=1)
        return keys, jax.lax.dynamic_update_slice_in_dim(cache[1], values, context.used, axis=1)


def normalized(x: jax.Array, epsilon: float) -> jax.Array:
    """An RMS norm with no weights, in float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon)


def _rotate(x: jax.Array, context: Context) -> jax.Array:
    sin, cos = context.sin, context.cos
    first, second, rest = jnp.split(x, (sin.shape[-1], 2 * sin.shape[-1]), axis=-1)
    parts = first * cos - second * sin, second * cos + first * sin, rest
    return jnp.concatenate(parts, axis=-1).astype(x.dtype)
