"""What is trained besides plain LoRA, and how: every weight, new tokens, optimizers, float16."""

import gzip
import itertools
import json
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

from remotetune import errors, recipes
from remotetune.recipes.engines.torch.engine import TorchEngine
from remotetune.recipes.training import gradient
from tests import oracles, tiny
from tests.recipes.curves import assert_same_curve, column

HELD_OUT = tiny.ORDERS[20:24]
PLAIN = {"batch_size": 3, "schedule": "constant", "warmup": 0, "max_grad_norm": 0}
ORACLES = {
    "adamw": lambda groups: torch.optim.AdamW(groups, 1e-3),
    "sgd": lambda groups: torch.optim.SGD(groups, 1e-3),
    "adafactor": lambda groups: transformers.Adafactor(
        groups, 1e-3, scale_parameter=False, relative_step=False
    ),
}


@pytest.mark.parametrize(
    ("name", "optimizer"), [("gemma3", "adamw"), ("llama-biased", "sgd"), ("qwen3", "adafactor")]
)
def test_full_tuning_is_a_plain_loop_with_no_decay_on_norms_and_biases(
    tune, checkpoint, engine, name, optimizer
):
    model, tokenizer = oracles.load(checkpoint(name)), oracles.tokenizer_of(checkpoint(name))
    spared = {key: "norm" in key or "bias" in key for key, _ in model.named_parameters()}
    stepper = ORACLES[optimizer](
        [
            {
                "params": [p for k, p in model.named_parameters() if spared[k] == s],
                "weight_decay": decay,
            }
            for s, decay in ((True, 0), (False, 20))
        ]
    )
    losses = []
    for start in range(0, 12, 3):
        loss = oracles.loss(model, tokenizer, tiny.ORDERS[start : start + 3])
        loss.backward()
        stepper.step()
        stepper.zero_grad()
        losses.append(loss.item())

    train = {"steps": 4, "learning_rate": 1e-3, "weight_decay": 20, "optimizer": optimizer}
    result = tune(
        name, engine=engine, lora={"rank": 0}, data={"shuffle": False}, train=PLAIN | train
    )
    np.testing.assert_allclose(column(result), losses, atol=1e-4, rtol=0)
    assert result.adapter == result.output / "model"
    saved = oracles.loss(
        oracles.load(result.adapter), oracles.tokenizer_of(result.adapter), HELD_OUT
    )
    expected = oracles.loss(model, tokenizer, HELD_OUT).item()
    assert [saved.item(), result.metrics["eval_loss"]] == pytest.approx([expected] * 2, abs=1e-4)
    assert json.loads((result.adapter / "generation_config.json").read_text())["eos_token_id"] == 2
    again = recipes.evaluate(checkpoint(name), "eval.jsonl", adapter=result.adapter)
    assert again["eval_loss"] == pytest.approx(expected, abs=1e-4)


# The first eight fill the table's spare rows.
NEW = [f"<new{number}>" for number in range(10)]
WITH_NEW = [
    {"prompt": f"<new1> {row['prompt']}", "completion": f"<new9>{row['completion']}"}
    for row in tiny.ORDERS[:6]
]


@pytest.mark.parametrize("name", ["llama", "gemma3_text-unusual"], ids=["tied", "untied"])
@pytest.mark.jax
def test_new_tokens_are_trained_saved_merged_and_continued(tune, checkpoint, name):
    data = dict.fromkeys(("path", "eval"), tiny.write_rows("new.jsonl", WITH_NEW))
    settings = {"data": data, "train": {"steps": 4, "learning_rate": 5e-3}}
    separate = tiny.tokenizer()
    separate.add_tokens(NEW)
    separate.save_pretrained("separate")
    first = tune(name, engine="torch", model={"tokenizer": "separate"}, **settings)
    result = tune(name, engine="jax", model={"add_tokens": NEW}, **settings)
    assert_same_curve(first, result, 1e-3)

    tokenizer = oracles.tokenizer_of(result.adapter)
    assert tokenizer.encode("<new9>", add_special_tokens=False) == [tiny.VOCABULARY + 1]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(result.adapter)
    expected = oracles.loss(model, tokenizer, WITH_NEW).item()
    assert result.metrics["eval_loss"] == pytest.approx(expected, abs=1e-4)

    merged = oracles.load(recipes.merge(checkpoint(name), result.adapter, "merged"))
    assert oracles.loss(merged, tokenizer, WITH_NEW).item() == pytest.approx(expected, abs=1e-4)
    old, new = (
        m.get_input_embeddings().weight.data for m in (oracles.load(checkpoint(name)), merged)
    )
    assert torch.equal(old[:440], new[:440])
    assert (new[441] - old[441]).abs().max() > 1e-3
    assert (new[449] - old.mean(0)).abs().max() > 1e-3

    model.save_pretrained("by-peft", save_embedding_layers=False)
    child = tune(name, model={"adapter": "by-peft", "tokenizer": "separate"}, **settings)
    assert child.metrics["eval_loss_before"] == pytest.approx(expected, abs=1e-4)


