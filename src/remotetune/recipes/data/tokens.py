"""A row as tokens, of which some are learned."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt


@dataclass(frozen=True)
class Tokens:
    """A sequence that ends with a learned token. The first is never learned."""

    ids: npt.NDArray[np.int32]
    learned: npt.NDArray[np.bool_]


@dataclass(frozen=True)
class Example:
    """A row's tokens: one sequence, or one for each answer if the template rewrites history.

    A preference pair has two, the chosen one first.
    """

    sequences: tuple[Tokens, ...]
    truncated: bool
    # Whether a message spells a special token.
    escaped: bool = False
    # Whether text follows the last marked answer.
    partial: bool = False
    # Whether an answer has reasoning, though its prompt turns thinking off.
    unasked_reasoning: bool = False

    @classmethod
    def of_ids(cls, ids: npt.ArrayLike, *, learned_from: int = 1, truncated: bool = False) -> Self:
        """One sequence, of which every token from an index on is learned."""
        seq = np.asarray(ids, np.int32)
        return cls((Tokens(seq, np.arange(len(seq)) >= learned_from),), truncated)

    def head(self, length: int) -> Self:
        """Each sequence's first tokens, to size a pass by. They need not end with a learned one."""
        sequences = tuple(Tokens(seq.ids[:length], seq.learned[:length]) for seq in self.sequences)
        return dataclasses.replace(self, sequences=sequences)

    @property
    def tokens(self) -> int:
        return sum(len(seq.ids) for seq in self.sequences)

    @property
    def labels(self) -> int:
        return sum(int(np.count_nonzero(seq.learned)) for seq in self.sequences)


def shared_length(first: npt.ArrayLike, second: npt.ArrayLike) -> int:
    """How many tokens two sequences have in common at their start."""
    a, b = np.asarray(first), np.asarray(second)
    length = min(len(a), len(b))
    different = np.flatnonzero(a[:length] != b[:length])
    return int(different[0]) if different.size else length
