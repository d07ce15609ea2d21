"""cuDNN's flash attention, which reads a tree's mask as a bias and keeps no scores.

Pallas's attention for a GPU takes only segments, in which rows cannot share a prefix.
"""

from typing import Any

import jax
import jax.numpy as jnp

from remotetune.recipes.engines.jax.cpu_attention import Sinks

BLOCK = 64
# cuDNN wants a multiple of this for the width of a head.
_WIDTH_STEP = 8


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array, sinks: Sinks = None
) -> jax.Array:
    """One row, as in `cpu_attention.attend`."""
    if sinks is not None:
        return _with_sinks(queries, keys, values, mask, sinks)
    # A tree's mask is causal too, and saying so lets cuDNN skip the blocks above the diagonal.
    return jax.nn.dot_product_attention(
        queries, keys, values, mask=mask, scale=1.0, is_causal=True, implementation="cudnn"
    )


def is_kept(primitive: Any, *operands: Any, **parameters: Any) -> bool:
    """A policy for `jax.checkpoint`, since JAX gives the kernel's results no name."""
    return bool(primitive.name == "dot_product_attention_fwd_wrapper")


def _with_sinks(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array, sinks: jax.Array
) -> jax.Array:
    """The sink is a key before the row, with a dimension of its own for each head's score."""
    width = queries.shape[-1]
    padding = (BLOCK, 0), (0, 0), (0, _WIDTH_STEP)
    queries, keys, values = (jnp.pad(x, padding) for x in (queries, keys, values))
    queries = queries.at[:, :, width].set(sinks.astype(queries.dtype))
    mask = jnp.pad(mask, (BLOCK, 0)).at[:, 0].set(True)
    return attend(queries, keys.at[0, :, width].set(1), values, mask)[BLOCK:, :, :width]
