"""Qwen3.5's recurrent layer, which takes the place of attention in Tunix's decoder layer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from remotetune.recipes.engines.jax.modules import delta_rule
from remotetune.recipes.engines.jax.modules.attention import normalized
from remotetune.recipes.engines.jax.modules.builder import Builder, parameter
from remotetune.recipes.engines.jax.modules.context import Context

# The convolution's inputs at the last few tokens, and each head's state.
Memory = tuple[jax.Array, jax.Array]


class Weight(nnx.Module):
    """One that is used as the files have it."""

    def __init__(self, *shape: int) -> None:
        self.weight = parameter(*shape)


class LinearAttention(nnx.Module):
    def __init__(self, build: Builder) -> None:
        self.arch = build.arch
        build.add_linears(self, "linear_attn")
        self.heads = self.in_proj_a.out_features
        self.value_dim = self.in_proj_z.out_features // self.heads
        self.conv1d = Weight(self.in_proj_qkv.out_features, 1, self.arch.convolution)
        self.A_log = parameter(self.heads)
        self.dt_bias = parameter(self.heads)
        self.norm = Weight(self.value_dim)

    def __call__(
        self,
        x: jax.Array,
        context: Context,
        cache: Memory | None,
        mask: jax.Array,
        segment_ids: None = None,
    ) -> tuple[Memory, jax.Array]:
        assert context.ancestry
        key_dim, by_token = self.arch.recurrent_key_dim, x.shape[:2]
        tail, state = cache or (self.new_cache(len(x), 0)[0], None)
        tail, mixed = self._convolve(self.in_proj_qkv(x), tail, context.ancestry.parents)
        cut = mixed.shape[-1] - self.in_proj_z.out_features
        paired, values = jnp.split(jax.nn.silu(mixed), [cut], axis=-1)
        # Queries and keys have a length of 1, and several heads of values may share them.
        paired = normalized(paired.reshape(*by_token, -1, key_dim), 1e-6 / key_dim) * key_dim**-0.5
        paired = paired.repeat(2 * self.heads // paired.shape[2], axis=2)
        queries, keys = jnp.split(paired, 2, axis=2)
        steps = jax.nn.softplus(self.in_proj_a(x).astype(jnp.float32) + self.dt_bias[...])
        read, state = delta_rule.attend(
            queries * key_dim**-0.5,
            keys,
            values.reshape(*by_token, self.heads, -1),
            jax.nn.sigmoid(self.in_proj_b(x).astype(jnp.float32)),
            -jnp.exp(self.A_log[...]) * steps,
            context.ancestry,
            state,
        )
        read = (normalized(read, self.arch.norm_eps) * self.norm.weight[...]).reshape(*by_token, -1)
        gate = jax.nn.silu(self.in_proj_z(x).astype(jnp.float32))
        return (tail, state), self.out_proj((read * gate).astype(x.dtype))

    def new_cache(self, rows: int, size: int) -> Memory:
        tail = (rows, self.arch.convolution - 1, self.in_proj_qkv.out_features)
        state = (rows, self.heads, self.arch.recurrent_key_dim, self.value_dim)
        return jnp.zeros(tail, self.arch.dtype), jnp.zeros(state, jnp.float32)

    def _convolve(
        self, x: jax.Array, tail: jax.Array, parents: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Over each node and its nearest ancestors. Every row continues the tail."""
        reach, taps = tail.shape[1], self.conv1d.weight[...][:, 0].T
        inputs = jnp.concatenate([tail, x], axis=1)
        in_tail = jnp.broadcast_to(jnp.arange(-1, reach - 1).clip(0), tail.shape[:2])
        before = jnp.concatenate([in_tail, parents + reach], axis=1)
        take = jax.vmap(lambda row, places: row.at[places].get(mode="promise_in_bounds"))

        # A loop, since a CPU is slow at gathers that are fused with what follows.
        def add_tap(carried: Any, tap: jax.Array) -> tuple[Any, jax.Array]:
            mixed, last = carried
            return (take(mixed, before) + inputs * tap, take(before, last)), take(inputs, last)

        start = inputs * taps[0], jnp.full(len(x), inputs.shape[1] - 1)
        (mixed, _), lasts = jax.lax.scan(add_tap, start, taps[1:])
        return lasts[::-1].swapaxes(0, 1), mixed[:, reach:]
