"""Curves drawn in characters, for a terminal or a log."""

import itertools
import statistics
from collections import defaultdict

from remotetune.display.scales import Curves, axes_of

_HEIGHT = 12
_SHARED = "*"


def plot(title: str, curves: Curves, width: int = 64) -> str:
    """Each curve is drawn with the first character of its name, and `*` is where they meet."""
    if not any(curves.values()):
        return ""
    x_axis, y_axis = axes_of(curves)
    cells: dict[tuple[int, int], str] = {}
    for name, curve in curves.items():
        columns = defaultdict(list)
        for step, value in sorted(curve.items()):
            columns[round(x_axis.fraction(step) * (width - 1))].append(y_axis.fraction(value))
        heights = {column: statistics.fmean(values) for column, values in columns.items()}
        for (left, start), (right, end) in itertools.pairwise(list(heights.items())):
            for column in range(left + 1, right):
                heights[column] = start + (end - start) * (column - left) / (right - left)
        for column, height in heights.items():
            cell = round(height * (_HEIGHT - 1)), column
            cells[cell] = _SHARED if cell in cells else name[0]
    ends = {0: f"{y_axis.low:.6g}", _HEIGHT - 1: f"{y_axis.high:.6g}"}
    margin = max(map(len, ends.values()))
    rows = (
        f"{ends.get(row, ''):>{margin}} |" + "".join(cells.get((row, n), " ") for n in range(width))
        for row in reversed(range(_HEIGHT))
    )
    first, last = f"{x_axis.low:,.0f}", f"step {x_axis.high:,.0f}"
    foot = [f"{'':{margin}} +{'-' * width}", f"{'':{margin}}  {first}{last:>{width - len(first)}}"]
    return "\n".join([title, *map(str.rstrip, rows), *foot])
