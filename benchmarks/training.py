"""Time per training step and peak memory, beside the peers of each engine.

python benchmarks/training.py FOLDER [--work NAME...] [--engine NAME...] [--steps N] [--rounds N]

The trainers take turns, each in a process of its own, on the same rows in the same order, from
the same adapter, with the same optimizer, number type and threads. The last loss shows that they
did the same work. `hybrid` and `experts` take the models of random_models.py, and torch's peers
on both engines.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import arithmetic
import random_models
import workloads
from tables import print_table, spread
from trainers import on_jax, on_torch, ours
from trainers.work import Measurement, Work, isolated

from remotetune.recipes.config.sections import DEFAULT_MODEL

OURS = "remotetune"
# The steps of these differ most from each other. The long rows of the others get three.
STEPS = dict.fromkeys(["instructions", "preferences", *random_models.CONFIGS], 9)
HEADER = (
    *("Work", "Trainer", "Seconds per step", "Speed, of the fastest peer's"),
    *("Peak MiB", "Of that peer's", "Last loss", "Of the matmul rate"),
)

Trainer = Callable[[Work], Measurement]


def trainers(engine: str, name: str, device: str) -> dict[str, tuple[str, Trainer]]:
    """Each with the engine that it runs on."""
    own = {OURS: (engine, partial(ours.measure, engine=engine))}
    # Tunix has no hybrid model. Qwix cannot adapt its experts, and on a CPU it computes them all.
    if engine == "jax" and name not in random_models.CONFIGS:
        return {"Tunix": ("jax", on_jax.tunix_trainer)} | own
    if engine == "jax" and device != "cpu":
        return own
    variants = {"TRL, padded": {}}
    # TRL's DPO trainer ignores this option. Recurrent layers would carry one row into the next.
    if workloads.WORKLOADS[name][0] == "sft" and name != "hybrid":
        variants["TRL, padding-free"] = {"padding_free": True}
    if device != "cpu" and find_spec("liger_kernel"):
        variants["TRL with Liger"] = {"use_liger_kernel": True}
    peers = {key: partial(on_torch.trl_trainer, options=given) for key, given in variants.items()}
    return {
        key: ("torch", x) for key, x in (peers | {"PEFT loop": on_torch.bare_loop}).items()
    } | own


def rows(name: str, measured: dict[str, list[Measurement]], least: float) -> list[list[str]]:
    """`least` is the time that the step's arithmetic takes at the machine's matmul rate."""
    seconds = {key: [x for run in runs for x in run.seconds] for key, runs in measured.items()}
    typical = {key: statistics.median(values) for key, values in seconds.items()}
    peaks = {key: max(run.peak_bytes for run in runs) for key, runs in measured.items()}
    peer = min(measured.keys() - {OURS}, key=typical.__getitem__, default=OURS)
    return [
        [
            name,
            key,
            spread(seconds[key], 2 if least > 0.1 else 4),
            f"{typical[peer] / typical[key]:.2f}",
            f"{peaks[key] / 2**20:.0f}",
            f"{peaks[key] / peaks[peer]:.2f}",
            f"{runs[0].last_loss:.4f}",
            f"{least / typical[key]:.0%}",
        ]
        for key, runs in measured.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--work", nargs="+", choices=workloads.WORKLOADS)
    parser.add_argument("--engine", nargs="+", choices=["torch", "jax"])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for Tunix, a Llama in one file")
    parser.add_argument("--steps", type=int, help="timed, after one that is not")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()

    # torch makes the random models.
    possible = [
        x for x in workloads.WORKLOADS if find_spec("torch") or x not in random_models.CONFIGS
    ]
    names = given.work or possible
    # The torch engine would leave a TPU idle.
    for engine in given.engine or (["jax"] if find_spec("libtpu") else ["torch", "jax"]):
        device, rate = isolated(engine, arithmetic.best_rate, engine)
        table = []
        with tempfile.TemporaryDirectory() as scratch:
            for name in names:
                sizes = (given.steps or STEPS.get(name, 3)) + 1, given.batch_size
                work = workloads.prepare(name, given.folder, Path(scratch), given.model, *sizes)
                contenders = trainers(engine, name, device)
                measured: dict[str, list[Measurement]] = {key: [] for key in contenders}
                for _ in range(given.rounds):
                    for key, (needs, trainer) in contenders.items():
                        measured[key].append(isolated(needs, trainer, work))
                        print(f"{name}, {key}: {measured[key][-1]}", file=sys.stderr)
                needed = isolated("jax", arithmetic.needed_per_step, work)
                table += rows(name, measured, needed / rate)
        print_table(f"Training with {engine} on {device}: {rate / 1e9:,.0f} GFLOP/s", HEADER, table)


if __name__ == "__main__":
    main()
