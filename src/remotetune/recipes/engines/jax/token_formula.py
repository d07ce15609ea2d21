"""A loss over tokens, as the key under which JAX keeps the step that it has compiled."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from remotetune.recipes.engines.base import TokenLoss


@dataclass(frozen=True)
class TokenFormula:
    """Two are equal if they compute the same.

    A user's function may be a new lambda in each step, or read a variable that has changed since.
    """

    operations: str
    constants: tuple[bytes, ...]
    function: Callable[[Any, Any, Any], Any] = field(compare=False)

    @classmethod
    def of(cls, loss: TokenLoss) -> Self:
        trial = np.zeros((2, loss.loss_inputs.shape[1]), np.float32)
        traced = jax.make_jaxpr(lambda *inputs: loss.formula(jnp, *inputs))(trial[:, 0], trial)
        constants = tuple(np.asarray(one).tobytes() for one in traced.consts)
        return cls(str(traced), constants, loss.formula)

    def __call__(self, xp: Any, logprobs: jax.Array, inputs: jax.Array) -> jax.Array:
        """What it makes of the unused slots is lost, since their logprobs have no gradient."""
        return jnp.sum(self.function(xp, logprobs.ravel(), inputs.reshape(logprobs.size, -1)))
