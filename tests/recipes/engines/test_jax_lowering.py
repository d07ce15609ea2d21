"""What the step asks of an accelerator, read from its program."""

import functools
import math
import re

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from remotetune.recipes.data.packing import pack
from remotetune.recipes.engines.jax import attention_kernels, gpu_attention
from remotetune.recipes.engines.jax.microbatches import feed
from remotetune.recipes.tasks.base import weighted_nll
from tests import programs, tiny
from tests.recipes.engines import harness
from tests.recipes.engines.test_jax_meshes import PROGRAM, adapter_for

LENGTH = 1024


@pytest.fixture(scope="module")
def quantized(checkpoint):
    """Its layers have two windows."""
    folder = checkpoint("qwen2-sliding")
    engine = harness.load("jax", folder, adapter_for, quantize="nf4", dtype="bfloat16")
    return engine, next(iter(pack(harness.examples(folder, tiny.ORDERS * 4), "concat", LENGTH)))


def traced(engine, batch, kernel, platform):
    step = jax.jit(functools.partial(engine._add_gradient, weighted_nll, False))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: platform)
        patch.setattr(engine, "_kernel", kernel)
        inputs = engine._frozen, feed([batch], 512, engine._mesh), np.ones((8, 1)), np.arange(2)
        return step.trace(engine._gradient, engine._weights, *inputs)


def test_a_gpu_runs_cudnns_attention_once_in_each_direction(quantized, monkeypatch):
    cudnn = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{cudnn}.check_cudnn_version", lambda: 91500)
    kernel = attention_kernels.Kernel(gpu_attention.attend, gpu_attention.BLOCK, quantized[0]._mesh)
    text = traced(*quantized, kernel, "gpu").lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("fmhaScaleBiasSoftmax(") == 1
    assert text.count("fmhaScaleBiasSoftmaxBackward(") == 1


@pytest.fixture(scope="module")
def for_a_tpu(quantized):
    engine = quantized[0]
    kernel = attention_kernels.splash_kernel(engine.decoder.config, engine._mesh)
    return traced(*quantized, kernel, "tpu")


def layer_loops(step):
    """The forward one and the backward one."""
    loops = [x for x in step.jaxpr.eqns if x.primitive.name == "scan"]
    assert [x.params["reverse"] for x in loops] == [False, True]
    return loops


def operations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name != "pallas_call":
            for inner in jaxprs_in_params(equation.params):
                yield from operations(inner)


def within_layers(step):
    return [x for loop in layer_loops(step) for x in operations(loop.params["jaxpr"].jaxpr)]


def test_a_layer_on_an_accelerator_gathers_nothing(for_a_tpu):
    assert "gather" not in {x.primitive.name for x in within_layers(for_a_tpu)}


def test_a_layer_computes_no_mask_and_splash_has_large_blocks(for_a_tpu):
    inside = within_layers(for_a_tpu)
    makers = {x.primitive.name for x in inside for y in x.outvars if y.aval.size >= LENGTH**2}
    assert makers <= {"dynamic_slice", "squeeze", "reshape", "jit", "remat2", "shard_map"}
    grids = [x.params["grid_mapping"].grid for x in inside if x.primitive.name == "pallas_call"]
    assert {math.prod(grid) for grid in grids} == {4 * (LENGTH // 512) ** 2}


def test_a_layer_keeps_one_product_for_each_projection(quantized, for_a_tpu):
    arch, forward = quantized[0].decoder.config, layer_loops(for_a_tpu)[0]
    kept = [x.aval for x in forward.outvars[forward.params["num_carry"] :]]
    widths = sum(x.size for x in kept if x.dtype == "bfloat16") / LENGTH
    products = sum(outputs for name, (_, outputs) in arch.shapes.items() if "down" not in name)
    # With its input and attention's result. No gradient needs the last product.
    assert widths == products + arch.layers * 2 * arch.width


def check_collectives(folder, quantize):
    engine = harness.load("jax", folder, adapter_for, quantize=quantize, mesh={"fsdp": 2, "tp": 2})
    [batch] = pack(harness.examples(folder, [{"prompt": "a", "completion": "b"}]), "tree", 2048)
    fed = feed([batch] * 2, engine._chunk, engine._mesh), np.ones((8, 1), np.float32), np.arange(2)
    state = engine._gradient, engine._weights, engine._frozen
    text = engine._accumulate.lower(weighted_nll, False, *state, *fed).compile().as_text()
    gathered = re.findall(r"= (\w+)\[([\d,]+)\]\S* all-gather\(", text)
    sizes = [(dtype, math.prod(map(int, shape.split(",")))) for dtype, shape in gathered]
    # Each device of `tp` needs its half of each matrix of a layer, in either direction.
    halves = [math.prod(shape) // 2 for _, shape in engine.decoder.config.stacks[0].shape.linears]
    packed = [size for dtype, size in sizes if dtype in ("u4", "u8", "s8")]
    assert sorted(packed) == sorted(halves * 2), gathered


@pytest.mark.long
@pytest.mark.parametrize("quantize", ["nf4", pytest.param("int8", marks=pytest.mark.thorough)])
def test_fsdp_gathers_matrices_as_they_are_stored(checkpoint, quantize, monkeypatch, request):
    monkeypatch.setenv("XLA_FLAGS", programs.QUICK_XLA)
    monkeypatch.chdir(request.config.rootpath)
    program = PROGRAM.replace("test_jax_meshes", "test_jax_lowering")
    programs.python("-c", program, "check_collectives", checkpoint("llama"), quantize)
