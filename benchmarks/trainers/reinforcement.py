"""A step of GRPO in each trainer: sampling, rewards and the update."""

import dataclasses
import json
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from remotetune import recipes
from remotetune.recipes.engines.base import process_peak_bytes
from remotetune.recipes.models.lora import Adapter
from trainers import on_jax, on_torch, ours
from trainers.contenders import Contender
from trainers.work import LEARNING_RATE, Measurement, Work, gaps

GROUP = 8


def by_place(completions: Sequence[object], **_: object) -> list[float]:
    """It differs within every group, so that no trainer can skip one."""
    return [float(number % GROUP) for number in range(len(completions))]


def torch_peers() -> dict[str, Contender]:
    variants: dict[str, dict[str, Any]] = {
        "TRL, checkpointing (its default)": {"checkpointing": True},
        "TRL, no checkpointing": {},
        "TRL, no checkpointing, 4 rows a pass": {"rows": 4},
        "TRL, no checkpointing, 1 row a pass": {"rows": 1},
    }
    return {name: ("torch", partial(trl_grpo, **options)) for name, options in variants.items()}


def own_grpo(work: Work, engine: str) -> Measurement:
    """JAX is timed in a second epoch, when the shapes are compiled."""
    settings = ours.settings(work, engine, work.steps * (2 if engine == "jax" else 1))
    grpo = {"num_generations": GROUP, "max_completion_length": work.completion_tokens}
    del settings["dpo"]
    with tempfile.TemporaryDirectory() as output:
        result = recipes.grpo(**settings, rewards=[by_place], grpo=grpo, output=output)
    lines = result.history[-work.steps :]
    seconds, peak = gaps([line["elapsed"] for line in lines]), result.metrics["peak_memory_bytes"]
    lengths = statistics.fmean(line["completion_length"] for line in lines[1:])
    return Measurement(seconds, lines[-1]["loss"], peak, lengths)


def trl_grpo(work: Work, *, checkpointing: bool = False, rows: int | None = None) -> Measurement:
    import datasets
    import torch
    import transformers
    import trl

    (model, tokenizer), clock = on_torch.load(work), []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, **__: Any) -> None:
            clock.append(time.monotonic())

    every = GROUP * work.batch_size
    with tempfile.TemporaryDirectory() as output:
        config = trl.GRPOConfig(
            output,
            max_steps=work.steps,
            num_generations=GROUP,
            max_completion_length=work.completion_tokens,
            per_device_train_batch_size=rows or every,
            gradient_accumulation_steps=every // (rows or every),
            gradient_checkpointing=checkpointing,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            shuffle_dataset=False,
            bf16=on_torch.dtype() == torch.bfloat16,
            fp16=on_torch.dtype() == torch.float16,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        dataset = datasets.Dataset.from_list(rows_of(work))
        trainer = trl.GRPOTrainer(
            model, by_place, config, dataset, processing_class=tokenizer, callbacks=[Clock()]
        )
        trainer.train()
    lines = trainer.state.log_history[: work.steps]
    lengths = statistics.fmean(line["completions/mean_length"] for line in lines[1:])
    return Measurement(gaps(clock[: work.steps]), lines[-1]["loss"], on_torch.peak_bytes(), lengths)


def tunix_grpo(work: Work) -> Measurement:
    """With its own sampler, on one shape that just holds every prompt, and with no KL term."""
    import jax
    import optax
    import transformers
    from flax import nnx
    from tunix.rl import rl_cluster
    from tunix.rl.grpo import grpo_learner
    from tunix.rl.rollout import base_rollout

    mesh = jax.sharding.Mesh(np.array([jax.local_devices()[:1]]), ("fsdp", "tp"))
    base = on_jax.load(work.model, mesh, "float32")
    model = on_jax.adapted(base, Adapter.load(str(work.adapter)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    render = partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
    texts = [render(row["prompt"]) for row in rows_of(work)]
    longest = 1 + max(len(tokenizer.encode(text)) for text in texts)  # It adds a start token.
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(LEARNING_RATE, weight_decay=0)
    )
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optimizer,
            eval_every_n_steps=10**6,
            max_steps=work.steps,
            mini_batch_size=work.batch_size,
            train_micro_batch_size=1,
            rollout_micro_batch_size=work.batch_size,
        ),
        rollout_config=base_rollout.RolloutConfig(
            max_tokens_to_generate=work.completion_tokens,
            temperature=1.0,
            max_prompt_length=longest,
            kv_cache_size=longest + work.completion_tokens,
            eos_tokens=[tokenizer.eos_token_id],
        ),
    )
    cluster = rl_cluster.RLCluster(
        actor=model, reference=base, tokenizer=tokenizer, cluster_config=config
    )
    clock, lengths = [], []

    def reward(completions: list[str], **_: object) -> list[float]:
        """It is called at the same point of each step."""
        jax.block_until_ready(nnx.state(model, nnx.LoRAParam))
        clock.append(time.monotonic())
        lengths.append(statistics.fmean(len(tokenizer.encode(text)) for text in completions))
        return by_place(completions)

    def batches() -> Iterator[dict[str, Any]]:
        for start in range(0, len(texts), work.batch_size):
            yield {"prompts": np.array(texts[start : start + work.batch_size])}

    settings = grpo_learner.GRPOConfig(num_generations=GROUP, beta=0.0)
    with mesh:
        grpo_learner.GRPOLearner(cluster, settings, reward).train(list(batches()))
    assert len(clock) == work.steps
    # It compiles in its first two steps.
    return Measurement(gaps(clock[2:]), 0, process_peak_bytes(), statistics.fmean(lengths[2:]))


def own_sampling(work: Work, engine: str) -> Measurement:
    model = {"name": work.model, "adapter": work.adapter, "quantize": work.quantize}
    trainer = recipes.Trainer(model=model, engine=engine)

    def sample(prompts: list[Any]) -> list[int]:
        options = {"n": GROUP, "temperature": 1, "max_new_tokens": work.completion_tokens}
        answers = trainer.sample(prompts, **options, returns="tokens")
        return [len(answer["completion_ids"]) for answer in answers]

    if engine == "jax":
        _timed(work, sample)
    return _timed(work, sample)


def generate(work: Work) -> Measurement:
    model, tokenizer = on_torch.load(work)
    tokenizer.padding_side = "left"

    def sample(prompts: list[Any]) -> list[int]:
        inputs = tokenizer.apply_chat_template(
            prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
        drawing = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP}
        whole = model.eval().generate(**inputs, **drawing, max_new_tokens=work.completion_tokens)
        rows = whole[:, inputs["input_ids"].shape[1] :].tolist()
        return [min(len(row), [*row, end].index(end) + 1) for row in rows]

    end = tokenizer.eos_token_id
    return dataclasses.replace(_timed(work, sample), peak_bytes=on_torch.peak_bytes())


def rows_of(work: Work) -> list[dict[str, Any]]:
    return [json.loads(line) for line in work.data.read_text().splitlines()]


def _timed(work: Work, sample: Any) -> Measurement:
    prompts, clock, lengths = [row["prompt"] for row in rows_of(work)], [], []
    for start in range(0, len(prompts), work.batch_size):
        lengths.append(statistics.fmean(sample(prompts[start : start + work.batch_size])))
        clock.append(time.monotonic())
    return Measurement(gaps(clock), 0, process_peak_bytes(), statistics.fmean(lengths[1:]))
