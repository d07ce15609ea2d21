"""What the step asks of an accelerator, read from its program."""

import functools

import jax
import numpy as np
import pytest

from remotetune.recipes.data.packing import pack
from remotetune.recipes.engines.jax import attention_kernels, gpu_attention
from remotetune.recipes.engines.jax.microbatches import feed
from remotetune.recipes.tasks.base import weighted_nll
from tests import tiny
from tests.recipes.engines import harness
from tests.recipes.engines.test_jax_meshes import adapter_for


@pytest.fixture(scope="module")
def quantized(checkpoint):
    """Its layers have two windows."""
    folder = checkpoint("qwen2-sliding")
    engine = harness.load("jax", folder, adapter_for, quantize="nf4", dtype="bfloat16")
    return engine, next(iter(pack(harness.examples(folder, tiny.ORDERS * 4), "concat", 1024)))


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
