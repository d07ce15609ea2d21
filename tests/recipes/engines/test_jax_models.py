import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from remotetune import errors, recipes
from remotetune.recipes.config.sections import DEFAULT_MODEL, ModelConfig
from remotetune.recipes.engines.jax.architecture import NO_WINDOW, Architecture
from remotetune.recipes.models.model_info import Model
from tests import oracles, programs, tiny
from tests.recipes.engines import harness

# Five times the tiny models' window.
IDS = np.random.default_rng(0).integers(4, tiny.VOCABULARY, (2, 40)).tolist()
FAMILIES = [name for name in tiny.CONFIGS if name.partition("-")[0] in tiny.families_with("jax")]


def edited(folder, **changes):
    shutil.copytree(folder, "edited")
    path = Path("edited/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return "./edited"


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_agree_with_transformers(checkpoint, name):
    ours = harness.jax_logits(harness.load("jax", checkpoint(name)), IDS)
    np.testing.assert_allclose(
        ours, oracles.logits(oracles.load(checkpoint(name)), IDS), atol=1e-4, rtol=0
    )


def test_a_head_that_the_config_wrongly_calls_tied_stays_apart(checkpoint):
    folder = edited(checkpoint("mistral3"), tie_word_embeddings=True)
    expected = oracles.logits(oracles.load(folder), IDS)
    ours = harness.jax_logits(harness.load("jax", folder), IDS)
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


def test_gemma_4s_heads_are_read_as_newer_transformers_saves_them(checkpoint):
    path = Path(edited(checkpoint("gemma4_unified_text")), "config.json")
    config = json.loads(path.read_text())
    keys = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    config["per_layer_config"] = {"1": {new: config.pop(old) for new, old in keys.items()}}
    path.write_text(json.dumps(config))
    expected = oracles.logits(oracles.load(checkpoint("gemma4_unified_text")), IDS)
    ours = harness.jax_logits(harness.load("jax", "./edited"), IDS)
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


def test_gpt_oss_clamps_its_experts_gates(checkpoint):
    model = oracles.load(checkpoint("gpt_oss"))
    model.model.layers[0].mlp.experts.gate_up_proj_bias.data *= 50
    model.save_pretrained(folder := edited(checkpoint("gpt_oss")))
    ours = harness.jax_logits(harness.load("jax", folder), IDS)
    np.testing.assert_allclose(ours, oracles.logits(model, IDS), atol=1e-4, rtol=0)


def test_logits_agree_with_transformers_on_the_real_model():
    ids = [oracles.prompt_ids(oracles.tokenizer_of(DEFAULT_MODEL), "Name three rivers of Europe.")]
    ours = harness.jax_logits(harness.load("jax", DEFAULT_MODEL), ids)
    np.testing.assert_allclose(
        ours, oracles.logits(oracles.load(DEFAULT_MODEL), ids), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("gemma3_text", {}),
        ("gemma3_text-unusual", {"target_modules": ["k_proj", "v_proj"]}),
        ("qwen2", {"use_rslora": True}),
        ("llama", {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]}),
    ],
)
def test_an_adapter_trained_by_peft_gives_the_same_logits(checkpoint, name, lora):
    expected = oracles.logits(
        oracles.train_adapter(checkpoint(name), "peft", tiny.ORDERS[:2], **lora), IDS
    )
    assert np.abs(expected - oracles.logits(oracles.load(checkpoint(name)), IDS)).max() > 0.1
    ours = harness.jax_logits(harness.load("jax", checkpoint(name), "peft"), IDS)
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("width", "mlp", "layers"), [(640, 2048, 18), (1152, 6912, 26)])
def test_small_gemma_shapes_are_read_from_an_old_style_config(width, mlp, layers):
    config = {
        "model_type": "gemma3_text",
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1_000_000,
        "rope_local_base_freq": 10_000,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
        "vocab_size": 262_144,
    }
    programs.write({"named-llama/config.json": json.dumps(config)})
    shape = Architecture.of(Model.open(ModelConfig(name="named-llama")), "float32")
    assert shape.windows[:7] == (512,) * 5 + (NO_WINDOW, 512)
    assert shape.ropes[0].frequencies[64] == pytest.approx(10_000**-0.5)
    assert shape.ropes[5].frequencies[64] == pytest.approx(1_000_000**-0.5)
    assert shape.shapes[f"model.layers.{layers - 1}.self_attn.k_proj"] == (width, 256)
    assert shape.shapes["model.layers.0.self_attn.q_proj"] == (width, 1024)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "granite"}, "granite"),
        ({"hidden_act": "relu"}, "relu"),
        ({"is_causal": False}, "not causal"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
            "dynamic",
        ),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized"),
    ],
)
def test_what_it_cannot_run_is_refused_with_a_pointer_to_torch(checkpoint, changes, named):
    with pytest.raises(errors.ModelError, match=rf"(?s){named}.*engine='torch'"):
        recipes.sample(edited(checkpoint("llama"), **changes), ["a"], engine="jax")


def test_torch_does_not_pack_rows_whose_attention_is_not_causal(checkpoint):
    assert not harness.load("torch", edited(checkpoint("llama"), is_causal=False)).can_pack(512, 99)


@pytest.mark.parametrize("width", [32, "wide"])
def test_a_config_that_does_not_describe_the_weights_is_refused(checkpoint, engine, width):
    with pytest.raises(errors.ModelError):
        harness.load(engine, edited(checkpoint("llama"), intermediate_size=width))


def test_missing_weights_are_refused_rather_than_made_up(checkpoint, engine):
    with pytest.raises(errors.ModelError, match=r"layers\.2\."):
        harness.load(engine, edited(checkpoint("llama"), num_hidden_layers=3))
