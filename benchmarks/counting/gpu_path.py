"""Makes torch and the engine take a GPU's path on a CPU, with stand-ins for a GPU's own kernels."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from counting.counter import Counter
from counting.operators import bytes_of
from counting.roofline import Launch
from remotetune.recipes.distributed.hardware import DeviceSpec
from remotetune.recipes.engines.base import Device
from remotetune.recipes.engines.torch import devices
from remotetune.recipes.engines.torch.modules import flex_attention, kernels, matmul


@contextlib.contextmanager
def taken(counter: Counter, spec: DeviceSpec) -> Iterator[None]:
    """Autocast stays the CPU's, which narrows the same products and widens fewer sums."""

    def launch(kernel: kernels.Kernel, *args: Any) -> Any:
        if len(args[0]) < kernels._FEWEST_ROWS:
            return kernel.function(*args)
        dense = (x.contiguous() if isinstance(x, Tensor) else x for x in args)
        return counter.fuse(kernel.function.__name__, kernel.launches, kernel.function, *dense)

    device = Device(spec.name, False, spec.hardware.devices_per_host)
    replacements: list[tuple[Any, str, Any]] = [
        (functional, "dropout", _dropout),
        (functional, "scaled_dot_product_attention", functools.partial(_sdpa, counter)),
        (kernels, "on_gpu", lambda _: True),
        (kernels.Kernel, "__call__", launch),
        (flex_attention, "_kernel", lambda *_: functools.partial(_flex, counter)),
        (matmul, "_prefers_onednn", lambda: False),
        (devices, "describe", lambda _: device),
        (devices, "device_spec", lambda *_: spec),
    ]
    if spec.name.startswith("t4"):  # The engine asks CUDA for the GPU's generation.
        replacements.append((flex_attention, "is_of_use", lambda *_: False))
    with contextlib.ExitStack() as patches:
        for replacement in replacements:
            patches.enter_context(mock.patch.object(*replacement))
        yield


def _dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """On a CPU it takes three operators, and keeps a mask of floats."""
    return torch.native_dropout(x, p, True)[0] if training and p else x


def _flex(
    counter: Counter, q: Tensor, k: Tensor, v: Tensor, *, block_mask: Any, **_: Any
) -> Tensor:
    """It computes each block that is not wholly masked."""
    blocks = block_mask.kv_num_blocks.numpy().sum() + block_mask.full_kv_num_blocks.numpy().sum()
    return _Flash.apply(counter, int(blocks) * flex_attention.BLOCK**2, q, k, v).transpose(1, 2)


def _sdpa(
    counter: Counter, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool = False, **_: Any
) -> Tensor:
    """Given a mask, torch's kernels skip nothing."""
    rows, _, length, _ = q.shape
    pairs = length * (length + 1) // 2 if is_causal else length * k.shape[2]
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else v.dtype
    return _Flash.apply(counter, rows * pairs, *(x.to(dtype) for x in (q, k, v))).transpose(1, 2)


class _Flash(torch.autograd.Function):
    """Two products for each query and key that it sees, and five in the backward pass."""

    @staticmethod
    def forward(ctx: Any, counter: Counter, pairs: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mixed = q.new_empty(q.transpose(1, 2).shape)
        sums = q.new_empty(q.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(q, k, v, mixed, sums)
        ctx.counter, ctx.product = counter, 2 * pairs * q.shape[1] * q.shape[3]
        moved = bytes_of((q, k, v, mixed, sums))
        launch = Launch("attention", 1, moved, 2 * ctx.product, q.itemsize == 4)
        counter.stand_in(launch, (mixed, sums))
        return mixed

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        grads = [torch.empty_like(x) for x in saved[:3]]
        moved = bytes_of((saved, grad_output, grads))
        launch = Launch("attention_backward", 2, moved, 5 * ctx.product, saved[0].itemsize == 4)
        ctx.counter.stand_in(launch, grads)
        return None, None, *grads
