"""The card's code loads a run's result with transformers and PEFT alone."""

import functools

import pytest

from tests import oracles, quantized, tiny
from tests.recipes.models.test_notes import by_the_card

NEW_TOKENS = {"add_tokens": [f"<{number}>" for number in range(9)]}


@pytest.mark.parametrize(
    ("name", "model", "rank", "quantize"),
    [
        ("qwen3_5", {}, 4, None),
        ("gemma4", NEW_TOKENS, 4, None),
        ("mistral3", {}, 4, functools.partial(quantized.fp8, block=None)),
        ("mistral3", {}, 0, quantized.fp8),
        ("gpt_oss", {}, 4, quantized.mxfp4),
    ],
)
def test_the_cards_model_has_the_runs_eval_loss(tune, checkpoint, name, model, rank, quantize):
    model = model | ({"name": quantize(checkpoint(name), "base")} if quantize else {})
    train = {"steps": 2, "batch_size": 2, "learning_rate": 1e-2}
    result = tune(name, model=model, lora={"rank": rank}, train=train, engine="torch")

    found = by_the_card(result.adapter, "Hello", 1)

    loss = oracles.loss(found["model"], found["tokenizer"], tiny.ORDERS[20:24]).item()
    assert loss == pytest.approx(result.metrics["eval_loss"], abs=1e-3)
    assert abs(loss - result.metrics["eval_loss_before"]) > 0.01
