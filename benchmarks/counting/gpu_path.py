"""Makes torch and the engine take a GPU's path on a CPU, with stand-ins for a GPU's own kernels."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from counting.counter import Counter
from counting.operators import bytes_of
from counting.roofline import Launch
from remotetune.recipes.data.packing import Microbatch
from remotetune.recipes.distributed.hardware import DeviceSpec
from remotetune.recipes.engines.base import Device
from remotetune.recipes.engines.torch import devices, modules
from remotetune.recipes.engines.torch.modules import attention, flex_attention


@contextlib.contextmanager
def taken(counter: Counter, spec: DeviceSpec) -> Iterator[None]:
    """Autocast stays the CPU's, which narrows the same products and widens fewer sums."""
    device = Device(spec.name, False, spec.hardware.devices_per_host)
    replacements: list[tuple[Any, str, Any]] = [
        (functional, "dropout", _dropout),
        (functional, "scaled_dot_product_attention", functools.partial(_sdpa, counter)),
        (flex_attention, "over", functools.partial(_over, counter)),
        (devices, "describe", lambda _: device),
        (devices, "device_spec", lambda *_: spec),
    ]
    if importlib.util.find_spec(f"{modules.__name__}.kernels"):
        from remotetune.recipes.engines.torch.modules import kernels

        def launch(kernel: Any, *args: Any) -> Any:
            return counter.fuse(kernel.function.__name__, kernel.launches, kernel.function, *args)

        replacements += [(kernels, "on_gpu", lambda _: True), (kernels.Kernel, "__call__", launch)]
    else:
        replacements += [
            (attention, "_blocks", lambda batch, window, _: _over(counter, batch, window)),
            (attention._InBlocks, "apply", lambda attend, *inputs: attend(*inputs)),
        ]
    with contextlib.ExitStack() as patches:
        for replacement in replacements:
            patches.enter_context(mock.patch.object(*replacement))
        yield


def _dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """On a CPU it takes three operators, and keeps a mask of floats."""
    return torch.native_dropout(x, p, True)[0] if training and p else x


def _over(
    counter: Counter, batch: Microbatch, window: int | None, *_: Any
) -> Callable[..., Tensor]:
    seen = batch.positions[0].astype(np.int64) + 1
    pairs = int(np.minimum(seen, window or seen).sum())
    return lambda q, k, v, scale: _Flash.apply(counter, pairs, q, k, v)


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
