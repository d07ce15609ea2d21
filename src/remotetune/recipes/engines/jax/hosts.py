"""Joins the other hosts of a job through `jax.distributed`."""

import jax
import numpy as np
from jax.experimental import multihost_utils

from remotetune.recipes.team import Team, Vector


def join(rank: int, size: int) -> Team:
    """On a TPU `jax.process_index()` follows the wiring, and need not be the job's `rank`."""
    jax.distributed.initialize()
    return Team(rank, size, _total)


def _total(vector: Vector) -> Vector:
    # Added up in the same order everywhere, so that the hosts' adapters stay identical.
    total: Vector = np.asarray(multihost_utils.process_allgather(vector)).sum(axis=0)
    return total
