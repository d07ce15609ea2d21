"""What ten times the steps, and ten times the batch, cost in time and memory.

python benchmarks/growth.py FOLDER [--engine NAME...]
"""

import argparse
import statistics
import tempfile
from importlib.util import find_spec
from pathlib import Path

import workloads
from tables import print_table, spread
from trainers import ours
from trainers.work import Work, gaps, isolated

from remotetune.recipes.sections import DEFAULT_MODEL

# Steps and rows. A batch of 24 spans several bins.
PAIRS = {"steps": ((10, 8), (100, 8)), "batch": ((3, 24), (3, 240))}


def measure(work: Work, engine: str) -> tuple[list[float], int]:
    result = ours.tune(work, engine, work.steps)
    return gaps([line["elapsed"] for line in result.history]), result.metrics["peak_memory_bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--engine", nargs="+", choices=["torch", "jax"])
    given = parser.parse_args()
    table = []
    with tempfile.TemporaryDirectory() as scratch:
        for engine in given.engine or (["jax"] if find_spec("libtpu") else ["torch", "jax"]):
            for pair in PAIRS.values():
                first = None
                for steps, rows in pair:
                    work = workloads.prepare(
                        "instructions", given.folder, Path(scratch), DEFAULT_MODEL, steps, rows
                    )
                    seconds, peak = isolated(engine, measure, work, engine)
                    typical = statistics.median(seconds)
                    first = first or (typical, peak)
                    ratios = f"{typical / first[0]:.2f}", f"{peak / first[1]:.2f}"
                    cells = spread(seconds), ratios[0], str(peak >> 20), ratios[1]
                    table.append([engine, str(steps), str(rows), *cells])
    header = "Engine", "Steps", "Rows", "Seconds per step", "Ratio", "Peak MiB", "Ratio"
    print_table("Ten times the steps, and ten times the batch", header, table)


if __name__ == "__main__":
    main()
