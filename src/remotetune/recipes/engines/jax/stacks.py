"""Finds the periods in which a model's layers repeat. Imports no framework."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class LayerShape:
    """Layers of one shape differ only in their weights, their window and their rope."""

    # The items of `Shapes`, by their names within the layer.
    linears: tuple[tuple[str, tuple[int, ...]], ...]
    head_dim: int
    kv_heads: int
    # The layer type among which its keys and values are lent or borrowed, if they are.
    shares: str | None

    def has(self, module: str) -> bool:
        return any(f".{module}." in f".{name}." for name, _ in self.linears)

    @property
    def is_recurrent(self) -> bool:
        return self.has("linear_attn")

    @property
    def has_keys(self) -> bool:
        return self.has("k_proj")


@dataclass(frozen=True)
class Stack:
    """The layers at one place in a period, whose weights lie along the first axis of one array."""

    shape: LayerShape
    numbers: tuple[int, ...]
    # The first layer of the stretch that repeats the period, and how often it does.
    start: int
    repeats: int


def stacks_of(shapes: Sequence[LayerShape]) -> Iterator[Stack]:
    """Qwen3.5 has two stacks: the three recurrent layers of each period, and the fourth."""
    start = 0
    while rest := shapes[start:]:
        # The shortest of the periods that reach furthest.
        sizes = range(1, len(rest) // 2 + 1)
        repeating = [(size, count) for size in sizes if (count := _repeats(rest, size)) > 1]
        size, repeats = max(repeating, key=lambda pair: pair[0] * pair[1], default=(1, 1))
        for shape, places in itertools.groupby(range(start, start + size), shapes.__getitem__):
            numbers = (turn * size + x for turn, x in itertools.product(range(repeats), places))
            yield Stack(shape, tuple(numbers), start, repeats)
        start += size * repeats


def _repeats(shapes: Sequence[LayerShape], size: int) -> int:
    breaks = (number for number, shape in enumerate(shapes) if shape != shapes[number % size])
    return next(breaks, len(shapes)) // size
