"""Joins the other hosts of a job through `jax.distributed`."""

import functools
import os
import pickle
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpy.typing as npt
from jax.experimental import multihost_utils

from remotetune.env_vars import rank_and_world_size
from remotetune.errors import ConfigError
from remotetune.recipes.distributed.process_group import ProcessGroup, Vector

# How many 4-byte values pass through the devices at once.
CHUNK = 2**24


def start() -> None:
    """Has to come before any other use of the devices."""
    if rank_and_world_size()[1] == 1 or jax.distributed.is_initialized():
        return
    if "JAX_COORDINATOR_ADDRESS" not in os.environ:
        raise ConfigError(
            "RANK and WORLD_SIZE name several processes, and JAX has no coordinator for them.\n"
            "  Call jax.distributed.initialize() first, or start one process."
        )
    jax.distributed.initialize()


def join(rank: int, size: int) -> ProcessGroup:
    """On a TPU `jax.process_index()` follows the wiring, and need not be the job's `rank`."""
    start()
    return ProcessGroup(rank, size, _all_reduce, functools.partial(_broadcast, rank == 0))


def _all_reduce(vector: Vector) -> Vector:
    # Added up in the same order everywhere, so that the hosts' weights stay identical.
    def add(chunk: Any) -> Any:
        return np.asarray(multihost_utils.process_allgather(chunk)).sum(axis=0)

    return _in_chunks(add, vector.ravel()).reshape(vector.shape)


def _broadcast(is_source: bool, value: Any) -> Any:
    def send(array: Any) -> Any:
        return np.asarray(multihost_utils.broadcast_one_to_all(array, is_source))

    # As whole words, which pass through the sum that a broadcast is.
    packed = pickle.dumps(value) if is_source else b""
    words = np.frombuffer(packed + bytes(-len(packed) % 4), np.int32)
    [count] = send(np.array([len(words)], np.int64).view(np.int32)).view(np.int64)
    received = _in_chunks(send, words if is_source else np.zeros(count, np.int32))
    return pickle.loads(received.tobytes())


def _in_chunks(exchange: Callable[[Any], Any], values: npt.NDArray[Any]) -> npt.NDArray[Any]:
    result = np.empty_like(values)
    for start in range(0, len(values), CHUNK):
        result[start : start + CHUNK] = exchange(values[start : start + CHUNK])
    return result
