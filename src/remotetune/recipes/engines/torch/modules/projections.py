"""Frozen matrices that share an input, with their adapters, outside autograd."""

from collections.abc import Sequence
from typing import Any

import peft
import torch
from torch import Tensor

from remotetune.recipes.engines.torch.modules import kernels
from remotetune.recipes.engines.torch.modules.matmul import across, add_product, put_product, times

# Up to this, bitsandbytes multiplies 4 bits on a GPU faster than it dequantizes them.
_FEW_ROWS = 16


def has_adapter(module: Any) -> bool:
    """A plain LoRA, on a matrix that is whole or in 4 bits."""
    return isinstance(module, peft.tuners.lora.LoraLayer) and _is_linear(module.base_layer)


def is_frozen(module: Any) -> bool:
    """Whether it is a frozen matrix, with or without an adapter."""
    base = module.base_layer if has_adapter(module) else module
    return _is_linear(base) and not any(x.requires_grad for x in base.parameters())


def _is_linear(module: Any) -> bool:
    return type(module) is torch.nn.Linear or getattr(module, "quant_state", None) is not None


class _Matrix:
    """It takes the module's tensors in the forward pass, when FSDP has put the whole ones there."""

    def __init__(self, module: Any) -> None:
        self.weight, self.bias, self.outputs = module.weight, module.bias, module.out_features
        self.state = vars(module).get("quant_state")
        if self.state is not None:
            self.scales = module._parameters.get("scales", self.state.absmax)

    def dense(self, dtype: torch.dtype) -> Tensor:
        if self.state is None:
            return self.weight.to(dtype)
        form = self.state.blocksize, self.state.quant_type, self.state.shape, dtype
        return torch.ops.bitsandbytes.dequantize_4bit.default(
            self.weight.data, self._float_scales(), *form
        )

    def add_product(self, total: Tensor | None, rows: Tensor) -> Tensor:
        if self.state is None or len(rows) > _FEW_ROWS or not rows.is_cuda or not len(rows):
            return add_product(total, rows, self.dense(rows.dtype).T, self.bias)
        form = self.state.shape, self._float_scales(), self.state.blocksize, self.state.quant_type
        bias = None if self.bias is None else self.bias.to(rows.dtype)
        result = torch.ops.bitsandbytes.gemm_4bit.default(rows, self.weight.data, *form, bias=bias)
        return result if total is None else total.add_(result)

    def _float_scales(self) -> Tensor:
        if not self.state.nested:  # A published checkpoint may have quantized these too.
            return self.scales
        from bitsandbytes.functional import dequantize_blockwise

        return (dequantize_blockwise(self.scales, self.state.state2) + self.state.offset).float()


