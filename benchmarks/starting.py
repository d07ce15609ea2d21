"""The seconds from starting Python to the end of JAX's first step, in a first run and a second.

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
from trainers.work import Work, isolated

from remotetune import recipes
from remotetune.recipes.sections import DEFAULT_MODEL
from remotetune.recipes.training.loop import Loop


def first_step(work: Work, quantize: str, home: str) -> tuple[float, float, float]:
    """When the step was handed to the device and when it ended, and the seconds in XLA."""
    os.environ["REMOTETUNE_HOME"] = home
    import jax

    from remotetune.recipes.engines.jax.engine import JaxEngine

    compiling, clock = [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, seconds, **_: compiling.append(seconds * ("backend_compile" in name))
    )

    def noting(method: object) -> object:
        def noted(*arguments: object) -> object:
            result = method(*arguments)
            clock.append((time.time(), sum(compiling)))
            return result

        return noted

    with (
        mock.patch.object(JaxEngine, "forward_backward", noting(JaxEngine.forward_backward)),
        mock.patch.object(Loop, "_step", noting(Loop._step)),
        tempfile.TemporaryDirectory() as output,
    ):
        recipes.sft(
            model={"name": work.model, "quantize": quantize},
            data={"path": work.data, "eval": 0},
            train={"steps": 1},
            engine="jax",
            samples=[],
            output=output,
        )
    return clock[0][0], *clock[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    table = []
    with tempfile.TemporaryDirectory() as scratch:
        work = workloads.prepare("instructions", given.folder, Path(scratch), DEFAULT_MODEL, 1, 8)
        for quantize in ("none", "nf4"):
            runs: dict[str, list[tuple[float, float, float]]] = {"first": [], "second": []}
            for _ in range(given.rounds):
                with tempfile.TemporaryDirectory() as home:
                    for found in runs.values():
                        started = time.time()
                        begun, ended, compiling = isolated("jax", first_step, work, quantize, home)
                        found.append((begun - started, ended - started, compiling))
            typical = {name: statistics.median(x[0] for x in found) for name, found in runs.items()}
            for name, found in runs.items():
                cells = [spread(column, 1) for column in zip(*found, strict=True)]
                table.append([quantize, name, *cells, f"{typical[name] / typical['first']:.2f}"])
    header = "Quantised", "Run", "Step begins", "Step ends", "In XLA", "Begins, of the first run's"
    print_table("Seconds to JAX's first step", header, table)


if __name__ == "__main__":
    main()
