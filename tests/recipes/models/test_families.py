"""A model family is one record, in a file that no list names."""

import collections
import importlib
import pkgutil
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers

import remotetune
from remotetune import errors
from remotetune.recipes.data.packing import pack
from remotetune.recipes.models import families
from tests import oracles, tiny
from tests.recipes.engines import harness

MINISTRAL = """
from remotetune.recipes.models.families.base import Family, JaxSupport, llama_linears

FAMILIES = [
    Family(
        "ministral",
        linears=llama_linears,
        is_tied=False,
        supports_tp_pp=True,
        fused_prefix="Ministral",
        jax=JaxSupport("Ministral", options=("layer_types",)),
    )
]
"""
KNOWN = list(families.known_families().values())


@pytest.fixture
def ministral(checkpoint, monkeypatch):
    """A model of a family that is like Llama, and has no record."""
    config = tiny.CONFIGS["qwen2-sliding"] | {"head_dim": 16}
    monkeypatch.setitem(tiny.CONFIGS, "ministral", config)
    return checkpoint("ministral")


@pytest.fixture
def add_module(monkeypatch, tmp_path):
    """Puts a new file in a package, for this test alone."""
    added = []

    def add(package, name, source):
        (folder := tmp_path / name).mkdir()
        Path(folder, f"{name}.py").write_text(source)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
        added.append(f"{package.__name__}.{name}")
        families.known_families.cache_clear()

    yield add
    for name in added:
        sys.modules.pop(name, None)
    families.known_families.cache_clear()


def test_the_plan_takes_a_new_file(ministral, add_module):
    note = "The memory of a ministral model is a rough estimate."
    before = remotetune.plan(model=ministral, engine="torch")
    assert note in before.notes
    add_module(families, "ministral", MINISTRAL)
    after = remotetune.plan(model=ministral, engine="torch")
    assert note not in after.notes
    assert after.memory_parts["activations"] < before.memory_parts["activations"]


def test_the_mesh_takes_a_new_file(ministral, add_module):
    settings = {"engine": "torch", "accelerator": "l4x4", "mesh": {"tp": 2, "pp": 2}}
    with pytest.raises(errors.ConfigError, match="and not ministral"):
        remotetune.plan(model=ministral, **settings)
    add_module(families, "ministral", MINISTRAL)
    mesh = remotetune.plan(model=ministral, **settings).mesh
    assert mesh == {"dp": 1, "fsdp": 1, "tp": 2, "pp": 2}


def test_the_fused_passes_take_a_new_file(ministral, add_module):
    def run():
        engine = harness.load("torch", ministral)
        [layer, _] = engine.network.model.layers
        fused = ["forward" in vars(module) for module in (layer.mlp, layer.input_layernorm)]
        [batch] = pack(harness.examples(ministral, tiny.ORDERS[:1]), "tree", 2048)
        [(_, logprobs)] = engine.forward([[batch]])
        return fused, logprobs

    fused, expected = run()
    assert fused == [False, False]
    add_module(families, "ministral", MINISTRAL)
    fused, found = run()
    assert fused == [True, True]
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def test_jax_takes_a_new_file_and_another_for_its_layer(ministral, add_module):
    from remotetune.recipes.engines.jax import layers

    with pytest.raises(errors.ModelError, match="it runs Gemma 3, Gemma 4, Llama, "):
        harness.load("jax", ministral)
    add_module(families, "ministral", MINISTRAL.replace("options=", "layer='new', options="))
    add_module(layers, "new", f"from {layers.__name__}.qwen3 import *")
    ids = np.random.default_rng(0).integers(4, tiny.VOCABULARY, (2, 40)).tolist()
    expected = oracles.logits(oracles.load(ministral), ids)
    found = harness.jax_logits(harness.load("jax", ministral), ids)
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def test_no_model_type_has_two_records():
    names = {module.name for module in pkgutil.iter_modules(families.__path__)} - {"base"}
    modules = (importlib.import_module(f"{families.__name__}.{name}") for name in names)
    counts = collections.Counter(one.model_type for module in modules for one in module.FAMILIES)
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_record_names_a_model_type_of_transformers():
    assert [x.model_type for x in KNOWN if x.model_type not in transformers.CONFIG_MAPPING] == []


def test_every_family_that_an_engine_treats_apart_has_a_tiny_model():
    """The engines' tests go through these."""
    special = {x.model_type for x in KNOWN if x.jax or x.fused_prefix or x.supports_tp_pp}
    assert special - tiny.CONFIGS.keys() == set()
