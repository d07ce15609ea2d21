"""A process reads and quantizes its own part, and gets what transformers gives for the whole."""

import functools

import pytest
import torch

from remotetune.recipes.config.sections import ModelConfig
from remotetune.recipes.engines.torch import deferred_weights, loading, tp_fsdp
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.sharded_weights import Shards
from tests import quantized, tiny

CPU = torch.device("cpu")


def load(folder, quantize, model=(), **options):
    opened = Model.open(ModelConfig(name=str(folder), quantize=quantize, **dict(model)))
    options = {"is_frozen": True, "for_fsdp": True, **options}
    return loading.load_model(opened, CPU, torch.bfloat16, **options)


def parts(network, index, count):
    """The bytes of each parameter that FSDP would leave this process."""
    network.apply(tp_fsdp.expose_scales)
    found = {}
    for name, weight in network.named_parameters():
        own = torch.atleast_1d(weight.data).chunk(count)[index : index + 1]
        found[name] = weight.dtype, [(x.shape, x.view(torch.uint8).numpy().tobytes()) for x in own]
    return found


def assert_same_parts(folder, quantize, count, **options):
    whole = load(folder, quantize, **options)
    size = loading.weight_bytes(whole)
    for index in range(count):
        ours = load(folder, quantize, defers=True, **options)
        assert loading.weight_bytes(ours) == size
        deferred_weights.load(ours, CPU, deferred_weights.Share(index, count))
        found, expected = (parts(network, index, count) for network in (ours, whole))
        assert found.keys() == expected.keys()
        assert [name for name in found if found[name] != expected[name]] == []


@pytest.mark.parametrize(
    ("name", "quantize", "count", "options"),
    [
        ("llama", "nf4", 3, {"model": {"add_tokens": [f"<{n}>" for n in range(9)]}}),
        ("qwen3", "none", 3, {"labels": ("no", "yes")}),
        # Its six experts leave the fourth process none.
        ("qwen3_moe", "nf4", 4, {}),
        pytest.param("qwen3_moe", "none", 4, {"is_frozen": False}, marks=pytest.mark.thorough),
        pytest.param("llama", "int8", 1, {}, marks=pytest.mark.thorough),
    ],
)
def test_each_part_is_that_of_the_whole_model(checkpoint, name, quantize, count, options):
    assert_same_parts(checkpoint(name), quantize, count, **options)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "form"), [("qwen3_moe", "fp8"), ("gpt_oss", "mxfp4"), ("llama", "bitsandbytes")]
)
def test_so_is_that_of_a_checkpoint_that_is_stored_quantized(checkpoint, tmp_path, name, form):
    getattr(quantized, form)(checkpoint(name), folder := tmp_path / form)
    assert_same_parts(folder, "nf4", 2)


@pytest.mark.thorough
@pytest.mark.parametrize("quantize", ["none", "nf4"])
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_so_is_that_of_each_family(checkpoint, name, quantize):
    labels = ("no", "yes") * name.endswith("bert")
    assert_same_parts(checkpoint(name), quantize, 3, labels=labels, is_frozen=quantize == "nf4")


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_a_process_reads_no_other_part_of_the_layers(checkpoint, monkeypatch, quantize):
    sizes = []

    def watched(shards, read, key, *rows):
        values = read(shards, key, *rows)
        sizes.append(values.size * (".layers." in key and values.ndim > 1))
        return values

    for name in ("read", "rows"):
        monkeypatch.setattr(Shards, name, functools.partialmethod(watched, getattr(Shards, name)))
    network = load(checkpoint("llama"), quantize, defers=True)
    assert sum(sizes) == 0
    deferred_weights.load(network, CPU, deferred_weights.Share(1, 2))
    linears = (x for x in network.model.modules() if isinstance(x, torch.nn.Linear))
    assert sum(sizes) == sum(x.in_features * x.out_features for x in linears) / 2
