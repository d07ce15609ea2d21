"""The processes of a run. Each holds the whole model, and takes its share of every batch."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

Vector = npt.NDArray[np.float32]


@dataclass(frozen=True)
class Team:
    """Every member has to call `total` and `broadcast`, in the same order."""

    rank: int
    size: int
    # Adds up an array over the members.
    total: Callable[[Vector], Vector]
    # Gives every member the first one's value.
    broadcast: Callable[[Any], Any]

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def share(self) -> slice:
        return slice(self.rank, None, self.size)


ALONE = Team(0, 1, lambda vector: vector, lambda value: value)


def place_in_launch() -> tuple[int, int]:
    """This process's rank and their number, as a job on several hosts or torchrun sets them."""
    if "RANK" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", "1"))
