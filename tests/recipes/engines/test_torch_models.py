import json

import numpy as np
import pytest

from remotetune import recipes
from tests import oracles, tiny
from tests.recipes.engines import harness
from tests.recipes.engines.test_gradients import step

PACKED = [
    "gemma2",
    "gemma3",
    "gemma3_text",
    "mistral",
    "mixtral",
    "cohere",
    "granite",
    "gpt2",
    "qwen2-sliding",
]
# A window counted in indices, ALiBi, and recurrent or convolutional layers.
PADDED = ["gpt_neo", "bloom", "mamba", "lfm2", "falcon_h1"]


@pytest.mark.parametrize("name", PACKED + PADDED)
def test_any_causal_model_trains_and_peft_reproduces_its_loss(checkpoint, name, capsys):
    folder, held_out = checkpoint(name), tiny.ORDERS[8:14]
    result = recipes.sft(
        model={"name": folder, "dtype": "float32"},
        data={
            "path": tiny.write_rows("a.jsonl", tiny.ORDERS[:8]),
            "eval": tiny.write_rows("b.jsonl", held_out),
        },
        engine="torch",
        train={"steps": 3, "learning_rate": 3e-3},
        sample_tokens=3,
    )
    expected = oracles.loss(
        oracles.load(folder, result.adapter), oracles.tokenizer_of(result.adapter), held_out
    )
    assert result.metrics["eval_loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert result.metrics["eval_loss"] < result.metrics["eval_loss_before"]

    said = capsys.readouterr().err
    packing = json.loads((result.output / "config.json").read_text())["data"]["packing"]
    assert (packing, "padded instead" in said) == (
        ("none", True) if name in PADDED else ("tree", False)
    )
    assert ("cannot be applied in chunks" in said) == (name == "falcon_h1")
    assert ("no chat template" in said) == (name == "gpt2")


@pytest.mark.parametrize("name", ["gemma3_text", "mixtral", "gpt_neo", "mamba", "lfm2"])
def test_rounding_neither_hides_a_leak_nor_passes_for_one(checkpoint, name):
    loaded = harness.load("torch", checkpoint(name), dtype="bfloat16")
    assert loaded.can_pack(512, 100) == (name in PACKED)


def test_checkpointing_leaves_a_layers_own_dropout_off(checkpoint, monkeypatch):
    sizes = {"hidden_size": 64, "ffn_dim": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = {"vocab_size": tiny.VOCABULARY, "dropout": 0.5, **sizes}
    monkeypatch.setitem(tiny.CONFIGS, "opt-dropout", config)
    folder = checkpoint("opt-dropout")
    rows = harness.examples(folder, tiny.ORDERS[:2])
    plain, checkpointed = (
        step(harness.load("torch", folder, lora={"rank": 0}, train=train), rows, "none", 2048)[1]
        for train in ({}, {"gradient_checkpointing": True})
    )
    np.testing.assert_allclose(checkpointed, plain, atol=1e-6, rtol=0)
