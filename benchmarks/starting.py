"""The seconds from a call to JAX's first step, in a first run on a host and in later ones.

python benchmarks/starting.py FOLDER [--rounds N]
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import workloads
from tables import print_table, spread

from remotetune import remote
from remotetune.recipes.config.sections import DEFAULT_MODEL

# In their order, with `keep_warm`. The second leaves the worker that the third finds.
RUNS = {"first": 0, "second": 5, "second, in a warm worker": 5}


def first_step(data: str, quantize: str) -> float:
    """When the device was given the step, compiled."""
    import sys

    sys.modules["torch"] = None  # As on a host with the jax extra alone.
    from remotetune import recipes
    from remotetune.recipes.engines.jax.engine import JaxEngine

    clock, start = [], JaxEngine.forward_backward

    def noted(*arguments: object) -> object:
        started = start(*arguments)
        clock.append(time.time())
        return started

    with (
        mock.patch.object(JaxEngine, "forward_backward", noted),
        tempfile.TemporaryDirectory() as output,
    ):
        recipes.sft(
            model={"quantize": quantize},
            data={"path": data, "eval": 0},
            train={"steps": 1},
            engine="jax",
            samples=[],
            output=output,
        )
    return clock[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    table = []
    with tempfile.TemporaryDirectory() as scratch:
        work = workloads.prepare("instructions", given.folder, Path(scratch), DEFAULT_MODEL, 1, 8)
        for quantize in ("none", "nf4"):
            seconds: dict[str, list[float]] = {name: [] for name in RUNS}
            for _ in range(given.rounds):
                os.environ["REMOTETUNE_HOME"] = tempfile.mkdtemp(dir=scratch)
                for name, warmth in RUNS.items():
                    function = remote(first_step, target="local", keep_warm=warmth)
                    started = time.time()
                    job = function.submit(str(work.data), quantize)
                    seconds[name].append(job.result() - started)
            first = statistics.median(seconds["first"])
            table += [
                [quantize, name, spread(found, 1), f"{statistics.median(found) / first:.2f}"]
                for name, found in seconds.items()
            ]
    header = "Quantized", "Run", "Seconds", "Of the first run's"
    print_table("From the call to JAX's first step", header, table)


if __name__ == "__main__":
    main()
