"""What nf4 and int8 do to a matrix, for the engines, the plan and the report of a merge."""

import math

import numpy as np

from remotetune.recipes.models.tensors import Tensor

# bitsandbytes' size, so that both engines round to the same values.
_NF4_BLOCK = 64
# For each weight. A block of nf4 has a float32 scale.
QUANTIZED_BYTES = {"nf4": 0.5 + 4 / _NF4_BLOCK, "int8": 1.0}
# What transformers' classifiers call the parts of their heads, which stay as they are.
HEAD_MODULES = ["score", "classifier", "pre_classifier", "head", "pooler", r".*\.pooler"]
# The sixteen values of nf4, to the precision that a report needs.
_NF4 = np.array([
    -1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0,
    0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1,
], np.float32)  # fmt: skip


def nf4_block(inputs: int) -> int:
    """How many weights share a scale. Qwix needs that to divide the inputs."""
    return math.gcd(inputs, _NF4_BLOCK)


def quantized(weight: Tensor, kind: str) -> Tensor:
    """The values that a matrix of [outputs, inputs] keeps. int8 has one scale for each output."""
    blocks = weight.reshape(-1, nf4_block(weight.shape[1])) if kind == "nf4" else weight
    scales = np.maximum(np.abs(blocks).max(1, keepdims=True), np.finfo(np.float32).tiny)
    if kind == "nf4":
        levels = _NF4[np.searchsorted((_NF4[1:] + _NF4[:-1]) / 2, blocks / scales)]
    else:
        levels = np.round(blocks / scales * 127) / 127
    result: Tensor = (levels * scales).reshape(weight.shape)
    return result
