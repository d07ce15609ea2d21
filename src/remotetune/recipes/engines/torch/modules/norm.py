"""An RMS norm with a frozen weight.

The adapters after it keep its output anyway, so where it can, it keeps that and not its input.
"""

from typing import Any

import torch
from torch import Tensor

from remotetune.recipes.engines.torch.modules.kernels import Kernel

# Below this, what a norm gives in 16 bits may have lost too much to find its input from.
_LEAST_WEIGHT = 1e-3


def is_reversible(module: Any, offset: int) -> bool:
    return bool((module.weight.float() + offset).abs().min() >= _LEAST_WEIGHT)


def forward(module: Any, offset: int, reversible: bool, x: Tensor) -> Tensor:
    if x.ndim == 4 and not x.is_contiguous() and x.transpose(1, 2).is_contiguous():
        return forward(module, offset, reversible, x.transpose(1, 2)).transpose(1, 2)
    epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
    return _Norm.apply(x, module.weight, offset, epsilon, reversible)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, offset: int, epsilon: float, reversible: bool
    ) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        result, factor = _NORM(rows, weight, offset, epsilon)
        ctx.save_for_backward(result if reversible else rows, weight, factor)
        ctx.settings = offset, reversible
        # A view would make torch refuse a model that changes its output in place.
        return result.view(x.shape).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        kept, weight, factor = ctx.saved_tensors
        grad = _NORM_GRADIENT(grad_output.reshape(kept.shape), kept, factor, weight, *ctx.settings)
        return grad.view(grad_output.shape), None, None, None, None


def _norm(rows: Tensor, weight: Tensor, offset: int, epsilon: float) -> tuple[Tensor, Tensor]:
    length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float32)
    factor = length.square_().div_(rows.shape[-1]).add_(epsilon).rsqrt_()
    return (rows * factor).mul_(weight.float() + offset).to(rows.dtype), factor


def _norm_gradient(
    grad: Tensor, kept: Tensor, factor: Tensor, weight: Tensor, offset: int, reversible: bool
) -> Tensor:
    weight = weight.float() + offset
    unit = kept / weight if reversible else kept * factor
    weighted = grad * weight
    along = (weighted * unit).mean(-1, keepdim=True)
    return weighted.addcmul_(unit, along, value=-1).mul_(factor).to(kept.dtype)


_NORM, _NORM_GRADIENT = Kernel(_norm), Kernel(_norm_gradient)
