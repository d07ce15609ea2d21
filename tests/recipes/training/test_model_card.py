"""The card's code loads a run's result with transformers and PEFT alone."""

import functools
import subprocess
import sys
from pathlib import Path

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


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from remotetune import recipes
for task in ("sft", "classify"):
    settings = {"train": {"steps": 1}, "samples": [], "merge": True, "output": task}
    getattr(recipes, task)(model=sys.argv[1], data={"path": f"{task}.jsonl", "eval": 0}, **settings)
"""


def test_jax_writes_the_card_and_the_merge_without_torch(checkpoint):
    tiny.write_rows("sft.jsonl", tiny.ORDERS[:2])
    tiny.write_rows("classify.jsonl", tiny.LABELLED[:8])

    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, checkpoint("llama")], check=True)

    assert "AutoPeftModelForCausalLM" in Path("sft/adapter/README.md").read_text()
    assert oracles.load("classify/merged").config.architectures == [
        "LlamaForSequenceClassification"
    ]
