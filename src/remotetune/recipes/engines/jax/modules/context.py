"""What a layer knows besides its hidden state. Tunix's layers pass it on in place of positions."""

from typing import NamedTuple

import jax

from remotetune.recipes.engines.jax.attention_kernels import Kernel
from remotetune.recipes.engines.jax.modules.delta_rule import Ancestry


class Context(NamedTuple):
    # Both are [rows, length, 1, pairs of dimensions].
    sin: jax.Array
    cos: jax.Array
    positions: jax.Array
    # How many tokens the cache holds.
    used: jax.Array | None
    # If one takes this layer, whose mask it has then prepared.
    kernel: Kernel | None
    # In a model with recurrent layers.
    ancestry: Ancestry | None
    # The keys and values of the last layer that lends them to this one.
    borrowed: tuple[jax.Array, ...] | None
    layer_input: jax.Array | None
