import json
import re
import shutil
import tracemalloc
from pathlib import Path

import bitsandbytes
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

from remotetune import errors, recipes
from remotetune.recipes.models import sharded_weights
from tests import oracles, programs, tiny

IDS = np.random.default_rng(0).integers(4, 400, (2, 30)).tolist()
OLD = {"old/model.safetensors": "old", "old/config.json": "{}"}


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


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_4", "olora"])
def test_an_adapter_whose_start_rewrites_the_model_is_refused(checkpoint, start):
    oracles.train_adapter(checkpoint("llama"), "peft", tiny.ORDERS[:1], init_lora_weights=start)
    with pytest.raises(errors.ModelError, match=f"(?s){start}.*merge_and_unload"):
        recipes.merge(checkpoint("llama"), "peft", "merged")


def test_a_rank_and_alpha_that_are_left_out_are_pefts_and_have_to_fit(checkpoint):
    folder, path = checkpoint("llama"), Path("peft/adapter_config.json")
    oracles.train_adapter(folder, "peft", tiny.ORDERS[:1], r=8)
    config = {k: v for k, v in json.loads(path.read_text()).items() if k not in ("r", "lora_alpha")}
    path.write_text(json.dumps(config))
    expected = oracles.logits(peft.PeftModel.from_pretrained(oracles.load(folder), "peft"), IDS)
    merged = oracles.load(recipes.merge(folder, "peft", "merged"))
    np.testing.assert_allclose(oracles.logits(merged, IDS), expected, atol=1e-4, rtol=0)
    path.write_text(json.dumps(config | {"r": 4}))
    with pytest.raises(errors.ModelError, match="gives the rank 4, and its weights have"):
        recipes.merge(folder, "peft", "other")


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
    monkeypatch.setattr(sharded_weights, "SHARD_BYTES", 2**21)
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
    programs.write({"notes/train.bin": "mine", "file": "", **OLD})
    shutil.copytree("old", "project")
    programs.write({"project/notes/mine.txt": "mine"})
    for output, overwrite, message in [
        ("old", False, "overwrite=True"),
        ("notes", True, "not just an earlier model"),
        ("project", True, "not just an earlier model"),
        ("file", True, "is a file"),
        *((name, True, "holds the model or the adapter") for name in ("base", "peft", ".")),
    ]:
        with pytest.raises(errors.OutputError, match=message):
            recipes.merge(base, "peft", output, overwrite=overwrite)
    with pytest.raises(errors.OutputError, match="holds the model or the adapter"):
        recipes.merge(base, shutil.make_archive("old/a", "gztar", "peft"), "old", overwrite=True)
    assert Path("old/model.safetensors").read_text() == "old"
    assert oracles.load(recipes.merge(base, "peft", "old", overwrite=True)).config.vocab_size == 448
    assert not list(Path().glob(".*"))


def test_a_failed_merge_leaves_the_old_folder_and_nothing_else(adapted, checkpoint):
    programs.write(OLD)
    with pytest.raises(errors.ModelError, match="does not fit"):
        recipes.merge(checkpoint("qwen3"), "peft", "old", overwrite=True)
    assert sorted(map(str, Path().iterdir())) == ["old", "peft"]
    assert Path("old/model.safetensors").read_text() == "old"

    config = Path(shutil.copytree(adapted[0], "base"), "config.json")
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": {"a": 1}})
    )
    with pytest.raises(errors.ModelError, match="unquantized model"):
        recipes.merge("base", "peft", "new")


@pytest.mark.jax
@pytest.mark.parametrize("stored", ["head alone", "another head", "a copy"])
def test_a_head_that_the_config_calls_tied_is_dropped_only_if_it_is_a_copy(checkpoint, stored):
    path = Path(shutil.copytree(checkpoint("llama"), "base"), "model.safetensors")
    weights = safetensors.torch.load_file(path)
    table = weights["model.embed_tokens.weight"]
    weights["lm_head.weight"] = table.flip(0) if stored == "another head" else table.clone()
    if stored == "head alone":
        del weights["model.embed_tokens.weight"]
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    settings = {"name": "base", "add_tokens": [f"<{n}>" for n in range(9)], "dtype": "float32"}
    data = tiny.write_rows("a.jsonl", [{"prompt": "<8>", "completion": "<8>"}])
    result = recipes.sft(model=settings, data={"path": data, "eval": data}, samples=[], merge=True)
    merged = result.output / "merged"
    rows = [{"prompt": "<8>", "completion": "<8>"}]
    loss = oracles.loss(oracles.load(merged), oracles.tokenizer_of(merged), rows)
    assert loss.item() == pytest.approx(result.metrics["eval_loss"], abs=1e-4)
    on_jax = recipes.evaluate("base", data, adapter=result.output / "adapter", engine="jax")
    assert on_jax["eval_loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_the_tables_grow_with_a_tokenizer_whose_new_rows_were_not_trained(adapted):
    larger = tiny.tokenizer()
    larger.add_tokens([f"<{number}>" for number in range(12)])
    larger.save_pretrained("peft")
    logits = oracles.logits(oracles.load(recipes.merge(adapted[0], "peft", "merged")), IDS)
    assert logits.shape[-1] == 452
    np.testing.assert_allclose(logits[..., :448], oracles.logits(adapted[1], IDS), atol=1e-4)


@pytest.mark.parametrize("rank", [0, 4])
def test_a_saved_model_stops_at_the_end_token_that_it_was_taught(tune, checkpoint, rank):
    path = Path(shutil.copytree(checkpoint("llama"), "base"), "generation_config.json")
    path.write_text(json.dumps({"eos_token_id": 3}))
    result = tune(model={"name": "base"}, lora={"rank": rank}, merge=True)
    saved = oracles.load(result.output / ("merged" if rank else "model"))
    assert saved.generation_config.eos_token_id == [2, 3]


def test_a_run_refuses_a_merge_early_and_one_that_fails_costs_no_training(
    tune, checkpoint, monkeypatch, capsys
):
    weights = Path(shutil.copytree(checkpoint("llama"), "base"), "model.safetensors")
    weights.rename("base/pytorch_model.bin")
    with pytest.raises(errors.ModelError, match="without merge"):
        tune(model={"name": "base"}, merge=True, output="run")
    assert not Path("run").exists()

    with monkeypatch.context() as patched:
        patched.setattr(
            "remotetune.recipes.models.export.write_shards",
            lambda *_: Path("/dev/full").write_text("x"),
        )
        with pytest.raises(errors.OutputError, match="adapter is kept, but the merge failed"):
            tune(merge=True, output="run")
    result = tune(merge=True, output="run")
    assert "Nothing is trained again" in capsys.readouterr().err
    expected = oracles.logits(oracles.load(checkpoint("llama"), result.adapter), IDS)
    np.testing.assert_allclose(oracles.logits(oracles.load("run/merged"), IDS), expected, atol=1e-4)
