"""Checkpoints that are published quantized train."""

import pytest

from remotetune import recipes
from tests import oracles, quantized, tiny

TRAIN = {"steps": 3, "batch_size": 2, "learning_rate": 3e-3}
CASES = {
    "fp8": ("qwen3_moe", quantized.fp8),
    "fp8-by-tensor": ("mistral3", lambda *folders: quantized.fp8(*folders, block=None)),
    "mxfp4": ("gpt_oss", quantized.mxfp4),
}


def eval_loss(model, result):
    adapted = oracles.peft.PeftModel.from_pretrained(model, result.adapter)
    return oracles.loss(adapted, oracles.tokenizer_of(result.adapter), tiny.ORDERS[20:24]).item()


@pytest.mark.parametrize("case", CASES)
def test_fp8_and_mxfp4_train_as_transformers_dequantizes_them(tune, checkpoint, engine, case):
    name, make = CASES[case]
    folder = make(checkpoint(name), "published")
    result = tune(engine=engine, model={"name": folder}, train=TRAIN)
    expected = eval_loss(quantized.dequantized(folder), result)
    assert result.metrics["eval_loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("case", ["fp8", "mxfp4"])
def test_they_take_nf4_as_a_plain_model_does(tune, checkpoint, case):
    name, make = CASES[case]
    folder = make(checkpoint(name), "published")
    plain = oracles.load(checkpoint(name))
    plain.load_state_dict(quantized.dequantized(folder).state_dict())
    plain.save_pretrained("plain")
    tiny.tokenizer().save_pretrained("plain")
    found, expected = (
        tune(engine="torch", model={"name": x, "quantize": "nf4"}, train=TRAIN).metrics
        for x in (folder, "./plain")
    )
    assert found["eval_loss"] == expected["eval_loss"]
    assert found["weight_bytes"] == expected["weight_bytes"]


def test_one_becomes_a_classifier(tune, checkpoint):
    folder = quantized.fp8(checkpoint("mistral"), "published")
    result = tune(task="classify", engine="torch", model={"name": folder}, train=TRAIN)
    [prediction] = recipes.predict({}, ["Hi"], adapter=result.adapter, engine="torch")
    assert set(prediction.probabilities) == {row["label"] for row in tiny.LABELLED[:24]}


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_bitsandbytes_trains_as_it_is(tune, checkpoint, quantize):
    folder = quantized.bitsandbytes(checkpoint("qwen3_5"), "published")
    result = tune(engine="torch", model={"name": folder, "quantize": quantize}, train=TRAIN)
    assert result.metrics["eval_loss_before"] - result.metrics["eval_loss"] > 0.05
    model = oracles.load(folder)
    # Where a CPU has it, this path of bitsandbytes fails on a module with few outputs.
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    expected = eval_loss(model, result)
    assert result.metrics["eval_loss"] == pytest.approx(expected, abs=1e-4)
