"""A linear module whose adapter's gradient is cheap on a CPU."""

from typing import Any

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from remotetune.recipes.engines.jax.modules import nf4

# The results that a recomputed layer keeps.
KEPT = "linear"


class LoraLinear(nnx.Linear):
    """Qwix adds the adapter. JAX's own gradient for it transposes the wide input and output.

    On a CPU those copies take a fifth of a step. With `adapter_scale` set, the gradient is taken
    the other way round, so that only what is as narrow as the rank is transposed.
    """

    kernel: Any
    # Its own `lora.Rules`.
    rules: Any
    adapter_scale: float | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.adapter_scale is None:
            return checkpoint_name(self._product(x), KEPT)
        params = self.kernel_lora_a, self.kernel_lora_b
        a, b = (param[...] for param in params)
        for param in params:
            param.set_value(jax.lax.stop_gradient(param[...]))
        result = checkpoint_name(self._product(x), KEPT)
        return _depending_on(result, x, a, b * self.adapter_scale)

    def _product(self, x: jax.Array) -> jax.Array:
        if isinstance(self.kernel, nnx.Param):
            return super().__call__(x)
        # Flax would pass a copy of a quantized kernel. Qwix then looks for it by its shape, and
        # silently leaves the adapter out if A or B has that shape too.
        self.kernel = self.kernel[...]
        if nf4.is_nf4(self.kernel.array):
            self.kernel = self.kernel.replace(array=nf4.dequantize(self.kernel.array))
        result = self.dot_general(x, self.kernel, (((x.ndim - 1,), (0,)), ((), ())))
        return result if self.bias is None else result + self.bias[...]


@jax.custom_vjp
def _depending_on(result: jax.Array, x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """`result`, which holds `x @ a @ b` as a constant of `a` and `b`."""
    return result


def _forward(result: jax.Array, *kept: jax.Array) -> tuple[jax.Array, Any]:
    return result, kept


def _backward(kept: Any, grad_output: jax.Array) -> tuple[jax.Array | None, ...]:
    x, a, b = kept
    rows, grads = (wide.reshape(-1, wide.shape[-1]) for wide in (x, grad_output))
    # XLA would swap the operands back, to save the transposes on either side.
    hold = jax.lax.optimization_barrier
    grad_a = hold(hold((grads @ b.T).T) @ rows).T
    return grad_output, None, grad_a, hold(hold((rows @ a).T) @ grads)


_depending_on.defvjp(_forward, _backward)
