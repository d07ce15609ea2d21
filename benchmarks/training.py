"""Time per training step and peak memory, beside the peers of each engine.

python benchmarks/training.py FOLDER [--work NAME...] [--engine NAME...] [--rounds N] [--saved DIR]

The trainers take turns, each in a process of its own, on the same rows in the same order, from
the same adapter, with the same optimizer, number type and threads. The last loss shows that they
did the same work. A piece of work is saved when its rounds are done, and is not run again while
its file is in the folder `--saved`.
"""

import argparse
import dataclasses
import json
import statistics
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import arithmetic
import random_models
import workloads
from tables import print_table
from trainers import contenders
from trainers.contenders import OURS, Contender
from trainers.isolation import isolated

from remotetune.recipes.config.sections import DEFAULT_MODEL

# The steps of these differ most from each other. The long rows of the others get three.
STEPS = dict.fromkeys(["instructions", "instructions-nf4", *random_models.CONFIGS], 9)
HEADER = (
    *("Work", "Trainer", "Seconds per step", "Each round", "Speed, of the fastest peer's"),
    *("Peak MiB", "Of that peer's", "Last loss", "Of the matmul rate"),
)


def trainers(engine: str, name: str, device: str) -> dict[str, Contender]:
    # Tunix has no hybrid model. Qwix cannot adapt its experts, and on a CPU it computes them all.
    if engine == "jax" and name not in random_models.CONFIGS and "nf4" not in name:
        return contenders.jax_peers() | contenders.own(engine)
    if engine == "jax" and device != "cpu":
        return contenders.own(engine)
    # TRL's DPO trainer ignores this option. Recurrent layers would carry one row into the next.
    padding_free = workloads.WORKLOADS[name][0] == "sft" and name != "hybrid"
    peers = contenders.torch_peers(on_cpu=device == "cpu", padding_free=padding_free)
    return peers | contenders.own(engine)


def race(engine: str, name: str, given: argparse.Namespace) -> dict[str, Any]:
    """A peer that fails is reported, and takes no further turn."""
    device, rate = isolated(engine, arithmetic.best_rate, engine)
    entered, failed = trainers(engine, name, device), {}
    measured: dict[str, list[dict[str, Any]]] = {key: [] for key in entered}
    with tempfile.TemporaryDirectory() as scratch:
        sizes = (given.steps or STEPS.get(name, 3)) + 1, given.batch_size
        work = workloads.prepare(name, given.folder, Path(scratch), given.model, *sizes)
        for _ in range(given.rounds):
            for key in list(measured):
                try:
                    measured[key].append(dataclasses.asdict(isolated(*entered[key], work)))
                except RuntimeError as error:
                    if key == OURS:
                        raise
                    failed[key] = str(error)
                    del measured[key]
                print(f"{name}, {key}: {failed.get(key) or measured[key][-1]}", file=sys.stderr)
        needed = isolated("jax", arithmetic.needed_per_step, work)
    return {"device": device, "rate": rate, "needed": needed, "runs": measured, "failed": failed}


def rows(name: str, result: dict[str, Any]) -> list[list[str]]:
    measured, least = result["runs"], result["needed"] / result["rate"]
    rounds = {k: [statistics.median(x["seconds"]) for x in runs] for k, runs in measured.items()}
    typical = {key: statistics.median(values) for key, values in rounds.items()}
    peaks = {key: max(run["peak_bytes"] for run in runs) for key, runs in measured.items()}
    peer = min(measured.keys() - {OURS}, key=typical.__getitem__, default=OURS)
    digits = 2 if least > 0.1 else 4
    return [
        [
            name,
            key,
            f"{typical[key]:.{digits}f}",
            ", ".join(f"{seconds:.{digits}f}" for seconds in rounds[key]),
            f"{typical[peer] / typical[key]:.2f}",
            f"{peaks[key] / 2**20:.0f}",
            f"{peaks[key] / peaks[peer]:.2f}",
            f"{runs[0]['last_loss']:.4f}",
            f"{least / typical[key]:.0%}",
        ]
        for key, runs in measured.items()
    ] + [[name, key, "failed", *[""] * (len(HEADER) - 3)] for key in result["failed"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--work", nargs="+", choices=workloads.WORKLOADS)
    parser.add_argument("--engine", nargs="+", choices=["torch", "jax"])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for Tunix, a Llama in one file")
    parser.add_argument("--steps", type=int, help="timed, after one that is not")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--saved", type=Path, default=Path("benchmark-results"))
    given = parser.parse_args()

    # torch makes the random models.
    possible = [
        x for x in workloads.WORKLOADS if find_spec("torch") or x not in random_models.CONFIGS
    ]
    asked = {key: vars(given)[key] for key in ("model", "steps", "batch_size", "rounds")}
    given.saved.mkdir(parents=True, exist_ok=True)
    # The torch engine would leave a TPU idle.
    for engine in given.engine or (["jax"] if find_spec("libtpu") else ["torch", "jax"]):
        table = []
        for name in given.work or possible:
            file = given.saved / f"{engine}-{name}.json"
            if file.exists() and (result := json.loads(file.read_text()))["asked"] == asked:
                print(f"{name} is taken from {file}. Delete that to run it again.", file=sys.stderr)
            else:
                result = race(engine, name, given) | {"asked": asked}
                file.write_text(json.dumps(result, indent=1))
            table += rows(name, result)
        where = f"{result['device']}: {result['rate'] / 1e9:,.0f} GFLOP/s"
        print_table(f"Training with {engine} on {where}", HEADER, table)


if __name__ == "__main__":
    main()
