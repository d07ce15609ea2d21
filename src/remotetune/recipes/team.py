"""The processes of a run. Each holds the whole model, and takes its share of every batch."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from remotetune.errors import RemoteTuneError

T = TypeVar("T")
Vector = npt.NDArray[np.float32]


@dataclass(frozen=True)
class Team:
    """Every member has to call `total`, `broadcast` and `by_leader`, in the same order."""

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

    def by_leader(self, work: Callable[[], T]) -> T:
        """The first member does the work. Every member gets its result, or its error."""
        try:
            result = work() if self.leads else None
        except RemoteTuneError as error:
            self.broadcast(error)
            raise
        shared: T | RemoteTuneError = self.broadcast(result)
        if isinstance(shared, RemoteTuneError):
            raise shared
        return shared


ALONE = Team(0, 1, lambda vector: vector, lambda value: value)


def place_in_launch() -> tuple[int, int]:
    """This process's rank and their number, as a job on several hosts or torchrun sets them."""
    if "RANK" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", "1"))
