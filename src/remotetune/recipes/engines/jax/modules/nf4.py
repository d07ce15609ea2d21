"""Dequantizes nf4 to the values that Qwix gives, with no gather on an accelerator."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix

# In float32, from the QLoRA paper's appendix E.
_LEVELS = np.array([
    -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
], np.float32)  # fmt: skip


def is_nf4(matrix: Any) -> bool:
    return isinstance(matrix, qwix.QArray) and matrix.qtype == "nf4"


def dequantize(matrix: qwix.QArray) -> jax.Array:
    """One of [..., inputs, outputs]."""
    scales = matrix.scale[..., None, :]
    codes = matrix.qvalue.astype(jnp.int32).reshape(*scales.shape[:-2], -1, scales.shape[-1])
    # A CPU is faster with the gather, and XLA would hold the selections' results there.
    is_cpu = jax.default_backend() == "cpu"
    levels = jnp.take(_LEVELS, codes, mode="clip") if is_cpu else _selected(codes)
    return (levels.astype(scales.dtype) * scales).reshape(matrix.shape)


def _selected(codes: jax.Array) -> jax.Array:
    """Each bit of a code halves the levels that it can mean."""
    levels = list(_LEVELS)
    for bit in (1, 2, 4, 8):
        is_set, pairs = codes & bit != 0, zip(levels[::2], levels[1::2], strict=True)
        levels = [jnp.where(is_set, upper, lower) for lower, upper in pairs]
    return levels[0]
