import json
from pathlib import Path

import pytest

from remotetune import TuningConfig, errors
from remotetune.recipes.distributed import mesh
from remotetune.recipes.distributed.hardware import Hardware
from remotetune.recipes.engines.dimensions import dimensions_of
from remotetune.recipes.models.model_info import Model
from tests.recipes.families import published
from tests.tiny import LLAMA_8B

GIB = 2**30
SMOLLM2 = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def meshes(engine, shape, hosts, chips, quantize="none", **settings):
    Path("config.json").write_text(json.dumps(shape))
    config = TuningConfig(model={"name": Path.cwd(), "quantize": quantize}, **settings)
    return mesh.Meshes(
        engine, Model.open(config.model), config, Hardware(hosts, chips), dimensions_of
    )


@pytest.mark.parametrize(
    ("shape", "hosts", "chips", "gib", "settings", "expected"),
    [
        (SMOLLM2, 1, 8, 16, {}, (8, 1, 1)),
        (LLAMA_8B, 1, 8, 80, {}, (8, 1, 1)),
        (LLAMA_8B, 1, 8, 24, {}, (4, 2, 1)),
        (LLAMA_8B, 1, 8, 24, {"quantize": "nf4"}, (8, 1, 1)),
        (LLAMA_8B, 2, 4, 80, {"lora": {"rank": 0}}, (1, 8, 1)),
        # More devices than a step has rows.
        (LLAMA_8B, 4, 4, 80, {}, (8, 1, 2)),
        (LLAMA_8B, 1, 8, 40, {"mesh": {"tp": 2}}, (4, 1, 2)),
        (LLAMA_8B, 1, 8, 80, {"mesh": {"dp": 2}}, (2, 4, 1)),
        (LLAMA_8B, 1, 8, 80, {"mesh": {"dp": 2, "fsdp": 1}}, (2, 1, 1)),
    ],
)
def test_the_least_split_mesh_that_fits_is_chosen(
    engine, shape, hosts, chips, gib, settings, expected
):
    found = meshes(engine, shape, hosts, chips, **settings)
    assert found.choose("bfloat16", gib * GIB) == (*expected, 1)


def test_any_number_of_devices_is_used_whole(engine):
    for chips in range(1, 17):
        found = meshes(engine, LLAMA_8B, 1, chips)
        sizes = found.choose("bfloat16", 24 * GIB)
        assert sizes.devices == chips
        # JAX can split only by a number that divides the weights.
        can_split = chips > 1 and (engine == "torch" or chips % 2 == 0 or chips == 7)
        assert (found.held_bytes(sizes, "bfloat16") < 8 * GIB) == can_split, chips


def test_the_planned_bytes_are_the_models(engine):
    planned = meshes(engine, LLAMA_8B, 1, 1).held_bytes(mesh.MeshSizes(), "bfloat16")
    assert planned == 2 * 8_030_261_248


def test_heads_are_split_only_if_those_of_every_layer_divide():
    """Its sliding layers have 8 heads of keys, and its global ones 2."""
    model = meshes("jax", published.CONFIGS["gemma-4-26B-A4B"], 1, 8).model
    assert [mesh.splits_heads(model, tp) for tp in (2, 4, 8)] == [True, False, False]


def test_int8_that_does_not_fit_goes_into_stages():
    found = meshes("torch", LLAMA_8B, 1, 4, "int8")
    assert found.choose("bfloat16", 24 * GIB) == (2, 1, 1, 2)


@pytest.mark.parametrize(
    ("engine", "shape", "chips", "settings", "message"),
    [
        ("jax", SMOLLM2, 5, {"mesh": {"tp": 5}}, r"MLP, 1536(?s:.*)5 device\(s\): dp=5; fsdp=5$"),
        ("jax", SMOLLM2, 4, {"mesh": {"pp": 2}}, "engine='torch'"),
        ("torch", SMOLLM2, 3, {"mesh": {"dp": 2}}, "dp=2 does not fit 3 device"),
        ("torch", SMOLLM2, 32, {"mesh": {"pp": 32}}, "only 30 layers"),
        ("torch", LLAMA_8B, 2, {"mesh": {"tp": 2}, "quantize": "nf4"}, "dp=2; fsdp=2; pp=2$"),
        ("torch", LLAMA_8B, 2, {"mesh": {"fsdp": 2}, "quantize": "int8"}, "dp=2; pp=2$"),
        ("torch", {"model_type": "gpt2"}, 2, {"mesh": {"pp": 2}}, r"not gpt2(?s:.*)dp=2; fsdp=2$"),
        (
            "torch",
            LLAMA_8B,
            2,
            {"mesh": {"tp": 2}, "train": {"optimizer": "adafactor"}},
            "adafactor cannot train weights that are split",
        ),
    ],
)
def test_a_mesh_that_cannot_work_is_refused_with_those_that_can(
    engine, shape, chips, settings, message
):
    with pytest.raises(errors.ConfigError, match=message):
        meshes(engine, shape, 1, chips, **settings).possible()
