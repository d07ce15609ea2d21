"""Leaves the layers' matrices in their files until it is known which part this process keeps.

Until then each is a placeholder of its final shape and type, which takes no memory.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from remotetune.recipes.engines.torch.modules import expert_weights

# Gives these rows of a stored tensor.
Reader = Callable[[slice], Tensor]

_ATTRIBUTE = "deferred_weights"


@dataclass(frozen=True)
class Share:
    """One of `count` parts along a tensor's first axis, as FSDP cuts it."""

    index: int = 0
    count: int = 1

    def of(self, tensor: Tensor) -> slice:
        size = math.ceil(len(tensor) / self.count)
        return slice(*(min(len(tensor), n * size) for n in (self.index, self.index + 1)))


def defer(network: Any, path: str, read: Reader, for_experts: str) -> None:
    """Gives a weight on the meta device its placeholder. Experts get `for_experts` quantization."""
    owner, _, name = path.rpartition(".")
    module, meta = network.get_submodule(owner), network.get_parameter(path)
    kind: type[_Plain] = _Plain
    if hasattr(meta, "quant_state"):
        kind = _Nf4
    elif for_experts == "nf4" and expert_weights.is_quantizable(module, name, meta):
        kind = _Nf4Experts
    weight = kind(name, read, meta.shape, meta.dtype)
    weight.reserve(module)
    vars(module).setdefault(_ATTRIBUTE, []).append(weight)


def load(unit: torch.nn.Module, device: torch.device, share: Share) -> None:
    """Each of its deferred weights becomes a whole tensor, in which only `share` has values."""
    for module in unit.modules():
        for weight in vars(module).pop(_ATTRIBUTE, ()):
            weight.load(module, device, share)


@dataclass(frozen=True)
class _Plain:
    name: str
    read: Reader
    # Before any quantization.
    shape: torch.Size
    dtype: torch.dtype

    def reserve(self, module: Any) -> None:
        setattr(module, self.name, _placeholder(self.shape, self.dtype))

    def load(self, module: Any, device: torch.device, share: Share) -> None:
        weight = _allocated(getattr(module, self.name), device)
        weight[share.of(weight)] = self.read(share.of(weight))


class _Nf4(_Plain):
    """Each block of values has a scale of its own, so a part is quantized as the whole would be."""

    def reserve(self, module: Any) -> None:
        from bitsandbytes import functional, nn

        meta, count = module.weight, self.shape.numel()
        storage, block = meta.quant_storage, meta.blocksize
        scales = _placeholder((math.ceil(count / block),), torch.float32).data
        code = functional.get_4bit_type("nf4", device="cpu")
        state = functional.QuantState(scales, self.shape, code, block, "nf4", self.dtype)
        packed = _placeholder(((count + 1) // (2 * storage.itemsize), 1), storage).data
        settings = vars(meta) | {"quant_state": state, "bnb_quantized": True}
        module.weight, module.quant_state = nn.Params4bit(packed, **settings), state

    def load(self, module: Any, device: torch.device, share: Share) -> None:
        from bitsandbytes import functional

        state, inputs = module.quant_state, self.shape[1]
        packed, scales = _allocated(module.weight, device), _allocated(state.absmax, device)
        # Where the counts do not divide, a share's bytes and scales are of slightly other values.
        sizes = (share.of(packed), 2 * packed.itemsize), (share.of(scales), state.blocksize)
        spans = [(x.start * size, x.stop * size) for x, size in sizes if x.start < x.stop]
        if not spans:
            return
        # The fewest values that are whole rows and whole blocks.
        step = math.lcm(inputs, state.blocksize)
        start = min(first for first, _ in spans) // step * step
        stop = math.ceil(max(last for _, last in spans) / step) * step
        rows = self.read(slice(start // inputs, stop // inputs)).to(device, self.dtype)
        own, its = functional.quantize_4bit(rows, blocksize=state.blocksize, quant_type="nf4")
        packed.view(torch.uint8).view(-1)[start // 2 : stop // 2] = own.view(-1)
        scales[start // state.blocksize : stop // state.blocksize] = its.absmax


class _Nf4Experts(_Plain):
    def reserve(self, module: Any) -> None:
        expert_weights.note_shape(module, self.name, getattr(module, self.name))
        for name, shape in zip(self._names, expert_weights.nf4_shapes(self.shape), strict=True):
            setattr(module, name, _placeholder(shape, torch.float32))

    def load(self, module: Any, device: torch.device, share: Share) -> None:
        wholes = [_allocated(getattr(module, name), device) for name in self._names]
        own = share.of(wholes[0])
        if own.start < own.stop:
            parts = expert_weights.quantized(module, self.read(own).to(device, self.dtype), "nf4")
            for whole, part in zip(wholes, parts, strict=True):
                whole[own] = part

    @property
    def _names(self) -> tuple[str, str]:
        return self.name, f"{self.name}_scales"


def _placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> Parameter:
    """Not on the meta device, since PEFT would put the weight's adapter there too."""
    return Parameter(torch.zeros((), dtype=dtype).expand(shape), requires_grad=False)


def _allocated(placeholder: Tensor, device: torch.device) -> Tensor:
    placeholder.data = torch.empty(placeholder.shape, dtype=placeholder.dtype, device=device)
    return placeholder.data
