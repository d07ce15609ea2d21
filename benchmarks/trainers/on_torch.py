"""The peers on torch: TRL's trainers, alone or under Unsloth, and a bare loop over PEFT."""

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

    model, tokenizer = load(work)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a graph for each new length.
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)
    scaler = torch.amp.GradScaler(enabled=dtype() == torch.float16)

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
        with torch.autocast(model.device.type, dtype(), enabled=torch.cuda.is_available()):
            loss = loss_of(batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        last_loss = loss.item()
        clock.append(time.monotonic())
    return Measurement(gaps(clock), last_loss, peak_bytes())


def unsloth_trainer(work: Work) -> Measurement:
    """As its guides set it up, but with no gradient checkpointing, like the others."""
    return trl_trainer(work, {}, _load_with_unsloth)


def trl_trainer(work: Work, options: dict[str, Any], loader: Any = None) -> Measurement:
    import datasets
    import torch
    import transformers
    import trl

    model, tokenizer = (loader or load)(work)
    clock = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, **__: Any) -> None:
            clock.append(time.monotonic())

    if work.task == "sft":
        trainer_class, config_class = trl.SFTTrainer, trl.SFTConfig
        rows = [_row(one.sequences[0]) for examples in work.batches() for one in examples]
        # It would add a loss for the balance of a router that is frozen.
        if hasattr(config_class, "router_aux_loss_coef"):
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
            bf16=dtype() == torch.bfloat16,
            fp16=dtype() == torch.float16,
            # Unsloth has other defaults for these.
            gradient_accumulation_steps=1,
            warmup_steps=0,
            weight_decay=0.0,
            optim="adamw_torch_fused",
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
    return Measurement(gaps(clock[: work.steps]), last_loss, peak_bytes())


def dtype() -> Any:
    import torch

    if not torch.cuda.is_available():
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16


def load(work: Work) -> tuple[Any, Any]:
    """PEFT's guide to nf4 widens the other weights to float32, which would slow the peers."""
    import peft
    import torch
    import transformers

    how = {"dtype": dtype(), "device_map": "cuda" if torch.cuda.is_available() else "cpu"}
    if work.quantize == "nf4":
        how["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype()
        )
    # Its default for experts, grouped_mm, is the fastest: eager takes ten times as long on a CPU.
    base = transformers.AutoModelForCausalLM.from_pretrained(work.model, **how)
    model = peft.PeftModel.from_pretrained(base, work.adapter, is_trainable=True).train()
    return model, transformers.AutoTokenizer.from_pretrained(work.model)


def _load_with_unsloth(work: Work) -> tuple[Any, Any]:
    import peft
    from unsloth import FastLanguageModel

    base, tokenizer = FastLanguageModel.from_pretrained(
        work.model,
        max_seq_length=4096,
        dtype=dtype(),
        load_in_4bit=work.quantize == "nf4",
        use_gradient_checkpointing=False,
        use_exact_model_name=True,
    )
    config = peft.LoraConfig.from_pretrained(work.adapter)
    model = FastLanguageModel.get_peft_model(
        base, r=config.r, lora_alpha=config.lora_alpha, use_gradient_checkpointing=False
    )
    peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(work.adapter)))
    return model, tokenizer


def _row(run: Tokens) -> dict[str, list[int]]:
    labels = run.ids.copy()
    labels[~run.learned] = -100
    return {"input_ids": run.ids.tolist(), "labels": labels.tolist()}


def peak_bytes() -> int:
    import torch

    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else process_peak_bytes()
