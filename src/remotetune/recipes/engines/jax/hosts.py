"""Joins the other hosts of a job through `jax.distributed`."""

import functools
import os
import pickle
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from remotetune.errors import ConfigError
from remotetune.recipes.team import Team, Vector, place_in_launch


def start() -> None:
    """Has to come before any other use of the devices."""
    if place_in_launch()[1] == 1 or jax.distributed.is_initialized():
        return
    if "JAX_COORDINATOR_ADDRESS" not in os.environ:
        raise ConfigError(
            "RANK and WORLD_SIZE name several processes, and JAX has no coordinator for them.\n"
            "  Call jax.distributed.initialize() first, or start one process."
        )
    jax.distributed.initialize()


def join(rank: int, size: int) -> Team:
    """On a TPU `jax.process_index()` follows the wiring, and need not be the job's `rank`."""
    start()
    return Team(rank, size, _total, functools.partial(_broadcast, rank == 0))


def _total(vector: Vector) -> Vector:
    # Added up in the same order everywhere, so that the hosts' weights stay identical.
    total: Vector = np.asarray(multihost_utils.process_allgather(vector)).sum(axis=0)
    return total


def _broadcast(is_source: bool, value: Any) -> Any:
    def send(array: Any) -> Any:
        return np.asarray(multihost_utils.broadcast_one_to_all(array, is_source))

    # As whole words, which pass through the sum that a broadcast is.
    packed = pickle.dumps(value) if is_source else b""
    words = np.frombuffer(packed + bytes(-len(packed) % 4), np.int32)
    count = int(send(np.int32(len(words))))
    return pickle.loads(send(words if is_source else np.zeros(count, np.int32)).tobytes())
