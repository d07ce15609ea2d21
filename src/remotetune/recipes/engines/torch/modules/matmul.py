"""Multiplies matrices with whichever of torch's libraries suits the processor."""

import functools
import os
from pathlib import Path

import torch

# With fewer rows a product waits for memory, whichever library takes it.
_FEWEST_ROWS = 32


def compute_dtype(x: torch.Tensor) -> torch.dtype:
    """The type in which autocast would multiply it."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def times(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """`x @ matrix` for two matrices, with no gradient."""
    if x.is_cpu and x.dtype == torch.float32 and len(x) >= _FEWEST_ROWS and _prefers_onednn():
        return torch.ops.mkldnn._linear_pointwise(x, matrix.T, None, "none", [], "")
    return x @ matrix


@functools.cache
def _prefers_onednn() -> bool:
    """torch gives float32 to Intel's MKL, which on AMD's cores is a fifth slower than oneDNN."""
    described = Path("/proc/cpuinfo")
    if not (described.exists() and "AuthenticAMD" in described.read_text()):
        return False
    # Two caches keep code for each shape, about 5 MiB for each length, and 1,024 entries.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")
    return bool(torch.backends.mkldnn.is_available())
