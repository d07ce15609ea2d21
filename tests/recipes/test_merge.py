import json
import re
import shutil
import tracemalloc
from pathlib import Path

import bitsandbytes
import numpy as np
import pytest
import torch
import transformers

from remotetune import errors, recipes
from remotetune.recipes import shards
from tests import oracles, programs, tiny

IDS = np.random.default_rng(0).integers(4, 400, (2, 30)).tolist()


@pytest.fixture
def adapted(checkpoint):
    return checkpoint("llama"), oracles.train_adapter(checkpoint("llama"), "peft", tiny.ORDERS[:2])


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("llama", {}),
        ("qwen3", {"use_rslora": True}),
        ("gpt2", {}),
        ("gemma3", {"target_modules": r".*language_model.*_proj"}),
        ("mixtral", {"target_modules": ["q_proj", "o_proj"]}),
    ],
)
def test_plain_transformers_gives_the_adapters_logits(checkpoint, name, lora):
    expected = oracles.logits(
        oracles.train_adapter(checkpoint(name), "peft", tiny.ORDERS[:2], **lora), IDS
    )
    assert np.abs(expected - oracles.logits(oracles.load(checkpoint(name)), IDS)).max() > 0.1
    merged = recipes.merge(checkpoint(name), "peft", "merged")
    np.testing.assert_allclose(
        oracles.logits(oracles.load(merged), IDS), expected, atol=1e-4, rtol=0
    )
    assert len(oracles.tokenizer_of(merged)) == 440
    assert (merged / "generation_config.json").exists()


def test_a_bfloat16_base_loses_nothing_in_float32_and_reports_its_drift_otherwise(
    checkpoint, capsys
):
    oracles.load(checkpoint("llama")).bfloat16().save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    adapted = oracles.train_adapter("base", "peft", tiny.ORDERS[:2])
    wide = transformers.AutoModelForCausalLM.from_pretrained(recipes.merge("base", "peft", "wide"))
    np.testing.assert_allclose(oracles.logits(wide, IDS), oracles.logits(adapted, IDS), atol=1e-4)
    assert "Drift" not in capsys.readouterr().err

    folder = recipes.merge("base", "peft", "narrow", dtype="bfloat16")
    assert transformers.AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16
    base, exact, narrow = (
        torch.nn.utils.parameters_to_vector(oracles.load(name).parameters()).detach()
        for name in ("base", "wide", "narrow")
    )
    reported = float(re.search(r"by ([\d.]+)% of the adapter", capsys.readouterr().err)[1])
    assert reported == pytest.approx(
        100 * float((narrow - exact).norm() / (exact - base).norm()), abs=0.06
    )


def test_a_qlora_adapter_goes_into_the_unquantised_weights_and_says_so(tune, checkpoint, capsys):
    result = tune("qwen2", model={"quantize": "nf4"}, lora={"targets": "q_proj"}, merge=True)
    expected = oracles.logits(oracles.load(checkpoint("qwen2"), result.adapter), IDS)
    merged = oracles.load(result.output / "merged")
    np.testing.assert_allclose(oracles.logits(merged, IDS), expected, atol=1e-4, rtol=0)
    layers = oracles.load(checkpoint("qwen2")).model.layers
    weight = torch.cat([layer.self_attn.q_proj.weight.data for layer in layers])
    bnb = bitsandbytes.functional
    error = bnb.dequantize_4bit(*bnb.quantize_4bit(weight, quant_type="nf4")) - weight
    reported = float(re.search(r"nf4 weights.* differ by ([\d.]+)%", capsys.readouterr().err)[1])
    assert reported == pytest.approx(100 * float(error.norm() / weight.norm()), abs=0.06)


def test_a_large_model_is_never_in_memory_whole(monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 16}
    config = transformers.LlamaConfig(**tiny.CONFIGS["llama"] | sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    adapted = oracles.train_adapter("base", "peft", tiny.ORDERS[:1])
    monkeypatch.setattr(shards, "SHARD_BYTES", 2**21)
    tracemalloc.start()
    merged = recipes.merge("base", "peft", "merged")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("base/model.safetensors").stat().st_size / 3
    assert len(list(merged.glob("model-*.safetensors"))) > 10
    ours = oracles.logits(oracles.load(merged), IDS)
    np.testing.assert_allclose(ours, oracles.logits(adapted, IDS), atol=1e-4, rtol=0)


def test_nothing_is_overwritten_unasked_and_an_input_never(adapted):
    base = shutil.copytree(adapted[0], "base")
    programs.write({"notes/mine.txt": "mine", "old/model.safetensors": "old", "file": ""})
    for output, overwrite, message in [
        ("old", False, "overwrite=True"),
        ("notes", True, "not just an earlier model"),
        ("file", True, "is a file"),
        *((name, True, "holds the model or the adapter") for name in ("base", "peft", ".")),
    ]:
        with pytest.raises(errors.OutputError, match=message):
            recipes.merge(base, "peft", output, overwrite=overwrite)
    assert Path("old/model.safetensors").read_text() == "old"
    assert oracles.load(recipes.merge(base, "peft", "old", overwrite=True)).config.vocab_size == 448
    assert not list(Path().glob(".*"))


def test_a_failed_merge_leaves_the_old_folder_and_nothing_else(adapted, checkpoint):
    programs.write({"old/model.safetensors": "old"})
    with pytest.raises(errors.ModelError, match="does not fit"):
        recipes.merge(checkpoint("qwen3"), "peft", "old", overwrite=True)
    assert sorted(map(str, Path().iterdir())) == ["old", "peft"]
    assert Path("old/model.safetensors").read_text() == "old"

    config = Path(shutil.copytree(adapted[0], "base"), "config.json")
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": {"a": 1}})
    )
    with pytest.raises(errors.ModelError, match="unquantised model"):
        recipes.merge("base", "peft", "new")
