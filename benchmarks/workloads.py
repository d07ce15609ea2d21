"""The rows that the training benchmarks take, and the adapter that they start from."""

import json
import random
from pathlib import Path

import random_models
from trainers.isolation import isolated
from trainers.work import Work

from remotetune.recipes.config.sections import DataConfig, LoraConfig, ModelConfig
from remotetune.recipes.data.loading import load_dataset
from remotetune.recipes.engines.dimensions import dimensions_of
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.lora_targets import LoraTargets
from remotetune.recipes.models.model_info import Model

# The task, and the file in the folder of data.
WORKLOADS = {
    "instructions": ("sft", "instructions.json"),
    "instructions-nf4": ("sft", "instructions.json"),
    "preferences": ("dpo", "preferences.json"),
    "maths": ("sft", "gsm8k-train.jsonl"),
    "unshared": ("sft", None),
    # Each of these has a model of its own.
    **dict.fromkeys(random_models.CONFIGS, ("sft", "instructions.json")),
}
# Each is one token to SmolLM2.
_WORDS = "red blue green cat dog bird tree river stone house road field cloud rain sun moon".split()  # noqa: SIM905


def prepare(name: str, folder: Path, scratch: Path, model: str, steps: int, size: int) -> Work:
    task, file = WORKLOADS[name]
    rows = _first(folder / file, task, steps * size) if file else _unshared(steps * size)
    data, adapter = scratch / f"{name}-{steps}-{size}.jsonl", scratch / "adapter"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    if name in random_models.CONFIGS:
        model, adapter = str(scratch / name), scratch / f"{name}-adapter"
        isolated("torch", random_models.save, name, scratch / name)
    if not adapter.exists():
        isolated("jax", new_adapter, model, adapter)
    return Work(task, model, data, adapter, steps, size, "nf4" if "nf4" in name else "none")


def _first(path: Path, task: str, count: int) -> list[dict[str, object]]:
    """As conversations, which TRL reads too."""
    table = load_dataset(path, DataConfig(), task)
    if len(table) < count:
        raise SystemExit(f"{path} has {len(table)} rows, and the steps need {count}.")
    return [
        {
            "prompt": row.messages[:-1],
            "chosen": row.messages[-1:],
            "rejected": row.rejected.messages[-1:],
        }
        if row.rejected
        else {"messages": row.messages}
        for row in table[:count]
    ]


def _unshared(count: int) -> list[dict[str, object]]:
    """The worst case for a tree: random words, nearly all learned, in rows of one length."""
    draw = random.Random(0)
    return [
        {
            "prompt": " ".join(draw.choices(_WORDS, k=8)),
            "completion": " ".join(["The", *draw.choices(_WORDS, k=100)]),
        }
        for _ in range(count)
    ]


def new_adapter(model: str, folder: Path) -> None:
    """From the model's sizes, so that it needs neither engine."""
    base = Model.open(ModelConfig(name=model))
    targets = LoraTargets(dimensions_of(base).linears, (), {}, base.embeddings, (), lambda _: {})
    adapter = Adapter.new(LoraConfig(rank=16), targets, seed=0)
    adapter.save(folder, base=base.base, dropout=0.0, lora_targets=targets)
