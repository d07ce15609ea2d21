"""A forward and backward pass through frozen experts and their adapters.

Tokens are sorted by the experts that they chose, and each product takes those rows alone. PEFT
would add every expert's adapter to its matrix in each pass, and keep the sums.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from remotetune.recipes.engines.torch.modules.expert_weights import Stack, holds_experts
from remotetune.recipes.engines.torch.modules.grouped_matmul import Groups
from remotetune.recipes.engines.torch.modules.matmul import compute_dtype


def add_adapter(module: Any, name: str, scale: float) -> list[Tensor]:
    """Returns A and B, which have no values yet."""
    pair = [torch.nn.Parameter(getattr(module, name).new_empty(0).float()) for _ in "AB"]
    module.add_module(f"{name}_lora", torch.nn.ParameterList(pair))
    module.lora_scale = scale
    return list(pair)


def install(network: torch.nn.Module) -> None:
    for module in filter(holds_experts, network.modules()):
        if not module.down_proj.requires_grad:
            module.forward = functools.partial(_forward, weakref.proxy(module))


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    dtype = compute_dtype(hidden_states)
    names = "gate_up_proj", "down_proj"
    first, second = (_Projection.of(module, name) for name in names)
    adapters = (x for name in names for x in getattr(module, f"{name}_lora", [None, None]))
    numbers, order = top_k_index.flatten().sort(stable=True)
    routes = _Routes(Groups(numbers, first.stack.shape[0]), order, order.argsort())
    inputs = hidden_states.to(dtype), top_k_weights.to(dtype), *adapters
    with torch.autocast(hidden_states.device.type, enabled=False):
        mixed = _Experts.apply(routes, first, second, module._apply_gate, *inputs)
    return mixed.to(hidden_states.dtype)


@dataclass(frozen=True)
class _Routes:
    """A row for each choice of each token, by expert."""

    groups: Groups
    order: Tensor
    inverse: Tensor

    def spread(self, by_token: Tensor) -> Tensor:
        return by_token.index_select(0, self.order // (len(self.order) // len(by_token)))

    def summed(self, rows: Tensor, tokens: int) -> Tensor:
        """Adding rows in place would round differently each time on a GPU."""
        return rows.index_select(0, self.inverse).unflatten(0, (tokens, -1)).sum(1)


@dataclass(frozen=True)
class _Projection:
    stack: Stack
    bias: Tensor | None
    scale: float

    @staticmethod
    def of(module: Any, name: str) -> "_Projection":
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return _Projection(Stack.of(module, name), bias, getattr(module, "lora_scale", 0))

    def forward(self, groups: Groups, rows: Tensor, a: Any, b: Any) -> tuple[Tensor, Any]:
        """Without the bias. The second result is the rows as narrow as the rank."""
        if self.stack.scales is not None and len(rows) < self.stack.shape[0]:
            # In sampling, most experts are not worth dequantizing.
            result = (rows[:, None] @ self.stack.matrices(rows.dtype, groups.numbers))[:, 0]
        else:
            result = groups.times(rows, self.stack.matrices(rows.dtype))
        if a is None:
            return result, None
        narrow = groups.times(rows, a.to(rows.dtype).mT).mul_(self.scale)
        return result.add_(groups.times(narrow, b.to(rows.dtype).mT)), narrow

    def backward(
        self, groups: Groups, grad_output: Tensor, rows: Tensor, narrow: Any, a: Any, b: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradients of the rows, A and B."""
        grad_rows = groups.times(grad_output, self.stack.matrices(rows.dtype).mT)
        if a is None:
            return grad_rows, None, None
        grad_narrow = groups.times(grad_output, b.to(rows.dtype)).mul_(self.scale)
        grad_rows += groups.times(grad_narrow, a.to(rows.dtype))
        return grad_rows, groups.outer(grad_narrow, rows), groups.outer(grad_output, narrow)


class _Experts(torch.autograd.Function):
    """Of what is as wide as an expert or the model for each choice, it keeps the gate's input."""

    @staticmethod
    def forward(
        ctx: Any,
        routes: _Routes,
        first: _Projection,
        second: _Projection,
        gate: Callable[[Tensor], Tensor],
        x: Tensor,
        weights: Tensor,
        *adapters: Tensor | None,
    ) -> Tensor:
        groups, weights = routes.groups, weights.flatten()[routes.order, None]
        opened, first_narrow = first.forward(groups, routes.spread(x), *adapters[:2])
        if first.bias is not None:
            opened += first.bias[groups.numbers]
        # Weighted before the last product, the weights' gradient needs no expert's result.
        rows, second_narrow = second.forward(groups, gate(opened) * weights, *adapters[2:])
        if second.bias is not None:
            rows += second.bias[groups.numbers] * weights
        ctx.save_for_backward(
            x, weights, opened, first_narrow, *adapters[:2], second_narrow, *adapters[2:]
        )
        ctx.parts = routes, first, second, gate
        return routes.summed(rows, len(x))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, opened, *narrow = ctx.saved_tensors
        routes, first, second, gate = ctx.parts
        groups, grad_rows = routes.groups, routes.spread(grad_output)
        opened, weights = (kept.detach().requires_grad_() for kept in (opened, weights))
        with torch.enable_grad():
            gated = gate(opened) * weights
        grad_gated, *of_second = second.backward(groups, grad_rows, gated.detach(), *narrow[3:])
        grad_opened, grad_weights = torch.autograd.grad(gated, (opened, weights), grad_gated)
        if second.bias is not None:
            grad_weights += (grad_rows * second.bias[groups.numbers]).sum(1, keepdim=True)
        grad_rows, *of_first = first.backward(groups, grad_opened, routes.spread(x), *narrow[:3])
        grad_weights = grad_weights[routes.inverse].view(len(x), -1)
        return *[None] * 4, routes.summed(grad_rows, len(x)), grad_weights, *of_first, *of_second
