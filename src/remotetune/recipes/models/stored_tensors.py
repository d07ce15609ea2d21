"""The tensors of safetensors files, read one at a time. FP8 and MXFP4 are dequantized."""

import functools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from remotetune.errors import ModelError
from remotetune.recipes.models import tensors
from remotetune.recipes.models.tensors import Tensor

# safetensors cannot give NumPy the floats of 8 bits, so the bytes are read here.
_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
_FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()


@dataclass(frozen=True)
class _Plain:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        values = np.fromfile(self.path, self.dtype, math.prod(self.shape), offset=self.offset)
        return values.reshape(self.shape)

    def rows(self, chosen: range) -> Tensor:
        """Mapped from the file, which a write to them leaves as it is."""
        part = replace(self.at(chosen.start), shape=(len(chosen), *self.shape[1:]))
        if not math.prod(part.shape) or part.offset % np.dtype(self.dtype).itemsize:
            return part.read()
        return np.memmap(self.path, self.dtype, "c", part.offset, part.shape)

    def at(self, index: int) -> "_Plain":
        """One of a stack, which is read without the others."""
        size = math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize
        return replace(self, offset=self.offset + index * size, shape=self.shape[1:])


@dataclass(frozen=True)
class _Fp8:
    """One scale for a matrix, or one for each block of it."""

    values: _Plain
    scales: _Plain
    block: Sequence[int]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self) -> Tensor:
        if len(self.shape) == 3:
            return self.rows(range(self.shape[0]))
        # Looking each byte up is quicker than ml_dtypes' cast.
        table = np.arange(256, dtype=np.uint8).view(self.values.dtype).astype(np.float32)
        values: Tensor = table[self.values.read().view(np.uint8)]
        scales = np.atleast_2d(_scales(self.scales))
        for axis in (1, 0):
            size, count = self.shape[axis], scales.shape[axis]
            # The last block may be cut short.
            is_as_named = self.block and math.ceil(size / self.block[axis]) == count
            block = self.block[axis] if is_as_named else math.ceil(size / count)
            scales = scales.take(np.arange(size) // block, axis) if count > 1 else scales
        values *= scales
        return values

    def rows(self, chosen: range) -> Tensor:
        return _rows(self, chosen, "float32")

    def at(self, index: int) -> "_Fp8":
        scales = self.scales.at(index) if self.scales.shape else self.scales
        return replace(self, values=self.values.at(index), scales=scales)


@dataclass(frozen=True)
class _Mxfp4:
    """Stored as [outputs, blocks, bytes], and loaded as [inputs, outputs]."""

    blocks: _Plain
    scales: _Plain

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, outputs, blocks, size = self.blocks.shape
        return (*stack, blocks * size * 2, outputs)

    def read(self) -> Tensor:
        if len(self.shape) == 3:
            return self.rows(range(self.shape[0]))
        exponents = self.scales.read().view(np.uint8).astype(np.uint16)[..., None]
        pairs = _mxfp4_pairs().take(exponents << 8 | self.blocks.read())
        # NumPy transposes its own types several times as fast.
        bits: Tensor = pairs.view(np.uint16).reshape(len(pairs), -1).T.copy()
        return bits.view("bfloat16")

    def rows(self, chosen: range) -> Tensor:
        return _rows(self, chosen, "bfloat16")

    def at(self, index: int) -> "_Mxfp4":
        return _Mxfp4(self.blocks.at(index), self.scales.at(index))


StoredTensor = _Plain | _Fp8 | _Mxfp4


def listed(paths: Iterable[Path], fp8_block: Sequence[int]) -> dict[str, StoredTensor]:
    """Scales are not listed: they are part of the tensors that they scale."""
    plain = {key: tensor for path in paths for key, tensor in _header(path).items()}
    found: dict[str, StoredTensor] = dict(plain)
    for key, tensor in plain.items():
        if tensor.dtype.startswith(("float8_e4", "float8_e5")):
            if not (scales := plain.get(f"{key}_scale_inv")):
                raise _unreadable(tensor.path, f"{key} is in FP8, and has no {key}_scale_inv")
            found[key] = _Fp8(tensor, scales, fp8_block)
            module = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
            del found[f"{key}_scale_inv"]
            found.pop(f"{module}activation_scale", None)
        elif (name := key.removesuffix("_blocks")) != key and f"{name}_scales" in plain:
            found[name] = _Mxfp4(tensor, plain[f"{name}_scales"])
            del found[key], found[f"{name}_scales"]
    return found


def _header(path: Path) -> dict[str, _Plain]:
    # safetensors checks that the header is sound, and that the file is whole.
    with tensors.opened(path), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    if unknown := {entry["dtype"] for entry in header.values()} - _DTYPES.keys():
        raise _unreadable(path, f"it holds {min(unknown)}")
    return {
        key: _Plain(path, start + x["data_offsets"][0], _DTYPES[x["dtype"]], tuple(x["shape"]))
        for key, x in sorted(header.items())
    }


@functools.cache
def _mxfp4_pairs() -> Tensor:
    """For each exponent and byte, its two values in bfloat16, which holds them exactly."""
    pairs = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], 1)  # The low half comes first.
    with np.errstate(over="ignore"):
        values: Tensor = np.multiply.outer(2.0 ** np.arange(-127, 129), pairs).astype("bfloat16")
    return values.view(np.uint32).ravel()


def _scales(stored: _Plain) -> Tensor:
    """As bytes, they are exponents."""
    if stored.dtype == "uint8":
        stored = replace(stored, dtype=_DTYPES["F8_E8M0"])
    return stored.read().astype(np.float32)


def _rows(stored: StoredTensor, chosen: range, dtype: str) -> Tensor:
    """A matrix is dequantized whole, and a stack a matrix at a time."""
    if len(stored.shape) != 3:
        return stored.read()[chosen.start : chosen.stop]
    stack = np.empty((len(chosen), *stored.shape[1:]), dtype)
    for place, index in enumerate(chosen):
        stack[place] = stored.at(index).read()
    return stack


def _unreadable(path: Path, why: str) -> ModelError:
    return ModelError(
        f"{path} is quantized in a way that cannot be read here: {why}.\n"
        "  Use the unquantized model that it was made from."
    )
