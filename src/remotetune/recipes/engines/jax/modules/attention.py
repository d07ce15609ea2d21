"""The attention that takes the place of Tunix's own in its decoder layers.

Tunix's Llama and Qwen3 ignore `rope_theta` and have no rope scaling. Its Gemma measures the
window in indices, which is wrong in a packed microbatch, and fuses k and v, which then share one
LoRA matrix where PEFT has two. Here rotation and mask come from the caller, and each projection is
a linear module of its own.
"""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from remotetune.recipes.engines.jax import attention_kernels
from remotetune.recipes.engines.jax.modules.builder import Builder, parameter
from remotetune.recipes.engines.jax.modules.context import Context

# Both are [rows, tokens, heads, width]. Those of a prefix that all rows share may follow.
KeysAndValues = tuple[jax.Array, ...]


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
        remembered = context.borrowed or self._keys_and_values(x, context, cache)
        keys, values, *common = remembered
        sinks = None if self.sinks is None else self.sinks[...]
        if common:
            mixed = _after_prefix(queries * arch.attention_scale, remembered, mask, sinks)
        elif kernel:
            mixed = kernel(queries * arch.attention_scale, keys, values, mask, sinks)
        else:
            mixed = attention_kernels.plain(
                queries, keys, values, mask, sinks, arch.attention_scale
            )
        if is_gated:
            mixed *= jax.nn.sigmoid(gate)
        return remembered, self.o_proj(mixed.astype(x.dtype).reshape(*x.shape[:2], -1))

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
        assert context.used is not None
        used = context.used - (cache[2].shape[1] if cache[2:] else 0)
        keys = jax.lax.dynamic_update_slice_in_dim(cache[0], keys, used, axis=1)
        return keys, jax.lax.dynamic_update_slice_in_dim(cache[1], values, used, axis=1), *cache[2:]


def _after_prefix(
    queries: jax.Array, remembered: KeysAndValues, mask: jax.Array, sinks: jax.Array | None
) -> jax.Array:
    """The prefix's keys and values are read once for all the rows. The queries are scaled."""
    keys, values, common_keys, common_values = remembered
    grouped = queries.reshape(*queries.shape[:2], keys.shape[2], -1, queries.shape[3])
    times = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
    parts = (
        times("rqhgd,khd->rhgqk", grouped, common_keys[0]),
        times("rqhgd,rkhd->rhgqk", grouped, keys),
    )
    scores = jnp.where(mask[:, None, None], jnp.concatenate(parts, 4), -jnp.inf)
    total = jax.nn.logsumexp(scores, 4, keepdims=True)
    if sinks is not None:
        total = jnp.logaddexp(total, sinks.reshape(keys.shape[2], -1, 1, 1))
    first, own = jnp.split(jnp.exp(scores - total).astype(values.dtype), [common_keys.shape[1]], 4)
    mixed = times("rhgqk,khd->rqhgd", first, common_values[0])
    return (mixed + times("rhgqk,rkhd->rqhgd", own, values)).reshape(queries.shape)


def normalized(x: jax.Array, epsilon: float) -> jax.Array:
    """An RMS norm with no weights, in float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon)


def _rotate(x: jax.Array, context: Context) -> jax.Array:
    sin, cos = context.sin, context.cos
    first, second, rest = jnp.split(x, (sin.shape[-1], 2 * sin.shape[-1]), axis=-1)
    parts = first * cos - second * sin, second * cos + first * sin, rest
    return jnp.concatenate(parts, axis=-1).astype(x.dtype)