class Projections:
    """One forward and backward pass. The adapters' first matrices are multiplied as one.

    A matrix in 4 bits is dequantized for each product, and dropout's masks are drawn again, so
    neither is kept.
    """

    def __init__(self, modules: Sequence[Any]) -> None:
        bases = [x._modules.get("base_layer", x) for x in modules]
        self.matrices = [_Matrix(base) for base in bases]
        self._adapted = [
            n for n, x in enumerate(modules) if x is not bases[n] and "is_left_out" not in vars(x)
        ]
        adapted = [modules[n] for n in self._adapted]
        self.trained = [x.lora_A["default"].weight for x in adapted]
        self.trained += [x.lora_B["default"].weight for x in adapted]
        self._kept, self._scale = 1.0, 0.0
        if adapted:
            dropout = adapted[0].lora_dropout["default"]
            self._kept = 1 - (getattr(dropout, "p", 0) if dropout.training else 0)
            self._scale = adapted[0].scaling["default"] / self._kept
            self._rank = len(self.trained[0])

    @property
    def drops_out(self) -> bool:
        return self._kept < 1

    def forward(self, rows: Tensor) -> list[Tensor]:
        added = self.of_adapters(rows)
        return [x.add_product(total, rows) for x, total in zip(self.matrices, added, strict=True)]

    def of_adapters(self, rows: Tensor) -> list[Tensor | None]:
        """They come first, as a frozen matrix's product can add to a tensor at no cost."""
        added: list[Tensor | None] = [None] * len(self.matrices)
        if not self._adapted:
            return added
        self._cast(rows.dtype)
        narrow = rows.new_empty(len(rows), len(self._a))
        self._narrows = self._apart(narrow, 1)
        if self.drops_out:
            self._draws = []
            for part, a in zip(self._narrows, self._apart(self._a, 0), strict=True):
                self._draws.append(_random_state(rows.device))
                put_product(part, rows * self._mask(rows, None), a.T, self._scale)
        else:
            put_product(narrow, rows, self._a.T, self._scale)
        for number, part, b in zip(self._adapted, self._narrows, self._bs, strict=True):
            added[number] = times(part, b.T)
        return added

    def input_gradient(self, grads: Sequence[Tensor], *, is_wanted: bool = True) -> Any:
        """Has to come before `trained_gradients`."""
        total = None
        if self._adapted:
            self._grad_narrow = grads[0].new_empty(len(grads[0]), len(self._a))
            parts = self._apart(self._grad_narrow, 1)
            for number, part, b in zip(self._adapted, parts, self._bs, strict=True):
                put_product(part, grads[number], b, self._scale)
            if is_wanted and self.drops_out:
                for part, a, draw in zip(parts, self._apart(self._a, 0), self._draws, strict=True):
                    each = times(part, a)
                    mask = self._mask(each, draw)
                    total = each.mul_(mask) if total is None else total.addcmul_(each, mask)
            elif is_wanted:
                total = times(self._grad_narrow, self._a)
        for matrix, grad in zip(self.matrices, grads, strict=True) if is_wanted else ():
            total = add_product(total, grad, matrix.dense(grad.dtype))
        return total

    def trained_gradients(self, rows: Tensor, grads: Sequence[Tensor]) -> list[Tensor]:
        if not self._adapted:
            return []
        grad_narrow = vars(self).pop("_grad_narrow")
        if self.drops_out:
            pairs = zip(self._apart(grad_narrow, 1), self._draws, strict=True)
            of_a = [across(part, rows * self._mask(rows, draw)) for part, draw in pairs]
        else:
            of_a = list(self._apart(across(grad_narrow, rows), 0))
        of_b = (across(grads[n], x) for n, x in zip(self._adapted, self._narrows, strict=True))
        return [*of_a, *of_b]

    def _cast(self, dtype: torch.dtype) -> None:
        count, first = len(self._adapted), self.trained[0]
        if first.dtype == dtype:
            self._a = torch.cat(self.trained[:count]) if count > 1 else first
            self._bs = self.trained[count:]
            return
        self._a = first.new_empty(count * self._rank, first.shape[1], dtype=dtype)
        self._bs = [torch.empty_like(b, dtype=dtype) for b in self.trained[count:]]
        torch._foreach_copy_([*self._apart(self._a, 0), *self._bs], self.trained)

    def _apart(self, joined: Tensor, axis: int) -> Sequence[Tensor]:
        return joined.split(self._rank, axis) if len(self._adapted) > 1 else (joined,)

    def _mask(self, like: Tensor, draw: Tensor | None) -> Tensor:
        again = None if draw is None else torch.Generator(like.device).set_state(draw)
        dtype = torch.bool if kernels.on_gpu(like) else like.dtype
        return torch.empty_like(like, dtype=dtype).bernoulli_(self._kept, generator=again)


def accumulate(trained: Sequence[Tensor], gradients: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """What to give autograd for them. It would launch two kernels for each, and this two in all."""
    if not trained:
        return ()
    if gradients[0].dtype != trained[0].dtype:
        narrow, gradients = gradients, [torch.empty_like(x) for x in trained]
        torch._foreach_copy_(gradients, narrow)
    totals = [x.grad for x in trained]
    if any(total is None for total in totals):
        return gradients
    torch._foreach_add_(totals, gradients)
    return [None] * len(trained)


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)
