"""Lays a decoder's arrays and a bin's tokens over a mesh. XLA works out the communication."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from remotetune.recipes.mesh import AXES, MeshSizes

_ALL = ("fsdp", "tp")
# These take the split outputs of the products before them.
_SPLIT_BY_INPUT = ("o_proj", "down_proj")


def make_mesh(sizes: MeshSizes, devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices[: math.prod(sizes)]).reshape(sizes), AXES)


def of_weight(mesh: Mesh, path: Sequence[str], shape: Sequence[int]) -> NamedSharding:
    """Norms, biases and adapters are small, and every device has them whole."""
    wanted: list[Any] = []
    if path[-1] == "kernel":
        wanted = [None, "tp", "fsdp"] if path[-2] in _SPLIT_BY_INPUT else [None, "fsdp", "tp"]
    elif path[-1] in ("input_embedding", "lm_head"):
        wanted = [_ALL, None] if shape[0] % _count(mesh, _ALL) == 0 else [None, _ALL]
    return _fitted(mesh, wanted, shape)


def by_token(mesh: Mesh, x: jax.Array) -> jax.Array:
    """A packed bin is one line, so the data axes split its tokens."""
    if mesh.size == 1:
        return x
    return jax.lax.with_sharding_constraint(x, _fitted(mesh, [None, ("dp", "fsdp")], x.shape))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def place(array: Any, where: NamedSharding) -> jax.Array:
    """Each device gets only its part, also where the mesh spans hosts."""
    return jax.make_array_from_callback(array.shape, where, lambda part: array[part])


def _fitted(mesh: Mesh, wanted: Sequence[Any], shape: Sequence[int]) -> NamedSharding:
    """An axis that does not divide evenly is not split."""
    pairs = zip(wanted, shape, strict=False)
    spec = (axes if axes and size % _count(mesh, axes) == 0 else None for axes, size in pairs)
    return NamedSharding(mesh, PartitionSpec(*spec))


def _count(mesh: Mesh, axes: str | tuple[str, ...]) -> int:
    return math.prod(int(mesh.shape[axis]) for axis in ((axes,) if isinstance(axes, str) else axes))
