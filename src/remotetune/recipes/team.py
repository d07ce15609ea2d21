"""The hosts of a run. Each holds the whole model, and takes its share of every batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import numpy.typing as npt

T = TypeVar("T")
Vector = npt.NDArray[np.float32]


@dataclass(frozen=True)
class Team:
    rank: int
    size: int
    # Adds up a vector over the hosts, which all have to call it.
    total: Callable[[Vector], Vector]

    def share(self, rows: Sequence[T]) -> Sequence[T]:
        return rows[self.rank :: self.size]

    def sum(self, value: float) -> float:
        return float(self.total(np.array([value], np.float32))[0]) if self.size > 1 else value


ALONE = Team(0, 1, lambda vector: vector)
