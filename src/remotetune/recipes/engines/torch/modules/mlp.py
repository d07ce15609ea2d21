"""A gated MLP as one pass, which keeps two wide tensors where transformers keeps four."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from remotetune.recipes.engines.torch.modules.kernels import Kernel
from remotetune.recipes.engines.torch.modules.matmul import compute_dtype
from remotetune.recipes.engines.torch.modules.projections import Projections, accumulate

# By transformers' class: the function, and its gradient from that of its value and its input.
ACTIVATIONS: dict[str, tuple[Any, Any]] = {
    "SiLUActivation": (functional.silu, torch.ops.aten.silu_backward),
    "GELUTanh": (
        functools.partial(functional.gelu, approximate="tanh"),
        functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
}


def forward(module: Any, activation: str, x: Tensor) -> Tensor:
    inward, down = Projections([module.gate_proj, module.up_proj]), Projections([module.down_proj])
    trained = *inward.trained, *down.trained
    result, hidden = _Mlp.apply(x.to(compute_dtype(x)), inward, down, activation, *trained)
    # Checkpointing stops once the pass has saved its tensors, so it never repeats this product.
    with torch.no_grad():
        added = result.detach().view(-1, result.shape[-1]) if down.trained else None
        result.data = down.matrices[0].add_product(added, hidden).view(result.shape)
    return result


class _Mlp(torch.autograd.Function):
    """Its result lacks the last frozen matrix's product, though its gradient does not."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, inward: Projections, down: Projections, activation: str, *_: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows = x.reshape(-1, x.shape[-1])
        gate, up = inward.forward(rows)
        hidden = _GATE(gate, up, activation)
        [added] = down.of_adapters(hidden)
        shape = *x.shape[:-1], down.matrices[0].outputs
        ctx.save_for_backward(rows if inward.trained else None, gate, up)
        ctx.parts = inward, down, activation, x.shape
        ctx.mark_non_differentiable(hidden)
        ctx.set_materialize_grads(False)
        return x.new_empty(shape) if added is None else added.view(shape).detach(), hidden

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, _: None) -> tuple[Tensor | None, ...]:
        (rows, gate, up), (inward, down, activation, shape) = ctx.saved_tensors, ctx.parts
        outer = [grad_output.reshape(-1, grad_output.shape[-1])]
        hidden, *inner = _GATE_GRADIENT(gate, up, down.input_gradient(outer), activation)
        of_down = down.trained_gradients(hidden, outer)
        del hidden
        grad_x = inward.input_gradient(inner, is_wanted=ctx.needs_input_grad[0])
        gradients = [*inward.trained_gradients(rows, inner), *of_down]
        rest = accumulate([*inward.trained, *down.trained], gradients)
        return None if grad_x is None else grad_x.view(shape), None, None, None, *rest


def _gate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation][0](gate).mul_(up)


def _gate_gradient(
    gate: Tensor, up: Tensor, grad_hidden: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The gate's result once more, and the gradients of its two inputs."""
    value, gradient = ACTIVATIONS[activation]
    opened = value(gate)
    return opened * up, gradient(grad_hidden * up, gate), opened.mul_(grad_hidden)


_GATE, _GATE_GRADIENT = Kernel(_gate), Kernel(_gate_gradient)
