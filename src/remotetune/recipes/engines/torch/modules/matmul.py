"""Multiplies matrices with whichever of torch's libraries suits the processor."""

import functools
import os
from pathlib import Path

import torch
from torch import Tensor

# With fewer rows and a smaller matrix, oneDNN takes longer to start than it saves.
_FEWEST_ROWS, _SMALLEST_MATRIX = 32, 2**16


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which autocast would multiply it."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def times(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix` for two matrices. None of these functions has a gradient."""
    return _with_onednn(x, matrix) if _suits_onednn(x, matrix) else x @ matrix


def add_product(
    total: Tensor | None, x: Tensor, matrix: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`total + x @ matrix + bias`, in the place of `total` if there is one."""
    bias = None if bias is None else bias.to(x.dtype)
    if _suits_onednn(x, matrix):
        product = _with_onednn(x, matrix, bias)
        return product if total is None else total.add_(product)
    if total is None:
        return x @ matrix if bias is None else torch.addmm(bias, x, matrix)
    return (total if bias is None else total.add_(bias)).addmm_(x, matrix)


def put_product(place: Tensor, x: Tensor, matrix: Tensor, scale: float) -> None:
    if _suits_onednn(x):
        torch.mul(_with_onednn(x, matrix), scale, out=place)
    else:
        place.addmm_(x, matrix, beta=0, alpha=scale)


def across(x: Tensor, y: Tensor) -> Tensor:
    """`x.T @ y`, a sum over the tokens."""
    if not _suits_onednn(x):
        return x.T @ y
    return _with_onednn(x.T, y) if x.shape[1] <= y.shape[1] else _with_onednn(y.T, x).T


def _with_onednn(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, matrix.T, bias, "none", [], "")


def _suits_onednn(x: Tensor, matrix: Tensor | None = None) -> bool:
    is_large = matrix is not None and len(x) > 0 and matrix.numel() >= _SMALLEST_MATRIX
    is_worth_it = is_large or len(x) >= _FEWEST_ROWS
    return x.is_cpu and x.dtype == torch.float32 and is_worth_it and _prefers_onednn()


@functools.cache
def _prefers_onednn() -> bool:
    """torch gives float32 to Intel's MKL, which on AMD's cores is a fifth slower than oneDNN."""
    described = Path("/proc/cpuinfo")
    if not (described.exists() and "AuthenticAMD" in described.read_text()):
        return False
    # Two caches keep code for each shape, about 5 MiB for each length, and 1,024 entries.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "48")
    return bool(torch.backends.mkldnn.is_available())
