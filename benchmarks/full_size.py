"""Counts what a step takes at full size, with no weights and no accelerator.

python benchmarks/full_size.py [CASE ...] [--ours] [--operators] [--set KEY=VALUE ...]

These are counts, not measurements. Times are a roofline over the counted kernels.
"""

import argparse
import collections
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counting.roofline import ROOFLINES, Launch, Roofline
from model_shapes import SHAPES
from tables import print_table

_DEFAULTS = {"model.dtype": "bfloat16", "train.gradient_checkpointing": False}
_NF4 = {"model.quantize": "nf4"}
_CHECKPOINTING = {"train.gradient_checkpointing": True}
_HEADER = (
    "Case",
    "Trainer",
    "Kernels",
    "In a later microbatch",
    "Roofline, ms",
    "Peak, GiB",
    "Received, GiB",
    "Planned, of the peak",
)


@dataclass(frozen=True)
class Case:
    shape: str
    settings: dict[str, Any]
    gpu: str = "h100"
    # FSDP splits the model over them.
    gpus: int = 1


CASES = {
    "8b-nf4": Case("llama-8b", _NF4),
    "8b-nf4-checkpointing": Case("llama-8b", _NF4 | _CHECKPOINTING),
    "8b": Case("llama-8b", {}),
    "8b-checkpointing": Case("llama-8b", _CHECKPOINTING),
    "8b-nf4-dropout": Case("llama-8b", _NF4 | {"lora.dropout": 0.05}),
    "8b-nf4-t4": Case("llama-8b", _NF4 | _CHECKPOINTING | {"model.dtype": "float16"}, "t4"),
    "8b-full": Case("llama-8b", _CHECKPOINTING | {"lora.rank": 0}, gpus=8),
    "70b-nf4": Case("llama-70b", _NF4 | _CHECKPOINTING, gpus=8),
    "gemma-4b-nf4": Case("gemma-4b", _NF4),
    "qwen-8b-nf4": Case("qwen-8b", _NF4),
}
_NAMES = (*CASES, "grpo", "jax", "useful-work")


def kernels(launches: Sequence[Launch]) -> str:
    return f"{sum(launch.kernels for launch in launches):,}"


def print_operators(title: str, launches: Sequence[Launch], roofline: Roofline) -> None:
    by_name = collections.defaultdict(list)
    for launch in launches:
        by_name[launch.name].append(launch)
    ordered = sorted(by_name.items(), key=lambda item: -roofline.milliseconds(item[1]))
    rows = ([name, kernels(own), f"{roofline.milliseconds(own):.1f}"] for name, own in ordered)
    print_table(title, ("Operator", "Kernels", "Roofline, ms"), rows)


def torch_rows(name: str, given: argparse.Namespace) -> list[list[str]]:
    import transformers
    from counting import on_torch, trainers

    transformers.logging.disable_progress_bar()
    case, rows = CASES[name], []
    settings = _DEFAULTS | case.settings | {"mesh.fsdp": case.gpus} | dict(given.set)
    accelerator, roofline = f"{case.gpu}x{case.gpus}", ROOFLINES[case.gpu]
    kinds = {"remotetune": trainers.Ours} | ({} if given.ours else {"PEFT-like": trainers.PeftLike})
    for trainer, kind in kinds.items():
        row = given.tokens, given.learned or given.tokens
        counts = on_torch.count(kind, SHAPES[case.shape], settings, accelerator, *row)
        if given.operators:
            print_operators(f"{name}, {trainer}", counts.first, roofline)
        planned = counts.planned_bytes / counts.peak_bytes
        rows.append(
            [
                name,
                trainer,
                kernels(counts.first),
                kernels(counts.later),
                f"{roofline.milliseconds(counts.first):,.0f}",
                f"{counts.peak_bytes / 2**30:.2f}",
                f"{counts.received_bytes / 2**30:.1f}",
                f"{planned:.2f}" if kind is trainers.Ours else "",
            ]
        )
    return rows


def setting(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    try:
        return key, json.loads(value)
    except json.JSONDecodeError:
        return key, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(_NAMES))
    parser.add_argument("--ours", action="store_true", help="leave out the baseline")
    parser.add_argument("--operators", action="store_true", help="list the kernels by operator")
    parser.add_argument("--tokens", type=int, default=2048, help="in a microbatch's one row")
    parser.add_argument("--learned", type=int, help="how many of them; by default all")
    parser.add_argument("--set", type=setting, nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument(
        "--data", type=Path, help="a folder with instructions.json, for useful-work"
    )
    given = parser.parse_args()
    chosen = given.cases or _NAMES
    if unknown := set(chosen).difference(_NAMES):
        parser.error(f"{min(unknown)} is not one of {', '.join(_NAMES)}")
    if rows := [row for name in chosen if name in CASES for row in torch_rows(name, given)]:
        print_table(f"torch, counted for a microbatch of {given.tokens:,} tokens", _HEADER, rows)
    if "grpo" in chosen:
        from counting import grpo_step

        rows = grpo_step.rows(SHAPES["llama-8b"], _DEFAULTS | dict(given.set))
        print_table("A step of GRPO with Llama 8B, counted for an H100", grpo_step.HEADER, rows)
    if "jax" in chosen:
        from counting import on_jax

        print_table("JAX, counted for a microbatch on TPUs", on_jax.HEADER, on_jax.rows())
    if "useful-work" in chosen:
        from counting import useful_work

        print_table("Useful work of the dp ranks", useful_work.HEADER, useful_work.rows(given.data))


if __name__ == "__main__":
    main()
