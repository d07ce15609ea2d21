"""Recurrent layers, experts and shared keys on JAX's meshes, and lowered for a TPU."""

import json
from unittest import mock

import numpy as np
import pytest

from tests import programs, tiny
from tests.recipes.engines import harness

PROGRAM = """
import os, sys
os.environ["XLA_FLAGS"] += " --xla_force_host_platform_device_count=4"
from tests.recipes.engines import test_jax_meshes
getattr(test_jax_meshes, sys.argv[1])(*sys.argv[2:])
"""


def adapter_for(targets):
    """With a B that is not zero, so that A has a gradient."""
    from remotetune.recipes.config.sections import LoraConfig
    from remotetune.recipes.models.lora import Adapter

    adapter, rng = Adapter.new(LoraConfig(rank=4), targets, 0), np.random.default_rng(0)
    tensors = adapter.tensors().items()
    return adapter.with_values({k: np.float32(rng.normal(0, 0.05, x.shape)) for k, x in tensors})


def compare(folder, quantize, rank, meshes):
    from remotetune.recipes.data.packing import Packer
    from remotetune.recipes.engines import base
    from remotetune.recipes.tasks.base import weighted_nll

    # In the first eight, gpt-oss's router has a tie within 7e-7, which rounding decides.
    examples = harness.examples(folder, tiny.ORDERS[8:16])
    loss = base.Loss(weighted_nll, np.full((8, 1), 1 / 300, np.float32))

    def run(mesh):
        settings = {"quantize": quantize, "mesh": mesh, "lora": {"rank": int(rank)}}
        engine = harness.load("jax", folder, adapter_for if int(rank) else None, **settings)
        groups = Packer(examples, "tree", paired=False).groups(2048, engine.mesh.dp_size)
        engine.forward_backward(list(groups), loss)()
        answers = harness.generate(engine, [[5, 6, 7], [8] * 9, [9]], 3)
        held = engine.device_weight_bytes() / engine.weight_bytes()
        return harness.gradients(engine), answers, held

    expected, answers, _ = run({"dp": 1, "fsdp": 1, "tp": 1})
    for mesh in json.loads(meshes):
        found, others, held = run(mesh)
        for name, gradient in expected.items():
            np.testing.assert_allclose(found[name], gradient, atol=1e-5, rtol=0, err_msg=name)
        assert others == answers
        assert held < 0.1 + 1 / (mesh["fsdp"] * mesh["tp"])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "quantize", "rank"),
    [
        ("qwen3_5_moe_text", "nf4", 4),
        ("qwen3_5_moe_text", "none", 0),
        ("gemma4_text", "nf4", 4),
        ("gemma4_text-experts", "int8", 4),
        ("gpt_oss", "none", 0),
    ],
)
def test_a_mesh_gives_the_gradients_and_answers_of_one_device(
    checkpoint, name, quantize, rank, monkeypatch, request
):
    monkeypatch.setenv("XLA_FLAGS", programs.QUICK_XLA)
    monkeypatch.chdir(request.config.rootpath)
    meshes = [
        {"dp": 1, "fsdp": 2, "tp": 2},
        {"dp": 2, "fsdp": 2, "tp": 1},
        {"dp": 1, "fsdp": 4, "tp": 1},
    ]
    meshes = meshes if request.config.option.thorough else meshes[:1]
    arguments = checkpoint(name), quantize, str(rank), json.dumps(meshes)
    programs.python("-c", PROGRAM, "compare", *arguments)


def check_temporaries(folder):
    import jax
    from flax import nnx

    from remotetune.recipes.data.packing import pack
    from remotetune.recipes.engines.jax.microbatches import feed
    from remotetune.recipes.tasks.base import weighted_nll

    engine = harness.load("jax", folder, adapter_for, mesh={"dp": 1, "fsdp": 2, "tp": 1})
    [batch] = pack(harness.examples(folder, [{"prompt": "a", "completion": "b"}]), "tree", 2048)
    fed = feed([batch] * 2, engine._chunk, engine._mesh), np.ones((8, 1), np.float32), np.arange(2)
    state = engine._gradient, engine._weights, engine._frozen
    step = engine._accumulate.lower(weighted_nll, False, *state, *fed).compile()
    assert step.memory_analysis().temp_size_in_bytes < engine.device_weight_bytes()

    graph, weights = nnx.split(engine.decoder)
    token, cache = np.ones((1, 1), np.int32), engine.decoder.init_cache(1, 16, None)
    decode = jax.jit(lambda x: nnx.merge(graph, x)(token, token, cache, np.ones((1, 1, 16), bool)))
    one_layer = engine.device_weight_bytes() / engine.decoder.config.layers
    assert decode.lower(weights).compile().memory_analysis().temp_size_in_bytes < one_layer


@pytest.mark.long
def test_a_step_copies_no_stack_of_experts_and_a_sampled_token_no_layer(
    monkeypatch, request, tmp_path
):
    many = {"num_hidden_layers": 8, "num_experts": 64, "moe_intermediate_size": 64}
    monkeypatch.setitem(tiny.CONFIGS, "qwen3_moe-many", tiny.CONFIGS["qwen3_moe"] | many)
    monkeypatch.setenv("XLA_FLAGS", programs.QUICK_XLA)
    monkeypatch.chdir(request.config.rootpath)
    programs.python("-c", PROGRAM, "check_temporaries", tiny.save("qwen3_moe-many", tmp_path / "m"))


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5_moe_text",
        *(pytest.param(x, marks=pytest.mark.thorough) for x in ("gemma4_text", "gpt_oss")),
    ],
)
def test_the_step_lowers_for_a_tpu_with_its_own_grouped_product(checkpoint, name):
    import functools

    import jax

    from remotetune.recipes.data.packing import pack
    from remotetune.recipes.engines.jax import attention_kernels
    from remotetune.recipes.engines.jax.microbatches import feed
    from remotetune.recipes.tasks.base import weighted_nll

    engine = harness.load("jax", checkpoint(name), adapter_for, quantize="nf4", dtype="bfloat16")
    engine._kernel = attention_kernels.splash_kernel(engine.decoder.config, engine._mesh)
    [batch] = pack(harness.examples(checkpoint(name), tiny.ORDERS[:8]), "tree", 2048)
    step = jax.jit(functools.partial(engine._add_gradient, weighted_nll, False))
    with mock.patch.object(jax, "default_backend", lambda: "tpu"):
        inputs = engine._frozen, feed([batch], 512, engine._mesh), np.ones((8, 1)), np.arange(2)
        traced = step.trace(engine._gradient, engine._weights, *inputs)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text
    assert ("ragged_dot" in text) == (name != "gemma4_text")
