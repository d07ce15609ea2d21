"""A model of a real shape on one GPU: the race, a microbatch's profile, and the kernels' checks.

python benchmarks/gpu.py [--shape NAME] [--trainer NAME...] [--rehearse]

It needs no network, and room for the model's weights in the temporary folder. It ends with status 1
if a run of ours fails, or a kernel fails its check.
"""

import argparse
import dataclasses
import functools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from model_shapes import SHAPES
from on_gpu import inputs, turns
from tables import print_table
from trainers import contenders, reinforcement
from trainers.contenders import OURS
from trainers.isolation import isolated
from trainers.work import Measurement, Work

# The first two are not timed, as a trainer may compile in both.
STEPS, GRPO_STEPS = 9, 5
WEIGHTS = {"16 bits": "none", "nf4": "nf4"}
# With a CPU's time in mind.
_REHEARSAL = {
    "vocab_size": 512,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def prepare(folder: Path, vocabulary: int, shrink: int) -> dict[tuple[str, str], Work]:
    """Two long rows a step are what a peer can hold on 80 GB. Eight short ones are the default."""
    short = np.random.default_rng(0).lognormal(np.log(150), 0.6, 8 * STEPS).clip(16, 2048)
    sizes = {"long": [2048] * 2 * STEPS, "short": short.astype(int).tolist()}
    works = {}
    for name, lengths in sizes.items():
        shrunk = [max(8, length // shrink) for length in lengths]
        data = inputs.save_rows(folder / f"{name}.jsonl", shrunk, vocabulary)
        for weights, quantize in WEIGHTS.items():
            files = str(folder / "model"), data, folder / "adapter"
            works[name, weights] = Work("sft", *files, STEPS, len(lengths) // STEPS, quantize)
    return works


def prepare_grpo(folder: Path, vocabulary: int, shrink: int) -> dict[tuple[str, str], Work]:
    """Four groups a step, of 64 tokens after a prompt of 600, of which 500 are shared."""
    shared, own, tokens = (max(2, length // shrink) for length in (500, 100, 64))
    data = inputs.save_prompts(folder / "grpo.jsonl", 4 * GRPO_STEPS, shared, own, vocabulary)
    files = str(folder / "model"), data, folder / "adapter"
    return {("grpo", "16 bits"): Work("grpo", *files, GRPO_STEPS, 4, completion_tokens=tokens)}


def race_rows(key: tuple[str, str], found: dict[str, Measurement | str]) -> list[list[str]]:
    done = {name: x for name, x in found.items() if isinstance(x, Measurement)}
    typical = {name: statistics.median(x.seconds[1:]) for name, x in done.items()}
    peer = min(done.keys() - {OURS}, key=typical.__getitem__, default=OURS)
    return [
        [
            *key,
            name,
            f"{1000 * typical[name]:.0f}",
            f"{typical[peer] / typical[name]:.2f}",
            f"{x.peak_bytes / 2**30:.1f}",
            f"{x.peak_bytes / done[peer].peak_bytes:.2f}",
            f"{x.last_loss:.3f}",
        ]
        if isinstance(x, Measurement)
        else [*key, name, _brief(x), *[""] * 4]
        for name, x in found.items()
    ]


def profile_row(weights: str, checkpointing: bool, x: turns.Profile | str) -> list[str]:
    case = [weights, "on" if checkpointing else "off"]
    if isinstance(x, str):
        return [*case, _brief(x), *[""] * 4]
    times = (f"{1000 * seconds:.0f}" for seconds in (x.busy_seconds, x.seconds))
    memory = f"{x.peak_bytes / 2**30:.2f}", f"{x.planned_bytes / x.peak_bytes:.2f}"
    return [*case, f"{x.kernels:,}", *times, *memory]


def _brief(failure: str) -> str:
    if failure == turns.DOES_NOT_FIT:
        return failure
    print(failure, file=sys.stderr)
    return "failed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--trainer", nargs="*", help="the peers to race; by default all")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, on any device")
    given = parser.parse_args()
    # TRL refuses a process that sees several.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    shape = SHAPES[given.shape] | (_REHEARSAL if given.rehearse else {})
    if not given.rehearse and isolated("torch", inputs.device) == "cpu":
        raise SystemExit("torch finds no GPU here. To try the script on a CPU, pass --rehearse.")

    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        device = isolated("torch", inputs.save_model, shape, Path(scratch, "model"))
        works = prepare(Path(scratch), shape["vocab_size"], 16 if given.rehearse else 1)
        grpo = prepare_grpo(Path(scratch), shape["vocab_size"], 16 if given.rehearse else 1)
        profiled = {
            (weights, is_on): (dataclasses.replace(works["long", weights], batch_size=1), is_on)
            for weights, is_on in [("16 bits", False), ("nf4", False), ("nf4", True)]
        }
        own, profiles, checks = isolated("torch", turns.of_ours, works | grpo, profiled)
        raced: dict[str, dict[Any, Any]] = {}
        for name, (needs, trainer) in contenders.torch_peers(on_cpu=device == "cpu").items():
            if given.trainer is None or name in given.trainer:
                print(f"After {time.monotonic() - started:.0f} s: {name}", file=sys.stderr)
                try:
                    raced[name] = isolated(needs, turns.of_peer, trainer, works)
                except RuntimeError as error:
                    raced[name] = dict.fromkeys(works, str(error))
        if given.trainer is None or "TRL" in given.trainer:
            trl_grpo = functools.partial(reinforcement.trl_grpo, rows=reinforcement.GROUP)
            raced["TRL"] = isolated("torch", turns.of_peer, trl_grpo, grpo)
        raced[OURS] = own

    tables = {
        f"{given.shape} on {device}, after {time.monotonic() - started:.0f} s": (
            ("Rows", "Weights", "Trainer", "Step, ms", "Speed", "Peak, GiB", "Memory", "Last loss"),
            [
                row
                for k in own
                for row in race_rows(k, {n: x[k] for n, x in raced.items() if k in x})
            ],
        ),
        "A step of one long row": (
            ("Weights", "Checkpointing", "Kernels", "Busy, ms", "Step, ms", "Peak, GiB", "Planned"),
            [profile_row(*key, profile) for key, profile in profiles.items()],
        ),
        "Kernels, against the plain path": (
            ("Kernel", "Relative error", "Seconds to compile and check", "Used"),
            [[k, f"{x.error:.0e}", f"{x.seconds:.1f}", str(x.is_used)] for k, x in checks.items()],
        ),
    }
    for title, table in tables.items():
        print_table(title, *table)
    results = *own.values(), *profiles.values()
    has_failed = any(isinstance(x, str) and x != turns.DOES_NOT_FIT for x in results)
    sys.exit(has_failed or not all(check.is_used for check in checks.values()))


if __name__ == "__main__":
    main()
