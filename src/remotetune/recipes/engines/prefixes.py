"""What the prompts of a batch share, so that each part is prefilled once."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from remotetune.recipes.data.tokens import shared_length


@dataclass(frozen=True)
class Prefixes:
    # What all of them open with, which leaves each at least its last token.
    common: list[int]
    # What follows that in each distinct prompt, the longest first.
    suffixes: list[list[int]]
    # Which of those each row has.
    of_row: list[int]

    @classmethod
    def of(cls, prompts: Sequence[list[int]], *, least_saved: int = 0) -> Self:
        """A prefix that spares the cache fewer tokens than `least_saved` is in the suffixes."""
        distinct = sorted(dict.fromkeys(map(tuple, prompts)), key=len, reverse=True)
        shared = min(map(functools.partial(shared_length, distinct[-1][:-1]), distinct))
        shared *= shared * (len(prompts) - 1) >= least_saved
        numbers = {prompt: number for number, prompt in enumerate(distinct)}
        suffixes = [list(prompt[shared:]) for prompt in distinct]
        return cls(list(distinct[0][:shared]), suffixes, [numbers[tuple(x)] for x in prompts])
