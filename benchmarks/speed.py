"""Time per training step and peak memory, beside TRL and a bare PEFT loop.

python benchmarks/speed.py DATA [--model NAME] [--steps N] [--batch-size N] [--rounds N]

The contenders take turns, each in a process of its own, on the same rows in the same order, from
the same initial adapter, with the same optimizer and number type. The last loss shows that they
did the same work.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from remotetune import recipes, remote, run_tuning
from remotetune.recipes.data.rows import load_table
from remotetune.recipes.engines.base import process_peak_bytes
from remotetune.recipes.models import Model
from remotetune.recipes.sections import DEFAULT_MODEL, DataConfig, ModelConfig

LEARNING_RATE = 2e-4
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Work:
    model: str
    data: Path
    adapter: Path
    steps: int
    batch_size: int


@dataclass(frozen=True)
class Measurement:
    # When each step ended.
    clock: list[float]
    last_loss: float
    peak_bytes: int

    @property
    def seconds_per_step(self) -> float:
        """The median, which leaves out the steps that compile a new shape."""
        return statistics.median(
            b - a for a, b in itertools.pairwise(self.clock[WARM_UP_STEPS - 1 :])
        )


def ours(work: Work, engine: str) -> Measurement:
    with tempfile.TemporaryDirectory() as output:
        result = recipes.sft(
            model={"name": work.model, "adapter": work.adapter},
            data={"path": work.data, "eval": 0, "shuffle": False},
            train={
                "steps": work.steps,
                "batch_size": work.batch_size,
                "learning_rate": LEARNING_RATE,
                "schedule": "constant",
                "warmup": 0,
            },
            engine=engine,
            samples=[],
            output=output,
        )
    clock = [line["elapsed"] for line in result.history]
    return Measurement(clock, result.history[-1]["loss"], result.metrics["peak_memory_bytes"])


def bare_loop(work: Work) -> Measurement:
    import torch
    import transformers

    model, tokenizer, rows = peer_inputs(work)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)
    clock = []
    for start in range(0, len(rows), work.batch_size):
        batch = collate(rows[start : start + work.batch_size]).to(model.device)
        with torch.autocast(model.device.type, torch.bfloat16, enabled=torch.cuda.is_available()):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        last_loss = loss.item()
        clock.append(time.monotonic())
    return Measurement(clock, last_loss, torch_peak_bytes())


def trl_trainer(work: Work) -> Measurement:
    import datasets
    import torch
    import transformers
    import trl

    model, tokenizer, rows = peer_inputs(work)
    clock = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, **__: Any) -> None:
            clock.append(time.monotonic())

    with tempfile.TemporaryDirectory() as output:
        config = trl.SFTConfig(
            output,
            max_steps=work.steps,
            per_device_train_batch_size=work.batch_size,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            gradient_checkpointing=False,
            bf16=torch.cuda.is_available(),
            max_length=None,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        dataset = datasets.Dataset.from_list(rows)
        trainer = trl.SFTTrainer(
            model, config, train_dataset=dataset, processing_class=tokenizer, callbacks=[Clock()]
        )
        trainer.train()
    return Measurement(
        clock[: work.steps], trainer.state.log_history[work.steps - 1]["loss"], torch_peak_bytes()
    )


def peer_inputs(work: Work) -> tuple[Any, Any, list[dict[str, list[int]]]]:
    import peft
    import torch
    import transformers

    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=dtype).to(device)
    model = peft.PeftModel.from_pretrained(base, work.adapter, is_trainable=True).train()
    codec = Model.open(ModelConfig(name=work.model)).load_codec(DataConfig().max_length)
    rows = []
    for row in load_table(work.data, DataConfig())[: work.steps * work.batch_size]:
        [run] = codec.example(row).runs
        labels = [
            int(token) if learned else -100
            for token, learned in zip(run.ids, run.learned, strict=True)
        ]
        rows.append({"input_ids": run.ids.tolist(), "labels": labels})
    return model, codec.tokenizer, rows


def torch_peak_bytes() -> int:
    import torch

    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else process_peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    data = arguments.data.absolute()
    if len(load_table(data, DataConfig())) < arguments.steps * arguments.batch_size:
        parser.error("the data has fewer rows than steps times batch size")

    contenders = {
        "TRL": (trl_trainer,),
        "PEFT loop": (bare_loop,),
        "remotetune, torch": (ours, "torch"),
        "remotetune, JAX": (ours, "jax"),
    }
    measured: dict[str, list[Measurement]] = {name: [] for name in contenders}
    isolated = remote(target="local", env={"HF_HUB_DISABLE_TELEMETRY": "1"})
    with tempfile.TemporaryDirectory() as start:
        untrained = {"steps": 1, "batch_size": 1, "learning_rate": 0}
        settings = {"model": arguments.model, "data": {"path": data, "eval": 0}, "samples": []}
        adapter = run_tuning(**settings, train=untrained, output=start).adapter
        work = Work(arguments.model, data, adapter, arguments.steps, arguments.batch_size)
        for _ in range(arguments.rounds):
            for name, (function, *more) in contenders.items():
                measured[name].append(isolated(function).submit(work, *more).result())
    report(measured)


def report(measured: dict[str, list[Measurement]]) -> None:
    times = {name: [run.seconds_per_step for run in runs] for name, runs in measured.items()}
    peer = min(("TRL", "PEFT loop"), key=lambda name: statistics.median(times[name]))
    print(
        f"| Trainer | Seconds per step (range) | Speed, of {peer}'s | Peak memory, of "
        f"{peer}'s | Last loss |"
    )
    print("|---|---|---|---|---|")
    for name, runs in measured.items():
        median = statistics.median(times[name])
        print(
            f"| {name} | {median:.3f} ({min(times[name]):.3f} to {max(times[name]):.3f}) "
            f"| {statistics.median(times[peer]) / median:.2f} "
            f"| {runs[0].peak_bytes / measured[peer][0].peak_bytes:.2f} | {runs[0].last_loss:.4f} |"
        )


if __name__ == "__main__":
    main()
