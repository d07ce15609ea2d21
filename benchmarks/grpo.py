"""A whole step of GRPO, and sampling alone, beside TRL, Tunix and transformers' `generate`.

python benchmarks/grpo.py FOLDER [--race NAME...] [--work NAME...] [--rounds N]

The trainers take turns, each in a process of its own, on the same prompts and from the same
adapter. A step has two questions with eight completions of up to 48 tokens.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import workloads
from tables import print_table, spread
from trainers import reinforcement
from trainers.contenders import OURS, Contender
from trainers.isolation import isolated
from trainers.work import Measurement, Work

from remotetune.recipes.config.sections import DEFAULT_MODEL, DataConfig, ModelConfig
from remotetune.recipes.data.loading import load_dataset
from remotetune.recipes.models.model_info import Model

# The tokens of the system prompt that all the questions share.
WORKS = {"questions": 0, "shared-prompt": 500}
RACES: dict[str, dict[str, Contender]] = {
    "torch": reinforcement.torch_peers()
    | {OURS: ("torch", partial(reinforcement.own_grpo, engine="torch"))},
    "jax": {
        "Tunix": ("jax", reinforcement.tunix_grpo),
        OURS: ("jax", partial(reinforcement.own_grpo, engine="jax")),
    },
    "sampling": {
        "transformers": ("torch", reinforcement.generate),
        f"{OURS}, torch": ("torch", partial(reinforcement.own_sampling, engine="torch")),
        f"{OURS}, JAX": ("jax", partial(reinforcement.own_sampling, engine="jax")),
    },
}
HEADER = ("Work", "Trainer", "Seconds", "Speed", "Peak MiB", "Memory", "Tokens in a completion")
_PROMPTS, _TOKENS = 2, 48


def prepare(given: argparse.Namespace, shared: int, scratch: Path) -> Work:
    """The system prompt is made of other questions with their answers."""
    table = load_dataset(given.folder / "gsm8k-train.jsonl", DataConfig(), "sft")
    tokenizer = Model.open(ModelConfig(name=given.model)).tokenizer
    shots = "\n\n".join(turn["content"] for row in table[-20:] for turn in row.messages)
    system = [{"role": "system", "content": tokenizer.decode(tokenizer.encode(shots)[:shared])}]
    steps, data = given.steps + 1, scratch / "prompts.jsonl"
    rows = ({"prompt": [*system * bool(shared), x.messages[-2]]} for x in table[: steps * _PROMPTS])
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    isolated("jax", workloads.new_adapter, given.model, adapter := scratch / "adapter")
    return Work("grpo", given.model, data, adapter, steps, _PROMPTS, completion_tokens=_TOKENS)


def race(name: str, entered: Mapping[str, Contender], work: Work, rounds: int) -> list[list[str]]:
    """Ratios are to the fastest peer. One that fails takes no further turn."""
    measured: dict[str, list[Measurement]] = {key: [] for key in entered}
    for _ in range(rounds):
        for key in list(measured):
            try:
                measured[key].append(isolated(*entered[key], work))
                print(f"{name}, {key}: {measured[key][-1]}", file=sys.stderr)
            except RuntimeError as error:
                if key.startswith(OURS):
                    raise
                print(f"{name}, {key}: {error}", file=sys.stderr)
                del measured[key]
    seconds = {key: [x for run in runs for x in run.seconds] for key, runs in measured.items()}
    typical = {key: statistics.median(values) for key, values in seconds.items()}
    peaks = {key: max(run.peak_bytes for run in runs) for key, runs in measured.items()}
    peers = (key for key in measured if not key.startswith(OURS))
    peer = min(peers, key=typical.__getitem__, default=OURS)
    return [
        [
            name,
            key,
            spread(seconds[key], 1),
            f"{typical[peer] / typical[key]:.2f}",
            f"{peaks[key] / 2**20:.0f}",
            f"{peaks[key] / peaks[peer]:.2f}",
            f"{statistics.fmean(run.completion_tokens for run in measured[key]):.0f}",
        ]
        if key in measured
        else [name, key, "failed", *[""] * 4]
        for key in entered
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--race", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for Tunix, a Llama in one file")
    parser.add_argument("--steps", type=int, default=4, help="timed, after one that is not")
    parser.add_argument("--rounds", type=int, default=1)
    given = parser.parse_args()
    for title in given.race:
        table = []
        for name in given.work:
            with tempfile.TemporaryDirectory() as scratch:
                work = prepare(given, WORKS[name], Path(scratch))
                table += race(name, RACES[title], work, given.rounds)
        print_table(f"GRPO: {title}", HEADER, table)


if __name__ == "__main__":
    main()
