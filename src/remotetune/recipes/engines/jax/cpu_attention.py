"""Attention for a CPU, which visits only the tiles that the mask leaves something of.

Its gradient is written out, since JAX cannot differentiate a loop of unknown length. It also
multiplies so that no tile of scores is transposed, which XLA does slowly on a CPU.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

# The results that a recomputed layer keeps.
KEPT = "attention"
TILE = 64
_MASKED = -1e30

# For each head, the score of one more key, whose value is zero.
Sinks: TypeAlias = jax.Array | None


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array, sinks: Sinks = None
) -> jax.Array:
    """One row. The first three are [length, heads, width], and the queries are scaled."""
    length, groups, width = keys.shape
    tiles = length // TILE

    def tiled(x: jax.Array) -> jax.Array:
        """[tiles, groups, rows, width], where a group's heads follow each other as rows."""
        by_head = x.astype(jnp.float32).reshape(tiles, TILE, -1, width).swapaxes(1, 2)
        return by_head.reshape(tiles, groups, -1, width)

    masks = mask.reshape(tiles, TILE, tiles, TILE).swapaxes(1, 2)
    sinks = None if sinks is None else sinks.repeat(TILE).reshape(groups, -1, 1)
    mixed = _tiled(tiled(queries), tiled(keys), tiled(values), masks, sinks)
    by_token = mixed.reshape(tiles, -1, TILE, width).swapaxes(1, 2)
    return by_token.reshape(queries.shape).astype(queries.dtype)


def _over_visible(masks: jax.Array, visit: Any, start: Any) -> Any:
    """Folds `visit(number, carried)` over the tiles of keys that one tile of queries sees."""
    is_visible = masks.any((1, 2))
    [numbers] = jnp.nonzero(is_visible, size=len(masks))
    return jax.lax.fori_loop(0, is_visible.sum(), lambda i, x: visit(numbers[i], x), start)


def _scores(q: jax.Array, k: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(jnp.tile(mask, (q.shape[1] // TILE, 1)), q @ k.mT, _MASKED)


@jax.custom_vjp
def _tiled(
    queries: jax.Array, keys: jax.Array, values: jax.Array, masks: jax.Array, sinks: Sinks
) -> jax.Array:
    return _forward(queries, keys, values, masks, sinks)[0]


def _forward(
    queries: jax.Array, keys: jax.Array, values: jax.Array, masks: jax.Array, sinks: Sinks
) -> tuple[jax.Array, Any]:
    def query_tile(parts: Any) -> tuple[jax.Array, jax.Array]:
        q, own = parts

        def visit(number: jax.Array, carried: Any) -> Any:
            mixed, total, highest = carried
            scores = _scores(q, keys[number], own[number])
            higher = jnp.maximum(highest, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - higher), jnp.exp(highest - higher)
            total = fade * total + weights.sum(-1, keepdims=True)
            return fade * mixed + weights @ values[number], total, higher

        zeros = jnp.zeros_like(q)
        start = zeros, zeros[..., :1], zeros[..., :1] + _MASKED
        if sinks is not None:
            start = zeros, jnp.ones_like(sinks), sinks
        mixed, total, highest = _over_visible(own, visit, start)
        return mixed / total, highest + jnp.log(total)

    mixed, norms = (checkpoint_name(x, KEPT) for x in jax.lax.map(query_tile, (queries, masks)))
    return mixed, (queries, keys, values, masks, sinks, mixed, norms)


def _backward(kept: Any, grads: jax.Array) -> tuple[jax.Array | None, ...]:
    queries, keys, values, masks, sinks, mixed, norms = kept

    def query_tile(sums: Any, parts: Any) -> Any:
        q, own, grad_output, norm, mean = parts
        q_t, grad_t = jax.lax.optimization_barrier((q.mT, grad_output.mT))

        def visit(number: jax.Array, carried: Any) -> Any:
            (grad_k, grad_v), grad_q = carried
            weights = jnp.exp(_scores(q, keys[number], own[number]) - norm)
            grad_scores = weights * (grad_output @ values[number].mT - mean)
            grad_k = _added(grad_k, number, q_t @ grad_scores)
            grad_v = _added(grad_v, number, grad_t @ weights)
            return (grad_k, grad_v), grad_q + grad_scores @ keys[number]

        return _over_visible(own, visit, (sums, jnp.zeros_like(q)))

    means = (grads * mixed).sum(-1, keepdims=True)
    (grad_k, grad_v), grad_q = jax.lax.scan(
        query_tile, (jnp.zeros_like(keys.mT),) * 2, (queries, masks, grads, norms, means)
    )
    grad_sinks = None if sinks is None else -(jnp.exp(sinks - norms) * means).sum(0)
    return grad_q, grad_k.mT, grad_v.mT, None, grad_sinks


def _added(tiles: jax.Array, number: jax.Array, tile: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(tiles, tiles[number] + tile, number, 0)


_tiled.defvjp(_forward, _backward)
