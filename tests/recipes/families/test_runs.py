"""Whole runs on today's families."""

import re

import numpy as np
import pytest
import torch

from remotetune.recipes.models.lora import Adapter
from tests import oracles, tiny
from tests.recipes.curves import assert_same_curve
from tests.recipes.families import matrix

pytestmark = pytest.mark.long

TRAIN = {"steps": 10, "batch_size": 4, "learning_rate": 2e-3}
SHORT = {"steps": 3, "batch_size": 2, "learning_rate": 3e-3, "save_every": 2}
PROMPTS = ["Two red mugs for Oslo, please.", "Hi"]


def eval_loss(model, result):
    return oracles.loss(model, oracles.tokenizer_of(result.adapter), tiny.ORDERS[20:24]).item()


def greedy(model, tokenizer, prompt):
    ids = oracles.prompt_ids(tokenizer, prompt)
    for _ in range(4):
        ids.append(int(oracles.logits(model, [ids])[0, -1].argmax()))
    answer = [*ids[-4:], tokenizer.eos_token_id]
    return tokenizer.decode(answer[: answer.index(answer[-1])], skip_special_tokens=True)


@pytest.mark.parametrize("name", matrix.models(matrix.USUAL + matrix.OTHERS[3:4]))
def test_plain_peft_and_the_merged_model_give_a_runs_loss_and_answers(
    tune, checkpoint, engine, name, capsys
):
    result = tune(name, engine=engine, train=SHORT, merge=True, samples=PROMPTS, sample_tokens=4)
    assert "padded instead" not in capsys.readouterr().err
    assert result.metrics["eval_loss_before"] - result.metrics["eval_loss"] > 0.05
    model = oracles.load(checkpoint(name), result.adapter)
    assert eval_loss(model, result) == pytest.approx(result.metrics["eval_loss"], abs=1e-4)
    merged = eval_loss(oracles.load(result.output / "merged"), result)
    assert merged == pytest.approx(result.metrics["eval_loss"], abs=1e-4)
    expected = [greedy(model, oracles.tokenizer_of(result.adapter), x).strip() for x in PROMPTS]
    assert [sample.after.strip() for sample in result.samples] == expected

    adapter = Adapter.load(str(result.adapter))
    assert bool(adapter.experts) == matrix.has_experts(name)
    assert all(b.any() for _, b in adapter.weights.values())
    assert [x for x in adapter.weights if "router" in x or x.endswith("expert_gate")] == []


@pytest.mark.jax
@pytest.mark.parametrize("name", matrix.models(matrix.USUAL))
def test_the_engines_give_one_curve(tune, name):
    curves = (tune(name, engine=engine, train=TRAIN) for engine in ("torch", "jax"))
    assert_same_curve(*curves, 1e-3, keys=["loss"])


@pytest.mark.jax
@pytest.mark.parametrize("name", matrix.models(["qwen3_5_moe_text"]))
def test_the_engines_give_one_curve_for_dpo_on_nf4(tune, name):
    settings = {"task": "dpo", "model": {"quantize": "nf4"}, "train": TRAIN | {"batch_size": 2}}
    curves = [tune(name, engine=engine, **settings) for engine in ("torch", "jax")]
    assert curves[0].history[0]["loss"] == pytest.approx(np.log(2))
    assert_same_curve(*curves, 1e-3, keys=["loss"])


@pytest.mark.parametrize("name", matrix.models(["gemma4_text-experts", "gpt_oss"]))
def test_nf4_rounds_experts_and_linear_modules_but_no_router(tune, checkpoint, engine, name):
    import bitsandbytes.functional as bnb

    result = tune(name, engine=engine, model={"quantize": "nf4"}, train=SHORT)
    model = oracles.load(checkpoint(name))
    is_kept = re.compile(r"embed_tokens|router|\.gate\.|expert_gate|bias").search
    for key, weight in model.get_decoder().named_parameters():
        if weight.ndim > 1 and "conv1d" not in key and not is_kept(key):
            is_transposed = name == "gpt_oss" and weight.ndim == 3
            stack = weight.data.mT if is_transposed else weight.data.view(-1, *weight.shape[-2:])
            for values in stack:
                packed = bnb.quantize_4bit(values.contiguous(), blocksize=64, quant_type="nf4")
                values.copy_(bnb.dequantize_4bit(*packed))
    adapted = oracles.peft.PeftModel.from_pretrained(model, result.adapter)
    assert eval_loss(adapted, result) == pytest.approx(result.metrics["eval_loss"], abs=1e-5)
    plain = eval_loss(oracles.load(checkpoint(name), result.adapter), result)
    assert abs(plain - result.metrics["eval_loss"]) > 1e-4


@pytest.mark.parametrize("name", matrix.models(["qwen3_5_moe_text"]))
def test_a_resumed_run_ends_with_the_same_bytes(tune, interrupt, engine, name, capsys):
    settings = {"engine": engine, "train": SHORT, "lora": {"dropout": 0.2}}
    whole = tune(name, **settings)
    interrupt(3, name, output="run", **settings)
    resumed = tune(name, output="run", **settings)
    assert "Resuming after step 2" in capsys.readouterr().err
    ours, theirs = (x.adapter / "adapter_model.safetensors" for x in (resumed, whole))
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize("name", matrix.models(["gemma4"]))
def test_new_tokens_are_trained_and_merged(tune, engine, name):
    added = ['"item"', *(f"<extra{number}>" for number in range(11))]
    result = tune(name, engine=engine, model={"add_tokens": added}, train=SHORT, merge=True)
    merged = eval_loss(oracles.load(result.output / "merged"), result)
    assert merged == pytest.approx(result.metrics["eval_loss"], abs=1e-4)


@pytest.mark.parametrize("name", matrix.models(["qwen3_5_moe"]))
def test_every_weight_is_trained_and_the_vision_tower_kept(tune, checkpoint, engine, name):
    result = tune(name, engine=engine, lora={"rank": 0}, train=SHORT | {"learning_rate": 1e-3})
    before, after = oracles.load(checkpoint(name)), oracles.load(result.adapter)
    assert eval_loss(after, result) == pytest.approx(result.metrics["eval_loss"], abs=1e-4)
    trained = {*before.get_decoder().parameters(), before.lm_head.weight}
    for (key, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        assert torch.equal(old, new) == (old not in trained), key
