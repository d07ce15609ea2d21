"""A checkpoint's files give the tensors that transformers loads, whatever form they hold."""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from remotetune.errors import ModelError
from remotetune.recipes.config.sections import ModelConfig
from remotetune.recipes.models import export
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.sharded_weights import Shards
from tests import oracles, quantized

EXPERTS = ["qwen3_moe", "qwen3_5_moe", "mixtral", "gemma4_text-experts", "gpt_oss"]
QUANTIZED = [
    ("qwen3_moe", quantized.fp8),
    ("qwen3_5", quantized.fp8),
    ("mistral3", functools.partial(quantized.fp8, block=None)),
    ("gpt_oss", quantized.mxfp4),
]


def model_in(folder):
    return Model.open(ModelConfig(name=str(folder)))


def assert_reads(folder, loaded):
    shards = Shards(model_in(folder).repository)
    for name, parameter in loaded.named_parameters():
        ours = shards.expect(name, tuple(parameter.shape)).astype(np.float32)
        np.testing.assert_array_equal(ours, parameter.detach().float().numpy(), err_msg=name)


def rewrite(folder, change):
    path = Path(folder, "model.safetensors")
    tensors = load_file(path)
    change(tensors)
    save_file(tensors, path)


@pytest.mark.parametrize("name", EXPERTS)
def test_experts_are_read_as_transformers_stacks_them(checkpoint, name):
    assert_reads(checkpoint(name), oracles.load(checkpoint(name)))


@pytest.mark.parametrize("name", EXPERTS)
def test_changed_experts_are_written_in_the_checkpoints_own_layout(checkpoint, name, tmp_path):
    loaded = oracles.load(checkpoint(name))
    new = {key: torch.randn_like(x).numpy() for key, x in loaded.named_parameters()}

    export.write_model(
        model_in(checkpoint(name)), export.replacements(new), (), "float32", tmp_path
    )

    original = load_file(Path(checkpoint(name), "model.safetensors"))
    assert load_file(tmp_path / "model.safetensors").keys() == original.keys()
    for key, parameter in oracles.load(tmp_path).named_parameters():
        np.testing.assert_array_equal(parameter.detach().numpy(), new[key], err_msg=key)


def test_a_missing_expert_is_an_error(checkpoint):
    shutil.copytree(checkpoint("qwen3_moe"), "model")
    rewrite("model", lambda tensors: tensors.pop("model.layers.0.mlp.experts.2.up_proj.weight"))

    with pytest.raises(ModelError, match=r"gate_up_proj should have the shape .* is missing"):
        Shards(model_in("model").repository).expect(
            "model.layers.0.mlp.experts.gate_up_proj", (6, 128, 64)
        )


@pytest.mark.parametrize(("name", "quantize"), QUANTIZED)
def test_quantized_weights_are_read_as_transformers_dequantizes_them(checkpoint, name, quantize):
    folder = quantize(checkpoint(name), "model")

    assert_reads(folder, quantized.dequantized(folder))


def test_the_last_block_of_fp8_may_be_short(checkpoint):
    folder = quantized.fp8(checkpoint("llama"), "model", block=(64, 64))
    key = "model.layers.0.mlp.up_proj.weight"
    ones = torch.ones(96, 64).to(torch.float8_e4m3fn)
    scales = torch.tensor([[2.0], [3.0]])
    rewrite(folder, lambda tensors: tensors.update({key: ones, f"{key}_scale_inv": scales}))

    assert list(Shards(model_in(folder).repository).read(key)[:, 0]) == [2] * 64 + [3] * 32


def test_fp8_without_its_scales_is_refused(checkpoint):
    folder = quantized.fp8(checkpoint("llama"), "model")
    rewrite(folder, lambda tensors: tensors.pop("model.layers.0.mlp.up_proj.weight_scale_inv"))

    with pytest.raises(ModelError, match=r"has no .*up_proj\.weight_scale_inv"):
        Shards(model_in(folder).repository)
