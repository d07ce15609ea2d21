"""Writes a GGUF file a tensor at a time."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from remotetune.recipes.messages.notices import counting
from remotetune.recipes.models.gguf.refusal import refusal
from remotetune.recipes.models.gguf.weights import LazyTensor
from remotetune.recipes.models.tensors import Tensor

# Of a tensor, so that a large table is never in float32 as a whole.
_VALUES_AT_ONCE = 2**20


def write(
    path: Path,
    architecture: str,
    metadata: Mapping[str, object],
    tensors: Sequence[LazyTensor],
    dtype: str,
) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        # llama.cpp takes its counts and token ids only as unsigned.
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(key, value, kind)
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for tensor in tensors:
        stored = _stored_type(tensor.shape, dtype)
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, stored)
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), math.prod(shape), stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in counting(tensors, "Exporting", "tensors"):
            writer.write_tensor_data(_encoded(tensor, _stored_type(tensor.shape, dtype)))
    finally:
        writer.close()


def _stored_type(shape: tuple[int, ...], dtype: str) -> TensorType:
    if len(shape) == 1:  # llama.cpp computes with norms and biases only in float32.
        return TensorType.F32
    wanted = TensorType[dtype.upper()]
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return TensorType.F16 if shape[-1] % block else wanted


def _encoded(tensor: LazyTensor, stored: TensorType) -> Tensor:
    rows = np.atleast_2d(tensor.read())
    encoded = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, stored), np.uint8)
    step = max(1, _VALUES_AT_ONCE // rows.shape[1])
    for start in range(0, len(rows), step):
        part = rows[start : start + step].astype(np.float32)
        largest = np.abs(part).max()
        if not np.isfinite(largest):
            raise refusal(
                f"{tensor.name} holds {largest}", "Train again with a lower learning rate."
            )
        if stored == TensorType.F16 and largest > np.finfo(np.float16).max:
            raise refusal(
                f"{tensor.name} holds {largest:g}, which is too large for f16",
                "Use the dtype bf16.",
            )
        encoded[start : start + step] = gguf.quantize(part, stored).view(np.uint8)
    return encoded
