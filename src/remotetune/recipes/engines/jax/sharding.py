"""Lays a decoder's arrays and microbatches over a mesh. XLA works out the communication."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mesh_utils import create_device_mesh
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from remotetune.recipes.distributed.mesh import AXES, MeshSizes
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.models.tensors import Tensor

DP_AXES = ("dp", "fsdp")
# These take the split outputs of the products before them.
_SPLIT_BY_INPUT = ("o_proj", "out_proj", "down_proj", "per_layer_projection")


def make_mesh(sizes: MeshSizes, devices: Sequence[Any]) -> Mesh:
    """One that is smaller than `devices` takes the same number of them from each host."""
    shape = sizes[: len(AXES)]
    if sizes.devices == len(devices):  # On a TPU this follows the wiring.
        return Mesh(create_device_mesh(shape, devices, allow_split_physical_axes=True), AXES)
    hosts = sorted({device.process_index for device in devices})
    by_host = ([device for device in devices if device.process_index == host] for host in hosts)
    taken = [own[: sizes.devices // len(hosts)] for own in by_host]
    return Mesh(np.array(taken).reshape(shape), AXES)


def weight_spec(
    sizes: Mapping[str, int], model: Architecture, path: Sequence[Any], shape: Sequence[int]
) -> PartitionSpec:
    """Each axis of the mesh takes the first of its dimensions that it divides, if there is one.

    Norms, biases and adapters are small, and every device has them whole. The adapters of experts
    are not small, and are split as the experts are: each device of `tp` computes some of them.
    """
    wanted: dict[str, tuple[int, ...]] = {}
    if "experts" in path and path[-1].startswith("kernel"):
        wanted = {"tp": (1,), "fsdp": (1, 2, 3)}
    elif path[-1] == "kernel":
        across, along = (-2, -1) if path[-2] in _SPLIT_BY_INPUT else (-1, -2)
        kv_heads = model.stacks[path[1]].shape.kv_heads if "attn" in path else None
        cuts_a_head = kv_heads and math.gcd(model.heads, kv_heads) % sizes["tp"]
        wanted = {"tp": () if cuts_a_head else (across,), "fsdp": (along, across)}
    elif path[-1] in ("input_embedding", "lm_head", "embedding"):
        wanted = {"tp": (0, 1), "fsdp": (0, 1)}
    left = list(shape)
    spec: list[tuple[str, ...]] = [()] * len(shape)
    for axis, dimensions in wanted.items():
        for dimension in [d for d in dimensions if left[d] % sizes[axis] == 0][:1]:
            left[dimension] //= sizes[axis]
            spec[dimension] += (axis,)
    return PartitionSpec(*(axes or None for axes in spec))


def gathered(mesh: Mesh, model: Architecture, path: Sequence[Any], x: jax.Array) -> jax.Array:
    """The values or scales of one quantized matrix, whole along `fsdp`.

    Left to itself, XLA dequantizes each device's part and then gathers up to four times the bytes.
    """
    if mesh.shape["fsdp"] == 1:
        return x
    stored = weight_spec(mesh.shape, model, path, x.shape)
    whole = PartitionSpec(*("tp" if axes in ("tp", ("tp", "fsdp")) else None for axes in stored))
    # Without the first, XLA might gather the stack that it is cut from.
    for spec in (stored, whole):
        x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
    return x


def by_dp_rank(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(DP_AXES))


def by_row(mesh: Mesh, x: jax.Array, axis: int = 0) -> jax.Array:
    """Keeps each dp rank's rows on its own devices, so that it is the weights that move."""
    if mesh.size == 1 or not splits_rows(mesh, x.shape[axis]):
        return x
    spec = PartitionSpec(*[None] * axis, DP_AXES)
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def splits_rows(mesh: Mesh, rows: int) -> bool:
    return rows % math.prod(mesh.shape[axis] for axis in DP_AXES) == 0


def everywhere(mesh: Mesh, x: jax.Array) -> jax.Array:
    return x if mesh.size == 1 else jax.lax.with_sharding_constraint(x, replicated(mesh))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def place(array: Any, where: NamedSharding) -> jax.Array:
    """Each device gets only its part, also where the mesh spans hosts."""
    return jax.make_array_from_callback(array.shape, where, lambda part: array[part])


def place_layers(
    layers: Iterable[Any], count: int, where: Callable[[tuple[int, ...]], NamedSharding]
) -> Any:
    """Stacks `count` trees of arrays. Of each, this host keeps only what its devices take."""
    stacks: list[_Stack] = []
    for number, layer in enumerate(layers):
        leaves, tree = jax.tree.flatten(layer)
        stacks = stacks or [_Stack((count, *x.shape), x.dtype, where) for x in leaves]
        for stack, leaf in zip(stacks, leaves, strict=True):
            stack.fill(number, leaf)
    return tree.unflatten(stack.placed() for stack in stacks)


def fetch(array: jax.Array) -> Tensor:
    """A whole copy in this host's memory. Every host has to ask for it."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.array(array)
    mesh = array.sharding.mesh
    if array.ndim < 3:
        return np.array(jax.device_put(array, replicated(mesh)))
    # No device may have room for all the layers.
    return np.stack([_layer(mesh, array, number) for number in range(len(array))])


def held_bytes(arrays: Sequence[jax.Array]) -> tuple[int, int]:
    """What they take with each shard counted once, and what they take on one device."""
    shards = [array.addressable_data(0) for array in arrays]
    sizes = [shard.on_device_size_in_bytes() for shard in shards]
    counts = (array.size // shard.size for array, shard in zip(arrays, shards, strict=True))
    return sum(size * count for size, count in zip(sizes, counts, strict=True)), sum(sizes)


class _Stack:
    def __init__(
        self, shape: tuple[int, ...], dtype: Any, where: Callable[[tuple[int, ...]], NamedSharding]
    ) -> None:
        self._shape, self._where = shape, where(shape)
        size = self._where.shard_shape(shape)
        # A slice cannot be a key before Python 3.12.
        own = {str(x): x for x in self._where.addressable_devices_indices_map(shape).values()}
        self._shards = {key: (index[1:], np.empty(size, dtype)) for key, index in own.items()}

    def fill(self, number: int, layer: Tensor) -> None:
        for index, shard in self._shards.values():
            shard[number] = layer[index]

    def placed(self) -> jax.Array:
        indices = self._where.addressable_devices_indices_map(self._shape)
        shards = [jax.device_put(self._shards[str(x)][1], device) for device, x in indices.items()]
        return jax.make_array_from_single_device_arrays(self._shape, self._where, shards)


@functools.partial(jax.jit, static_argnums=0)
def _layer(mesh: Mesh, array: jax.Array, number: int) -> jax.Array:
    return everywhere(mesh, array[number])
