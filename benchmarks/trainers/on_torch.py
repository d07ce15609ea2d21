"""The peers on torch: TRL's trainers, and a bare loop over transformers and PEFT."""

import json
import tempfile
import time
from typing import Any

from remotetune.recipes.data.tokens import Tokens
from remotetune.recipes.engines.base import process_peak_bytes
from trainers.work import BETA, LEARNING_RATE, Measurement, Work, gaps


def bare_loop(work: Work) -> Measurement:
    import torch
    import transformers

    model, tokenizer = _load(work)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)

    def sums(batch: Any) -> torch.Tensor:
        logits = model(batch.input_ids, batch.attention_mask, use_cache=False).logits
        targets = torch.nn.functional.pad(batch.labels[:, 1:], (0, 1), value=-100)
        losses = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), targets.flatten(), reduction="none"
        )
        return -losses.view_as(targets).sum(1)

    def loss_of(batch: Any) -> torch.Tensor:
        if work.task == "sft":
            return model(**batch, use_cache=False).loss
        with torch.no_grad(), model.disable_adapter():  # The first adapter changes nothing.
            reference = sums(batch)
        gains = sums(batch) - reference
        return -torch.nn.functional.logsigmoid(BETA * (gains[::2] - gains[1::2])).mean()

    clock = []
    for examples in work.batches():
        batch = collate([_row(run) for one in examples for run in one.sequences]).to(model.device)
        with torch.autocast(model.device.type, torch.bfloat16, enabled=torch.cuda.is_available()):
            loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        last_loss = loss.item()
        clock.append(time.monotonic())
    return Measurement(gaps(clock), last_loss, _peak_bytes())


def trl_trainer(work: Work, options: dict[str, Any]) -> Measurement:
    import datasets
    import torch
    import transformers
    import trl

    model, tokenizer = _load(work)
    clock = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, **__: Any) -> None:
            clock.append(time.monotonic())

    if work.task == "sft":
        trainer_class, config_class = trl.SFTTrainer, trl.SFTConfig
        rows = [_row(one.sequences[0]) for examples in work.batches() for one in examples]
        # It would add a loss for the balance of a router that is frozen.
        options = options | {"router_aux_loss_coef": 0.0}
    else:
        trainer_class, config_class = trl.DPOTrainer, trl.DPOConfig
        rows = [json.loads(line) for line in work.data.read_text().splitlines()]
        options = options | {"beta": BETA}
    with tempfile.TemporaryDirectory() as output:
        config = config_class(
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
            **options,
        )
        trainer = trainer_class(
            model,
            args=config,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[Clock()],
        )
        trainer.train()
    last_loss = trainer.state.log_history[work.steps - 1]["loss"]
    return Measurement(gaps(clock[: work.steps]), last_loss, _peak_bytes())


def _load(work: Work) -> tuple[Any, Any]:
    import peft
    import torch
    import transformers

    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    # Its default for experts, grouped_mm, is the fastest: eager takes ten times as long on a CPU.
    base = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=dtype).to(device)
    model = peft.PeftModel.from_pretrained(base, work.adapter, is_trainable=True).train()
    return model, transformers.AutoTokenizer.from_pretrained(work.model)


def _row(run: Tokens) -> dict[str, list[int]]:
    labels = run.ids.copy()
    labels[~run.learned] = -100
    return {"input_ids": run.ids.tolist(), "labels": labels.tolist()}


def _peak_bytes() -> int:
    import torch

    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else process_peak_bytes()
