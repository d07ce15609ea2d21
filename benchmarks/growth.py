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
from trainers.isolation import isolated
from trainers.work import Work, gaps

from remotetune.recipes.config.sections import DEFAULT_MODEL

# Batches, their rows, and epochs. More steps take the same microbatches. 24 rows span several.
PAIRS = (((4, 8, 1), (4, 8, 10)), ((3, 24, 1), (3, 240, 1)))


def measure(work: Work, engine: str, epochs: int) -> tuple[list[float], int]:
    result = ours.tune(work, engine, epochs * work.steps)
    return gaps([line["elapsed"] for line in result.history]), result.metrics["peak_memory_bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--engine", nargs="+", choices=["torch", "jax"])
    given = parser.parse_args()
    table = []
    with tempfile.TemporaryDirectory() as scratch:
        for engine in given.engine or (["jax"] if find_spec("libtpu") else ["torch", "jax"]):
            for pair in PAIRS:
                first = None
                for steps, rows, epochs in pair:
                    work = workloads.prepare(
                        "instructions", given.folder, Path(scratch), DEFAULT_MODEL, steps, rows
                    )
                    seconds, peak = isolated(engine, measure, work, engine, epochs)
                    typical = statistics.median(seconds)
                    first = first or (typical, peak)
                    ratios = f"{typical / first[0]:.2f}", f"{peak / first[1]:.2f}"
                    cells = spread(seconds), ratios[0], str(peak >> 20), ratios[1]
                    table.append([engine, str(epochs * steps), str(rows), *cells])
    header = "Engine", "Steps", "Rows", "Seconds per step", "Ratio", "Peak MiB", "Ratio"
    print_table("Ten times the steps, and ten times the batch", header, table)


if __name__ == "__main__":
    main()
