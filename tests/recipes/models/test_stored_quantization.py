"""A checkpoint that is published quantized passes the plan, or is refused with a remedy."""

import json
import math
import shutil
from pathlib import Path

import bitsandbytes
import pytest
from safetensors.torch import load_file, save_file

from remotetune import TuningConfig, errors
from remotetune.recipes.planning.disk_estimate import disk_bytes
from remotetune.recipes.planning.inputs import Inputs
from remotetune.recipes.planning.run_spec import RunSpec
from tests import quantized

NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True}
FP8 = {"quant_method": "fp8", "weight_block_size": None}


@pytest.fixture
def check(checkpoint):
    def run(stored, *, installed=True, quantize="none", **settings):
        folder = shutil.copytree(checkpoint("llama"), "base", dirs_exist_ok=True)
        return checked(quantized.declared(folder, stored), installed, quantize, **settings)

    return run


def checked(folder, installed=True, quantize="none", **settings):
    model = {"name": folder, "quantize": quantize}
    config = TuningConfig(**{"model": model, "engine": "torch", **settings})
    return RunSpec.check(config, Inputs(None, None, None), installed=installed)


@pytest.mark.parametrize(
    ("stored", "settings", "why"),
    [
        (NF4, {"merge": True}, "bitsandbytes, so nothing can be added"),
        (NF4, {"lora": {"rank": 0}}, "only an adapter can be trained"),
        (NF4, {"engine": "jax", "installed": False}, "the JAX engine cannot read"),
        ({"load_in_8bit": True}, {"merge": True}, "bitsandbytes"),
        ({"quant_method": "gptq"}, {}, "gptqmodel is not installed"),
        ({"quant_method": "modelopt"}, {"installed": False}, "modelopt, which cannot be trained"),
        ({"quant_method": "fp8", "ignored_layers": ["lm_head"]}, {}, "autofp8"),
    ],
)
def test_what_cannot_work_is_refused_with_what_to_use(check, stored, settings, why):
    with pytest.raises(errors.ModelError, match=f"(?s){why}.*Use the unquantized model"):
        check(stored, **settings)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_experts_that_bitsandbytes_holds_apart_are_refused(checkpoint, is_sharded):
    folder = quantized.declared(shutil.copytree(checkpoint("qwen3_moe"), "base"), NF4)
    path, key = Path(folder, "model.safetensors"), "model.layers.0.mlp.experts.0.up_proj.weight"
    weights = load_file(path)
    weights[key], state = bitsandbytes.functional.quantize_4bit(weights[key], quant_type="nf4")
    weights |= {f"{key}.{name}": value for name, value in state.as_dict(packed=True).items()}
    save_file(weights, path)
    if is_sharded:  # As on the hub, where only the index is fetched.
        path.unlink()
        index = {"weight_map": dict.fromkeys(weights, "model-1.safetensors")}
        Path(f"{path}.index.json").write_text(json.dumps(index))

    with pytest.raises(errors.ModelError, match=r"(?s)cannot load experts.*unquantized model"):
        checked(folder)


def test_a_second_quantization_is_refused(check):
    with pytest.raises(errors.ConfigError, match=r"Leave model\.quantize out"):
        check({"quant_method": "awq"}, quantize="nf4", installed=False)


@pytest.mark.parametrize(
    ("stored", "settings"),
    [
        (NF4, {}),
        (FP8, {"merge": True, "quantize": "nf4"}),
        ({"quant_method": "mxfp4"}, {"lora": {"rank": 0}}),
        # The host may have the library.
        ({"quant_method": "gptq"}, {"installed": False}),
    ],
)
def test_what_may_work_is_let_through(check, stored, settings):
    assert check(stored, **settings).engine == "torch"


@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        ("qwen3_moe", quantized.fp8),
        ("gpt_oss", quantized.mxfp4),
        ("mistral", quantized.bitsandbytes),
        ("qwen3_moe", quantized.bitsandbytes),
    ],
)
def test_the_disk_estimate_is_near_the_size_of_the_files(checkpoint, name, quantize, tmp_path):
    run = checked(quantize(checkpoint(name), "base"))
    shapes = run.adapted(run.config).values()
    # Three checkpoints at once, each with float32 weights and Adam's two moments.
    checkpoints = 3 * 12 * 16 * sum(math.prod(x[:-2]) * (x[-2] + x[-1]) for x in shapes)

    files = (tmp_path / "base/model.safetensors").stat().st_size
    assert disk_bytes(run) - checkpoints == pytest.approx(files, rel=0.05)
