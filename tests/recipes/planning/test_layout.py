"""What a plan makes of a mesh, microbatch size, checkpointing and dtype that are left open."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from remotetune import plan
from remotetune.recipes.config.sections import ModelConfig
from remotetune.recipes.distributed.chip_speeds import family_named
from remotetune.recipes.models.model_info import Model
from tests import tiny

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
LLAMA_70B = tiny.LLAMA_8B | dict(zip(SIZES, (80, 8192, 28672, 64), strict=True))
GEMMA_27B = dict(zip(SIZES, (62, 5376, 21504, 32), strict=True)) | {
    "model_type": "gemma3_text",
    "num_key_value_heads": 16,
    "head_dim": 128,
    "sliding_window": 1024,
}


def folder_of(shape):
    if not Path("model").exists():
        tiny.tokenizer().save_pretrained("model")
    Path("model/config.json").write_text(json.dumps(shape | {"max_position_embeddings": 8192}))
    return "model"


def planned(shape, accelerator, length=2048, rows=8, quantize="none", **settings):
    """Of rows that share nothing. Each of these characters is a token."""
    draw = np.random.default_rng(0)
    texts = [{"text": "".join(draw.choice(list("~^|`"), length))} for _ in range(rows)]
    return plan(
        model={"name": folder_of(shape), "quantize": quantize},
        data={"path": texts, "eval": 0, "max_length": 2048},
        accelerator=accelerator,
        target="simulate",
        **settings,
    )


def choice(made):
    return made.micro_batch_tokens, made.gradient_checkpointing


@pytest.mark.parametrize(
    ("shape", "accelerator", "dtype"),
    [
        (tiny.LLAMA_8B, "t4", "float16"),
        (LLAMA_70B, "h100x8", "bfloat16"),
        (GEMMA_27B, "v5e-4", "bfloat16"),
    ],
)
def test_with_nf4_and_long_rows_no_further_flag_is_needed(shape, accelerator, dtype):
    made = planned(shape, accelerator, quantize="nf4")
    assert (made.fits, made.dtype, made.tokens) == (True, dtype, 8 * 2048)


def test_microbatches_grow_where_they_fit_and_the_steps_fill_them():
    assert choice(planned(tiny.LLAMA_8B, "h100", quantize="nf4")) == (8192, False)
    assert choice(planned(tiny.LLAMA_8B, "h100", 100, quantize="nf4")) == (2048, False)


def test_smaller_microbatches_come_before_checkpointing_unless_a_row_is_too_long():
    tokens, checkpointing = choice(planned(tiny.LLAMA_8B, "l4", 250, 32, train={"batch_size": 32}))
    assert tokens < 2048 and not checkpointing
    assert planned(tiny.LLAMA_8B, "l4").gradient_checkpointing


def test_a_setting_that_is_given_stays_and_the_other_makes_room():
    def made(**train):
        return planned(tiny.LLAMA_8B, "l4", 250, 32, train={"batch_size": 32, **train})

    assert choice(made(micro_batch_tokens=4096)) == (4096, True)
    tokens, checkpointing = choice(made(gradient_checkpointing=True))
    assert tokens >= 2048 and checkpointing
    assert made(micro_batch_tokens=4096, gradient_checkpointing=False).fits is False


def test_with_dropout_the_microbatches_are_the_same_on_a_small_and_a_large_gpu():
    settings = {"train": {"batch_size": 32}, "lora": {"dropout": 0.1}}
    found = [choice(planned(tiny.LLAMA_8B, gpu, 250, 32, **settings)) for gpu in ("l4", "h200")]
    assert found == [(2048, True), (2048, False)]


def test_a_small_batch_is_split_by_its_products_and_the_plan_names_a_larger_one():
    def made(size):
        shape = tiny.LLAMA_8B
        return planned(shape, "v6e-16", 500, 128, quantize="nf4", train={"batch_size": size})

    small, ample = made(4), made(128)
    assert small.mesh["tp"] == 4 and ample.mesh["dp"] == 16
    assert small.larger_batch_size == 128 and 0.2 < small.larger_batch_saving < 0.9
    assert any("--train.batch_size 128" in note for note in small.notes)
    assert ample.larger_batch_size is None


def test_products_are_not_split_over_links_that_cost_more_than_that_saves():
    """With one row, three of four chips are idle. An L40S has only PCIe."""
    settings = {"rows": 1, "engine": "jax", "train": {"batch_size": 1}}
    narrow = tiny.LLAMA_8B | {"hidden_size": 1024, "intermediate_size": 3584}
    found = [planned(narrow, gpus, **settings).mesh["tp"] for gpus in ("l40sx4", "a100x4")]
    assert found == [1, 4]


@pytest.mark.parametrize(
    ("shape", "capability", "accelerator", "dtype"),
    [
        (tiny.LLAMA_8B, (7, 5), "t4", "float16"),
        (GEMMA_27B, (7, 5), "t4", "float32"),
        (tiny.LLAMA_8B, (6, 0), "p100", "float32"),
        (GEMMA_27B, (8, 9), "l4", "bfloat16"),
    ],
)
def test_an_engine_takes_the_plans_dtype(
    engine, shape, capability, accelerator, dtype, monkeypatch
):
    assert planned(shape, accelerator, 10, engine=engine).dtype == dtype
    model = Model.open(ModelConfig(name="model"))
    if engine == "jax":
        from remotetune.recipes.engines.jax import devices

        gpu = SimpleNamespace(platform="gpu", compute_capability="{}.{}".format(*capability))
        monkeypatch.setattr("jax.local_devices", lambda: [gpu])
        assert devices.choose_dtype(model) == dtype
    else:
        from remotetune.recipes.engines.torch import devices

        monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: capability)
        monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda **_: capability >= (8, 0))
        assert devices.choose_dtype(model, SimpleNamespace(type="cuda")) == dtype


def test_a_hosts_devices_are_known_by_the_catalogues_names():
    names = {
        "Tesla T4": "t4",
        "NVIDIA L4": "l4",
        "NVIDIA L40S": "l40s",
        "NVIDIA A100-SXM4-40GB": "a100",
        "NVIDIA A100 80GB PCIe": "a100-80gb",
        "NVIDIA H100 80GB HBM3": "h100",
        "TPU v5 lite": "v5e",
        "TPU v5": "v5p",
        "TPU v6 lite": "v6e",
        "NVIDIA GeForce RTX 4090": "NVIDIA GeForce RTX 4090",
    }
    assert {name: family_named(name) for name in names} == names
