"""Gives a model's frozen modules a forward and backward pass that keep less and copy less.

The modules and their parameters stay where transformers and PEFT put them. Those that are not
known here, or are quantized, trained or split, run as they came.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor
from torch.nn import functional

from remotetune.recipes.engines.torch.modules.matmul import compute_dtype, times
from remotetune.recipes.models.families import known_families

# Below this, what a norm gives in 16 bits may have lost too much to find its input from.
_LEAST_WEIGHT = 1e-3


class _Activation(NamedTuple):
    value: Callable[[Tensor], Tensor]
    # From the gradient of the value, and the input.
    gradient: Callable[[Tensor, Tensor], Tensor]


_ACTIVATIONS = {
    "SiLUActivation": _Activation(functional.silu, torch.ops.aten.silu_backward),
    "GELUTanh": _Activation(
        functools.partial(functional.gelu, approximate="tanh"),
        functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
}


def install(network: torch.nn.Module) -> None:
    families = [family for family in known_families().values() if family.fused_prefix]
    norm_offsets = {f"{family.fused_prefix}RMSNorm": family.norm_offset for family in families}
    mlps = {f"{family.fused_prefix}{end}" for family in families for end in ("MLP", "TextMLP")}
    for module in network.modules():
        kind = type(module)
        # A model's own code may give another class the same name.
        name = kind.__name__ if kind.__module__.startswith("transformers.models.") else ""
        if _is_frozen_linear(module):
            _replace(module, _linear)
        elif name in norm_offsets and hasattr(module, "weight") and _is_frozen(module):
            offset = norm_offsets[name]
            is_reversible = bool((module.weight.float() + offset).abs().min() >= _LEAST_WEIGHT)
            _replace(module, _norm, offset, is_reversible)
        elif name in mlps and hasattr(module, "act_fn"):
            activation = _ACTIVATIONS.get(type(module.act_fn).__name__)
            if activation and _is_frozen_linear(module.down_proj):
                _replace(module, _mlp, activation)


@contextlib.contextmanager
def without_adapters(network: torch.nn.Module) -> Iterator[None]:
    """For adapters that add nothing yet. Those that are not fused are still computed."""
    layers = [module for module in network.modules() if type(module) is peft.tuners.lora.Linear]
    for layer in layers:
        layer.is_left_out = True
    try:
        yield
    finally:
        for layer in layers:
            del layer.is_left_out


def _replace(module: Any, forward: Callable[..., Tensor], *settings: Any) -> None:
    """A cycle would keep the weights on the device after the run, until Python collects it."""
    own = weakref.ref(module)
    module.forward = lambda x: forward(own(), *settings, x)


def _is_frozen(module: torch.nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _is_frozen_linear(module: Any) -> bool:
    """With or without an adapter."""
    base = module.base_layer if type(module) is peft.tuners.lora.Linear else module
    return type(base) is torch.nn.Linear and _is_frozen(base)


def _drops_out(module: Any) -> bool:
    dropout = module.lora_dropout["default"] if hasattr(module, "base_layer") else None
    return isinstance(dropout, torch.nn.Dropout) and dropout.training


def _linear(
    module: Any, x: Tensor, gate: Tensor | None = None, activation: _Activation | None = None
) -> Tensor:
    if _drops_out(module):
        return type(module).forward(module, x if activation is None else activation.value(gate) * x)
    base, dtype = getattr(module, "base_layer", module), compute_dtype(x)
    a = b = None
    if base is not module and not hasattr(module, "is_left_out"):
        a, b = (side["default"].weight.to(dtype) for side in (module.lora_A, module.lora_B))
    scale = 0 if base is module else module.scaling["default"]
    weight = base.weight.to(dtype)
    return _Projection.apply(x.to(dtype), gate, a, b, weight, base.bias, scale, activation)


def _mlp(module: Any, activation: _Activation, x: Tensor) -> Tensor:
    gate = module.gate_proj(x)
    return _linear(module.down_proj, module.up_proj(x), gate, activation)


def _norm(module: Any, offset: int, is_reversible: bool, x: Tensor) -> Tensor:
    epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
    if x.is_cuda and not offset and x.dtype == module.weight.dtype:  # One kernel, only there.
        with torch.autocast("cuda", enabled=False):
            return functional.rms_norm(x, x.shape[-1:], module.weight, epsilon)
    return _Norm.apply(x, module.weight.float() + offset, epsilon, is_reversible)


class _Projection(torch.autograd.Function):
    """A frozen matrix with any adapter. With a gate, it takes `activation(gate) * x`.

    That product and the activation are half of what a plain MLP keeps. Here they are made again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
        activation: _Activation | None,
    ) -> Tensor:
        rows = (activation.value(gate).mul_(x) if activation else x).reshape(-1, x.shape[-1])
        result, narrow = times(rows, weight.T), None
        if bias is not None:
            result += bias
        if a is not None and b is not None:
            narrow = rows @ a.T
            result.addmm_(narrow, b.T, alpha=scale)
        kept = x if activation or a is not None else None
        ctx.save_for_backward(kept, gate, a, b, weight, narrow)
        ctx.scale, ctx.activation = scale, activation
        # A view would make torch refuse a model that changes its output in place.
        return result.view(*x.shape[:-1], len(weight)).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, a, b, weight, narrow = ctx.saved_tensors
        activation, shape = ctx.activation, (*grad_output.shape[:-1], weight.shape[1])
        grad_output = grad_output.reshape(-1, grad_output.shape[-1])
        opened = activation.value(gate) if activation else None
        grad_x = times(grad_output, weight) if any(ctx.needs_input_grad[:2]) else None
        grad_gate = grad_a = grad_b = None
        if a is not None:
            grad_narrow = (grad_output @ b).mul_(ctx.scale)
            grad_a = ((opened * x if activation else x).reshape(-1, shape[-1]).T @ grad_narrow).T
            grad_b = (grad_output.T @ narrow).mul_(ctx.scale)
            if grad_x is not None:
                grad_x.addmm_(grad_narrow, a)
        if grad_x is not None:
            grad_x = grad_x.view(shape)
            if opened is not None:
                opened.mul_(grad_x)
                grad_x, grad_gate = opened, activation.gradient(grad_x.mul_(x), gate)
        return grad_x, grad_gate, grad_a, grad_b, None, None, None, None


class _Norm(torch.autograd.Function):
    """An RMS norm with a frozen float32 weight.

    The adapters after it keep its output anyway, so where it can, it keeps that and not its input.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, is_reversible: bool) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        factor = length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        result = (x * factor).mul_(weight).to(x.dtype)
        ctx.save_for_backward(result if is_reversible else x, weight, factor)
        ctx.is_reversible = is_reversible
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        kept, weight, factor = ctx.saved_tensors
        unit = kept / weight if ctx.is_reversible else kept * factor
        weighted = grad_output * weight
        along = (weighted * unit).mean(-1, keepdim=True)
        grad_x = weighted.addcmul_(unit, along, value=-1).mul_(factor).to(kept.dtype)
        return grad_x, None, None, None
