"""The peer on JAX: Tunix's `PeftTrainer`, or its `DPOTrainer`, with its own Llama and Qwix."""

import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np

from remotetune.recipes.config.sections import ModelConfig
from remotetune.recipes.engines.base import process_peak_bytes
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.model_info import Model
from trainers.work import BETA, LEARNING_RATE, Measurement, Work, gaps


def tunix_trainer(work: Work) -> Measurement:
    """Its rows are padded to one shape, the smallest that holds every step."""
    import jax
    import optax
    from flax import nnx
    from tunix.sft import peft_trainer
    from tunix.sft.dpo import dpo_trainer

    device = jax.local_devices()[0]
    mesh = jax.sharding.Mesh(np.array([[device]]), ("fsdp", "tp"))
    base = load(work.model, mesh, "float32" if device.platform == "cpu" else "bfloat16")
    model = adapted(base, Adapter.load(str(work.adapter)))
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(LEARNING_RATE, weight_decay=0)
    )
    settings = {"eval_every_n_steps": work.steps, "max_steps": work.steps}
    if work.task == "sft":
        trainer = peft_trainer.PeftTrainer(
            model, optimizer, peft_trainer.TrainingConfig(**settings)
        )
        batches = _sft_batches(work)
    else:
        config = dpo_trainer.DPOTrainingConfig(beta=BETA, **settings)
        trainer = dpo_trainer.DPOTrainer(model, base, optimizer, config)
        batches = _dpo_batches(work)
    clock = []

    # Its hooks have six methods, and one of them matters here.
    hooks = mock.Mock()
    trainer.with_training_hooks(hooks)

    def timed() -> Iterator[dict[str, Any]]:
        for batch in batches:
            yield batch
            jax.block_until_ready(nnx.state(model, nnx.LoRAParam))
            clock.append(time.monotonic())

    with mesh:
        trainer.train(timed())
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use") or process_peak_bytes()
    # It compiles in its second step too.
    return Measurement(gaps(clock[1:]), float(hooks.on_train_step_end.call_args.args[2]), peak)


def load(name: str, mesh: Any, dtype: str) -> Any:
    import jax.numpy as jnp
    from tunix.models.llama3 import model as llama
    from tunix.models.llama3 import params

    model = Model.open(ModelConfig(name=name))
    config = model.load_config()
    theta = config.rope_parameters["rope_theta"]
    # Tunix's Llama never passes its theta on, and would give another loss.
    llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=theta)
    shape = llama.ModelConfig(
        num_layers=config.num_hidden_layers,
        vocab_size=config.vocab_size,
        embed_dim=config.hidden_size,
        hidden_dim=config.intermediate_size,
        num_heads=config.num_attention_heads,
        head_dim=config.head_dim,
        num_kv_heads=config.num_key_value_heads,
        rope_theta=theta,
        norm_eps=config.rms_norm_eps,
        weight_tying=config.tie_word_embeddings,
    )
    folder = model.repository.file("model.safetensors").parent
    return params.create_model_from_safe_tensors(str(folder), shape, mesh, jnp.dtype(dtype))


def adapted(base: Any, adapter: Adapter) -> Any:
    import jax.numpy as jnp
    import qwix
    from flax import nnx

    provider = qwix.LoraProvider(module_path=".*_proj", rank=adapter.rank, alpha=adapter.alpha)
    model = qwix.apply_lora_to_model(base, provider, rngs=nnx.Rngs(0), **base.get_model_input())
    for path, variable in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        _, layer, block, projection, name = path
        block = {"attn": "self_attn"}.get(block, block)
        matrix = adapter.weights[f"model.layers.{layer}.{block}.{projection}"][name.endswith("b")]
        value = jnp.asarray(matrix.T.reshape(variable.shape))
        module = getattr(getattr(model.layers[layer], path[2]), projection)
        getattr(module, name).set_value(value)
    return model


def _padded(steps: Sequence[Sequence[Any]], *, left: bool = False) -> list[np.ndarray]:
    width = max(len(row) for rows in steps for row in rows)
    return [
        np.stack([np.pad(row, (0, width - len(row))[:: -1 if left else 1]) for row in rows])
        for rows in steps
    ]


def _sft_batches(work: Work) -> list[dict[str, Any]]:
    runs = [[one.sequences[0] for one in examples] for examples in work.batches()]
    ids = _padded([[run.ids for run in step] for step in runs])
    learned = _padded([[run.learned for run in step] for step in runs])
    lines, length = ids[0].shape
    same = {
        "positions": np.tile(np.arange(length), (lines, 1)),
        "attention_mask": np.tile(np.tri(length, dtype=bool), (lines, 1, 1)),
    }
    return [{"input_tokens": a, "input_mask": b, **same} for a, b in zip(ids, learned, strict=True)]


def _dpo_batches(work: Work) -> list[dict[str, Any]]:
    steps = work.batches()

    def part(side: int, *, is_answer: bool) -> list[list[np.ndarray]]:
        runs = ([one.sequences[side] for one in step] for step in steps)
        return [[run.ids[run.learned == is_answer] for run in step] for step in runs]

    def with_masks(ids: list[list[np.ndarray]], *, left: bool) -> list[tuple[np.ndarray, ...]]:
        ones = [[np.ones_like(row) for row in rows] for rows in ids]
        return list(zip(_padded(ids, left=left), _padded(ones, left=left), strict=True))

    prompts = with_masks(part(0, is_answer=False), left=True)
    # Both answers have to have one width.
    answers = with_masks(part(0, is_answer=True) + part(1, is_answer=True), left=False)
    names = [f"{x}_{y}" for x in ("prompt", "chosen", "rejected") for y in ("ids", "mask")]
    return [
        dict(zip(names, (*prompt, *answers[step], *answers[len(steps) + step]), strict=True))
        for step, prompt in enumerate(prompts)
    ]
