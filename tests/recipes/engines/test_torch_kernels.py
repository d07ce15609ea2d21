"""The torch engine's path on a GPU. Without one, torch traces each kernel and runs the trace."""

import functools
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from remotetune.recipes.engines.torch import logprobs
from remotetune.recipes.engines.torch.modules import flex_attention, kernels, mlp, norm, rotation
from tests import oracles, programs, tiny
from tests.recipes.engines import harness
from tests.recipes.engines.test_attention import peft_gradient
from tests.recipes.engines.test_gradients import step

HAS_GPU = torch.cuda.is_available()
KERNELS = [
    value
    for module in (logprobs, mlp, norm, rotation)
    for value in vars(module).values()
    if isinstance(value, kernels.Kernel)
]
ROWS = tiny.ORDERS[:12]


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that torch has been given."""
    graphs = []
    if not HAS_GPU:

        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        monkeypatch.setattr(kernels, "on_gpu", lambda _: True)
        compile_ = functools.partial(torch.compile, backend=backend, dynamic=False, fullgraph=True)
        monkeypatch.setattr(kernels, "_compile", compile_)
        monkeypatch.setattr(flex_attention, "_kernel", lambda *_: None)
    for kernel in KERNELS:
        monkeypatch.setattr(kernel, "_compiled", {})
    return graphs


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_the_kernels_give_the_gradients_of_peft(checkpoint, name, compiled, capsys):
    folder = checkpoint(name)
    expected = peft_gradient(folder, ROWS)
    loaded = harness.load("torch", folder, "peft")
    _, gradient = step(loaded, harness.examples(folder, ROWS), "tree", 2048)
    np.testing.assert_allclose(gradient, expected, atol=1e-5, rtol=0)
    assert all(
        kernel._compiled for kernel in KERNELS if kernel.function.__module__ != logprobs.__name__
    )
    assert "cannot run here" not in capsys.readouterr().err
    before = len(compiled)
    with torch._dynamo.config.patch(error_on_recompile=True):
        step(loaded, harness.examples(folder, ROWS[:9]), "tree", 2048)
    assert len(compiled) == before, "another length needs no other kernel"


def test_a_kernel_that_is_wrong_gives_way(compiled, monkeypatch, capsys):
    monkeypatch.setattr(kernels, "_compile", lambda function: lambda *x: 1.1 * function(*x))
    gate, up = torch.randn(2, 200, 8, device="cuda" if HAS_GPU else "cpu")
    found = mlp._GATE(gate, up, "SiLUActivation")
    torch.testing.assert_close(found, torch.nn.functional.silu(gate) * up)
    assert "The fused kernel for gate cannot run here" in capsys.readouterr().err


@pytest.mark.long
def test_each_kernel_runs_in_tritons_interpreter_and_compiles_for_turing_to_hopper(tmp_path):
    """`make test-long` puts Triton in a folder of its own, as other libraries would import it."""
    paths = os.pathsep.join([f"{sys.prefix}/triton", *sys.path])

    def run(command, **more):
        variables = os.environ | {"PYTHONPATH": paths, "TRITON_HOME": str(tmp_path), **more}
        script = Path(__file__).with_name("triton_kernels.py")
        return json.loads(programs.python(script, command, tmp_path, env=variables))

    found = run("interpret", TRITON_INTERPRET="1")
    assert found.keys() == {kernel.function.__name__ for kernel in KERNELS}
    for name, (launches, claimed, error) in found.items():
        assert launches == claimed and error < torch.finfo(torch.float16).eps, name
    binaries = run("build")
    assert len(binaries) == 5 * sum(kernel.launches for kernel in KERNELS) and all(
        binaries.values()
    )


@pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(
    ("dtype", "quantize"), [("bfloat16", "none"), ("bfloat16", "nf4"), ("float16", "nf4")]
)
def test_16_bits_stay_as_near_to_float32_as_peft_does(checkpoint, dtype, quantize, monkeypatch):
    folder = checkpoint("llama")
    oracles.train_adapter(folder, "peft", ROWS[:2])

    def gradient(dtype):
        loaded = harness.load("torch", folder, "peft", dtype=dtype, quantize=quantize)
        return step(loaded, harness.examples(folder, ROWS), "tree", 2048)[1]

    ours = gradient(dtype)
    monkeypatch.setattr("remotetune.recipes.engines.torch.modules.fused.install", lambda _: None)
    monkeypatch.setattr(flex_attention, "is_of_use", lambda *_: False)
    exact = gradient("float32")
    assert np.linalg.norm(ours - exact) < 1.5 * np.linalg.norm(gradient(dtype) - exact)
