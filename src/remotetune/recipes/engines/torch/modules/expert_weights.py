"""The matrices of a layer's experts, plain or quantized.

transformers keeps them in two stacked parameters, which bitsandbytes leaves as they are.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from remotetune.recipes.models.peft_experts import PROJECTIONS

_BLOCK = 64
# bitsandbytes counts the values for its GPU kernel in 32 bits.
_MOST_AT_ONCE = 2**31 - 1


def holds_experts(module: Any) -> bool:
    """Those that follow transformers' interface for experts, with a gate and nothing more."""
    is_usual = getattr(module, "has_gate", 0) and not getattr(module, "has_post_expert_norm", 0)
    return bool(is_usual) and all(hasattr(module, name) for name in PROJECTIONS)


def shape_of(module: Any, name: str) -> tuple[int, ...]:
    """(experts, inputs, outputs)."""
    if quantized := getattr(module, "quantized_shapes", {}).get(name):
        return tuple(quantized)
    stored = getattr(module, name)
    return tuple((stored if module.is_transposed else stored.mT).shape)


@dataclass(frozen=True)
class Stack:
    values: Tensor
    # None unless the values are quantized.
    scales: Tensor | None
    shape: tuple[int, ...]

    @classmethod
    def of(cls, module: Any, name: str) -> Self:
        values, scales = getattr(module, name), getattr(module, f"{name}_scales", None)
        if scales is None and not module.is_transposed:
            values = values.mT
        return cls(values, scales, shape_of(module, name))

    def matrices(self, dtype: torch.dtype, chosen: Tensor | slice = slice(None)) -> Tensor:
        """As [experts, inputs, outputs]."""
        if self.scales is None:
            return self.values[chosen].to(dtype)
        values, scales = self.values[chosen], self.scales[chosen]
        if values.dtype == torch.int8:
            return values.to(dtype).mul_(scales).mT
        count = _MOST_AT_ONCE // (self.shape[1] * self.shape[2])
        pairs = zip(values.split(count), scales.split(count), strict=True)
        parts = [_from_nf4(*pair, dtype) for pair in pairs]
        blocks = torch.cat(parts) if len(parts) > 1 else parts[0]
        return blocks.view(len(values), self.shape[2], self.shape[1]).mT


@contextlib.contextmanager
def quantizing(kind: str) -> Iterator[None]:
    """Each stack that is loaded within is quantized as it arrives, so only one is ever whole."""
    scales: dict[tuple[Any, str], Tensor] = {}

    def quantize(module: Any, name: str, loaded: Tensor) -> Tensor | None:
        if kind == "none" or not is_quantizable(module, name, loaded):
            return None
        if loaded.is_meta or (module, name) in scales:
            return None
        values, scales[module, name] = quantized(module, loaded, kind)
        note_shape(module, name, loaded)
        packed = Parameter(values, requires_grad=False)
        vars(packed).update(vars(loaded))  # transformers has marked it as loaded.
        return packed

    with register_module_parameter_registration_hook(quantize):
        yield
    for (module, name), values in scales.items():
        module.register_parameter(f"{name}_scales", Parameter(values, requires_grad=False))


def is_quantizable(module: Any, name: str, stack: Tensor) -> bool:
    return name in PROJECTIONS and holds_experts(module) and not stack[0].numel() % _BLOCK


def quantized(module: Any, stack: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """The values and the scales, each with the experts as its first axis."""
    matrices = stack.detach().mT if module.is_transposed else stack.detach()
    return (_nf4 if kind == "nf4" else _int8)(matrices)


def note_shape(module: Any, name: str, stack: Tensor) -> None:
    """For `shape_of`, before the stack gives way to its quantized values."""
    shape = (stack if module.is_transposed else stack.mT).shape
    vars(module).setdefault("quantized_shapes", {})[name] = shape


def nf4_shapes(stack: torch.Size) -> list[tuple[int, int]]:
    """Of the values and the scales. Eight values fill a float32."""
    return [(stack[0], stack[1:].numel() // count) for count in (8, _BLOCK)]


def _nf4(matrices: Tensor) -> tuple[Tensor, Tensor]:
    from bitsandbytes import functional

    # FSDP takes only floats, so the packed bytes pose as those.
    how = {"blocksize": _BLOCK, "quant_type": "nf4", "quant_storage": torch.float32}
    parts = [functional.quantize_4bit(matrix.contiguous(), **how) for matrix in matrices]
    values = torch.stack([packed.flatten() for packed, _ in parts])
    return values, torch.stack([state.absmax for _, state in parts])


def _from_nf4(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    from bitsandbytes import functional

    shape = torch.Size([scales.numel(), _BLOCK])
    state = functional.QuantState(scales.flatten(), shape, None, _BLOCK, "nf4", dtype)
    return functional.dequantize_4bit(values.view(torch.uint8).view(-1, 1), state)


def _int8(matrices: Tensor) -> tuple[Tensor, Tensor]:
    scales = matrices.abs().amax(2, keepdim=True).float().clamp_(min=1e-30) / 127
    pairs = zip(matrices, scales, strict=True)
    return torch.stack([(x / scale).round_().to(torch.int8) for x, scale in pairs]), scales
