"""Multiplies each group of rows by a matrix of its own."""

import functools
import itertools
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from remotetune.recipes.engines import kernel_check


class Groups:
    def __init__(self, numbers: Tensor, count: int) -> None:
        """`numbers` is each row's group, in ascending order."""
        self.numbers = numbers
        every = torch.arange(count, device=numbers.device)
        self._ends = torch.searchsorted(numbers, every, right=True, out_int32=True)

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """`matrices` is [groups, inputs, outputs]."""
        if _has_kernel(rows, *matrices.shape[1:]):
            return functional.grouped_mm(rows, matrices, offs=self._ends)
        result = rows.new_empty(len(rows), matrices.shape[2])
        for number, span in self._spans:
            torch.mm(rows[span], matrices[number], out=result[span])
        return result

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """`left.T @ right` over each group's rows."""
        if _has_kernel(left, left.shape[1], right.shape[1]):
            return functional.grouped_mm(left.T, right, offs=self._ends)
        result = left.new_zeros(len(self._ends), left.shape[1], right.shape[1])
        for number, span in self._spans:
            torch.mm(left[span].T, right[span], out=result[number])
        return result

    @cached_property
    def _spans(self) -> list[tuple[int, slice]]:
        """Of the groups that have rows. On a GPU, the host waits for them."""
        pairs = enumerate(itertools.pairwise([0, *self._ends.tolist()]))
        return [(number, slice(start, end)) for number, (start, end) in pairs if start < end]


def _has_kernel(rows: Tensor, *widths: int) -> bool:
    """torch's wants every row to begin at a multiple of 16 bytes."""
    is_aligned = all(width * rows.itemsize % 16 == 0 for width in widths)
    return is_aligned and _works(rows.dtype, rows.device)


@functools.cache
def _works(dtype: torch.dtype, device: torch.device) -> bool:
    if device.type != "cuda":
        return bool(device.type == "cpu")
    # Otherwise torch loops over every group itself, and waits for the GPU in each product.
    if dtype != torch.bfloat16 or torch.cuda.get_device_capability(device)[0] not in (9, 10):
        return False

    def errors() -> list[float]:
        draw, sizes = torch.Generator().manual_seed(0), [3, 0, 18]
        rows, grads, matrices = (
            torch.randn(shape, generator=draw).to(device, dtype)
            for shape in ((21, 16), (21, 32), (3, 32, 16))
        )
        ends = torch.tensor(sizes, device=device).cumsum(0).int()
        parts = list(zip(rows.split(sizes), grads.split(sizes), matrices, strict=True))
        cases = (
            (rows, matrices.mT, torch.cat([x @ matrix.T for x, _, matrix in parts])),
            (grads, matrices, torch.cat([grad @ matrix for _, grad, matrix in parts])),
            (rows.T, grads, torch.stack([x.T @ grad for x, grad, _ in parts])),
        )
        found = ((functional.grouped_mm(a, b, offs=ends), wanted) for a, b, wanted in cases)
        return [float((got - wanted).norm() / wanted.norm()) for got, wanted in found]

    return kernel_check.passes("The experts' grouped product", errors)