def test_full_tuning_grows_the_tables_and_keeps_float32_weights_in_bfloat16(tune, engine):
    data = dict.fromkeys(("path", "eval"), tiny.write_rows("new.jsonl", WITH_NEW))
    model = {"add_tokens": NEW, "dtype": "bfloat16"}
    result = tune(
        "qwen2",
        engine=engine,
        model=model,
        lora={"rank": 0},
        data=data,
        samples=["Hi"],
        sample_tokens=2,
    )
    saved = transformers.AutoModelForCausalLM.from_pretrained(result.adapter)
    tokenizer = oracles.tokenizer_of(result.adapter)
    assert saved.dtype == torch.float32
    assert saved.config.vocab_size == len(tokenizer) > tiny.VOCABULARY
    loss = oracles.loss(saved, tokenizer, WITH_NEW)
    assert result.metrics["eval_loss"] == pytest.approx(loss.item(), rel=1e-2)
    assert result.metrics["eval_loss"] < result.metrics["eval_loss_before"]


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize("optimizer", ["paged_adamw", "adamw_8bit", "paged_adamw_8bit"])
def test_the_forms_of_adamw_follow_it(tune, optimizer):
    train = {"steps": 5, "learning_rate": 1e-3, "save_every": 5}
    plain, other = (
        tune(lora={"rank": 0}, train=train | {"optimizer": name}) for name in ("adamw", optimizer)
    )
    assert_same_curve(plain, other, 0.02 if "8bit" in optimizer else 1e-4, keys=["loss"])
    optimizer_state = safetensors.numpy.load_file(
        other.output / "checkpoints/step-000005/optimizer.safetensors"
    )
    stored = optimizer_state["model.embed_tokens.weight.state1"].dtype
    assert stored == (np.uint8 if "8bit" in optimizer else np.float32)


def test_float16_scales_its_loss_and_loses_no_step_to_an_overflow(tune, engine, monkeypatch):
    monkeypatch.setattr(gradient, "LARGEST_LOSS_SCALE", 2.0**24)
    train = {"steps": 4, "batch_size": 2, "learning_rate": 1e-3}
    wide, narrow = tune(train=train), tune(engine=engine, model={"dtype": "float16"}, train=train)
    assert narrow.metrics["skipped_steps"] == 0
    assert all(2**8 < scale < 2**24 for scale in column(narrow, "loss_scale"))
    assert_same_curve(wide, narrow, 0.02)


def test_a_skipped_float16_step_leaves_the_scale_as_it_was(tune, monkeypatch):
    calls = itertools.count(1)

    def norm(self, real=TorchEngine.gradient_norm):
        return np.nan if 1 < next(calls) <= 8 else real(self)  # The second step's seven tries.

    monkeypatch.setattr(TorchEngine, "gradient_norm", norm)
    monkeypatch.setattr(gradient, "LARGEST_LOSS_SCALE", 64.0)
    result = tune(model={"dtype": "float16"}, train={"steps": 3, "batch_size": 1})
    assert column(result, "loss_scale") == [64, 1, 64]


def test_without_scaling_a_small_float16_gradient_would_vanish(tune, monkeypatch):
    def norm(dtype):
        result = tune(task="dpo", model={"dtype": dtype}, dpo={"beta": 1e-7}, train={"steps": 1})
        return column(result, "grad_norm")[0]

    exact = norm("float32")
    assert norm("float16") == pytest.approx(exact, rel=0.02)
    monkeypatch.setattr(gradient, "LARGEST_LOSS_SCALE", 1.0)
    assert norm("float16") < exact / 2


@pytest.mark.parametrize("device", ["mps", "xpu", "qaic"])
def test_a_device_that_is_not_there_is_refused_by_name(tune, device):
    with pytest.raises(errors.ConfigError, match=f"cannot use the device '{device}'"):
        tune(device=device)


@pytest.mark.parametrize("model", [{"quantize": "nf4"}, {"adapter": "a"}])
def test_full_tuning_refuses_what_it_cannot_train(tune, model):
    with pytest.raises(errors.ConfigError, match=r"^lora\.rank=0 trains every weight"):
        tune(lora={"rank": 0}, model=model)


def test_the_chosen_steps_are_traced(tune, engine):
    train = {"steps": 3, "batch_size": 2, "profile_steps": "2-3", "deterministic": True}
    traces = tune(engine=engine, train=train).output / "profile"
    assert sorted(path.name for path in traces.iterdir()) == ["step-2", "step-3"]
    [trace] = Path(traces, "step-3").rglob("trace.json.gz" if engine == "torch" else "perfetto*")
    names = {
        event.get("name", "")
        for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }
    assert any(("aten::mm" if engine == "torch" else "_add_gradient") in name for name in names)
