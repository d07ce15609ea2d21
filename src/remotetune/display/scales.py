"""Fits curves into a plot, whether that is drawn in SVG or in characters."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

# Values by step, under the name that the legend shows.
Curves = Mapping[str, Mapping[int, float]]


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: list[float]

    @classmethod
    def around(cls, values: Iterable[float], *, whole: bool = False) -> Self:
        """With ticks at round numbers. A scale of `whole` numbers ends where they do."""
        values = list(values)
        low, high = min(values), max(values)
        if high - low <= 1e-9 * abs(high):
            room = 1 if whole else abs(high) / 10 or 1
            low, high = low - room * (low != 0), high + room
        least = max((high - low) / 5, whole)
        power = 10.0 ** math.floor(math.log10(least))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        first, last = round(low / gap, 9), round(high / gap, 9)
        if whole:
            counts = range(math.ceil(first), math.floor(last) + 1)
            return cls(low, high, [count * gap for count in counts])
        ticks = [count * gap for count in range(math.floor(first), math.ceil(last) + 1)]
        return cls(ticks[0], ticks[-1], ticks)

    def fraction(self, value: float) -> float:
        """From 0 at the low end to 1 at the high one."""
        return min(1, max(0, (value - self.low) / (self.high - self.low)))


def axes_of(curves: Curves) -> tuple[Scale, Scale]:
    """For the steps and for the values."""
    steps = (step for curve in curves.values() for step in curve)
    values = (value for curve in curves.values() for value in curve.values())
    return Scale.around(steps, whole=True), Scale.around(values)


def downsampled(curve: Mapping[int, float], most: int) -> list[tuple[int, float]]:
    """About that many points. Each stretch keeps its lowest and highest, so no spike is lost."""
    points = sorted(curve.items())
    if len(points) <= most:
        return points
    length = math.ceil(2 * len(points) / most)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), length):
        stretch = sorted(points[start : start + length], key=lambda point: point[1])
        kept |= {stretch[0], stretch[-1]}
    return sorted(kept)
