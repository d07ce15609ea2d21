"""Finds the added tokens whose embeddings a base model never trained.

Such rows are all alike, so no adapter on the layers can make the model write one of them, such as
the token that ends a turn, rather than the others.
"""

from collections.abc import Collection, Sequence

import numpy as np

from remotetune.recipes.models.lora_targets import LoraTargets

# Of the usual distance between a row and the mean. SmolLM2-135M's two chat tokens are within 0.03
# of an unused token, and those of its instruction-tuned version 0.17 and 0.20 away.
_ALIKE = 0.08
_MAX_COMPARED = 1024


def untrained_tokens(
    targets: LoraTargets, used: Collection[int], added: Collection[int]
) -> list[int]:
    """Those of `used` that lie on another of `added`, on the mean or on zero, in either table."""
    new = set(targets.new_tokens)
    if not (asked := [x for x in sorted(set(used) - new) if x < targets.embeddings]):
        return []
    others = [x for x in sorted(set(added) - new - set(asked)) if x < targets.embeddings]
    unusual = [*asked, *_subsample(others)]
    usual = [token for token in _subsample(range(targets.embeddings)) if token not in added]
    is_alike = np.zeros(len(asked), bool)
    for table in targets.rows([*unusual, *usual]).values():
        rows, sample = np.split(table.astype(np.float64), [len(unusual)])
        mean = sample.mean(0)
        marks = np.vstack([rows, mean, np.zeros_like(mean)])
        squares = np.square(marks).sum(1)
        apart = squares[: len(asked), None] + squares - 2 * marks[: len(asked)] @ marks.T
        np.fill_diagonal(apart, np.inf)
        is_alike |= apart.min(1) < _ALIKE**2 * np.median(np.square(sample - mean).sum(1))
    return [token for token, is_so in zip(asked, is_alike, strict=True) if is_so]


def _subsample(tokens: Sequence[int]) -> Sequence[int]:
    return tokens[:: 1 + len(tokens) // _MAX_COMPARED]
