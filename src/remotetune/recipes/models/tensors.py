"""Named NumPy arrays, and the safetensors files that hold them."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import safetensors
import safetensors.numpy

from remotetune.errors import ModelError

Tensor = npt.NDArray[Any]
Tensors = dict[str, Tensor]


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16, which takes it half a second.

    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ModelError(
            f"{path} is damaged or cannot be read: {error}\n  Copy, fetch or save it again."
        ) from None


def read(path: Path) -> Tensors:
    with opened(path) as file:
        return {key: file.get_tensor(key) for key in list(file.keys())}


def write(tensors: Tensors, path: Path) -> None:
    whole = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(whole, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:  # Such as a full disk.
        raise OSError(f"{path}: {error}") from None


def of_json(value: object) -> Tensor:
    """For what has to lie in a file of tensors."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def as_json(tensor: Tensor) -> Any:
    return json.loads(tensor.tobytes())


def grown(table: Tensor, rows: int) -> Tensor:
    """A table with at least this many rows. A new token starts as the mean of the others."""
    if len(table) >= rows:
        return table
    mean = table.mean(0, dtype=np.float64).astype(table.dtype)
    return np.concatenate([table, np.broadcast_to(mean, (rows - len(table), *table.shape[1:]))])
