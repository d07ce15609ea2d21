"""What only a GPU can show of the JAX engine."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from remotetune.recipes.distributed.mesh import MeshSizes
from remotetune.recipes.engines.jax import attention_kernels, gpu_attention, sharding
from remotetune.recipes.engines.jax.stacks import LayerShape
from tests import tiny
from tests.recipes.engines import harness
from tests.recipes.engines.test_jax_meshes import adapter_for


def capability():
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else 0


pytestmark = pytest.mark.skipif(capability() < 8, reason="needs an NVIDIA GPU from Ampere on")
LENGTH = 2048


def chosen(heads, kv_heads, head_dim, dtype="bfloat16", *, has_sinks=False, options=None):
    shape = LayerShape((("self_attn.k_proj", (1, 1)),), head_dim, kv_heads, None)
    arch = types.SimpleNamespace(
        dtype=dtype,
        heads=heads,
        stacks=[types.SimpleNamespace(shape=shape)],
        support=types.SimpleNamespace(has_sinks=has_sinks),
    )
    mesh = sharding.make_mesh(MeshSizes(), jax.local_devices()[:1])
    return attention_kernels.choose(arch, mesh, options)


def tree_inputs(heads, kv_heads, head_dim):
    """Rows of 300 tokens after a prefix of 100, which only their first 200 are near enough to."""
    index = np.arange(LENGTH)
    row, position = (index + 200) // 300, np.where(index < 100, index, 100 + (index - 100) % 300)
    mask = np.tri(LENGTH, dtype=bool) & ((row == row[:, None]) | (row == 0))
    rng = np.random.default_rng(0)
    sizes = ((1, LENGTH, count, head_dim) for count in (heads, kv_heads, kv_heads, heads))
    parts = [jnp.asarray(rng.normal(0, head_dim**-0.25, size), jnp.bfloat16) for size in sizes]
    return (mask & (position[:, None] - position < 300))[None], *parts


def with_gradients(attend, options=None):
    def run(mask, queries, keys, values, grad_output):
        mixed, pull_back = jax.vjp(lambda *parts: attend(*parts, mask), queries, keys, values)
        return mixed, *pull_back(grad_output.astype(mixed.dtype))

    return jax.jit(run, compiler_options=options)


def in_float32(queries, keys, values, mask):
    with jax.default_matmul_precision("highest"):
        wide = (x.astype(jnp.float32) for x in (queries, keys, values))
        return attention_kernels.plain(*wide, mask, None, 1.0)


def distance(found, expected):
    found, expected = (np.asarray(x).astype(np.float32) for x in (found, expected))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_flash_attention_follows_a_tree_and_holds_no_scores(capsys):
    kernel, inputs = chosen(32, 8, 128), tree_inputs(32, 8, 128)
    assert kernel, capsys.readouterr().err
    flash = with_gradients(kernel).lower(*inputs).compile()
    for found, expected in zip(flash(*inputs), with_gradients(in_float32)(*inputs), strict=True):
        assert distance(found, expected) < 0.01
    assert flash.memory_analysis().temp_size_in_bytes < 32 * LENGTH**2 * 2


@pytest.mark.parametrize(
    ("sizes", "has_sinks"),
    [((64, 8, 64), True), ((8, 4, 256), False), ((9, 3, 64, "float16"), False)],
    ids=["gpt-oss", "gemma", "float16"],
)
def test_flash_attention_passes_its_trial(sizes, has_sinks, capsys):
    if sizes[2] > 128 and capability() < 9:
        pytest.skip("cuDNN takes such heads from Hopper on")
    assert chosen(*sizes, has_sinks=has_sinks), capsys.readouterr().err


def test_flash_attention_passes_its_trial_with_a_gradient_for_the_mask(monkeypatch, capsys):
    """JAX 0.10 always asks cuDNN for one. Later releases do only for a bias."""
    real = jax.nn.dot_product_attention

    def biased(*parts, mask=None, **options):
        if mask is None:
            return real(*parts, **options)
        return real(*parts, jnp.where(mask, 0, -(2.0**41)).astype(parts[0].dtype), **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", biased)
    assert chosen(32, 8, 128), capsys.readouterr().err


def test_deterministic_flash_attention_gives_the_same_bytes(capsys):
    options = {"xla_gpu_deterministic_ops": True}
    kernel, inputs = chosen(8, 2, 128, options=options), tree_inputs(8, 2, 128)
    assert kernel, capsys.readouterr().err
    run = with_gradients(kernel, options)
    assert len({b"".join(np.asarray(x).tobytes() for x in run(*inputs)) for _ in range(5)}) == 1


def test_heads_that_cudnn_refuses_get_plain_attention(capsys):
    assert chosen(4, 1, 512) is None
    assert "flash attention cannot run here" in capsys.readouterr().err


def test_nf4_has_qwixs_values_and_holds_nothing_beside_them():
    import qwix

    from remotetune.recipes.engines.jax.modules import nf4

    rng = np.random.default_rng(0)
    codes = rng.integers(16, size=(4096, 1024)).astype(jnp.uint4)
    matrix = qwix.QArray(codes, rng.random((64, 1024), np.float32), qtype="nf4")
    dequantize = jax.jit(nf4.dequantize)
    np.testing.assert_array_equal(dequantize(matrix), jax.jit(qwix.dequantize)(matrix))
    assert dequantize.lower(matrix).compile().memory_analysis().temp_size_in_bytes <= codes.size


def test_the_engine_trains_nf4_through_flash_attention(checkpoint, monkeypatch):
    from remotetune.recipes.data.packing import pack
    from remotetune.recipes.engines import base
    from remotetune.recipes.tasks.base import weighted_nll

    folder, calls, real = checkpoint("qwen2-sliding"), [], gpu_attention.attend
    monkeypatch.setattr(gpu_attention, "attend", lambda *parts: calls.append(1) or real(*parts))
    load = functools.partial(harness.load, "jax", folder, adapter_for, quantize="nf4")
    groups = [[batch] for batch in pack(harness.examples(folder, tiny.ORDERS[:8]), "tree", 2048)]
    loss = base.Loss(weighted_nll, np.full((8, 1), 1 / 300, np.float32))

    def gradient(engine):
        calls.clear()
        engine.forward_backward(groups, loss)()
        return np.concatenate([x.ravel() for x in harness.gradients(engine).values()])

    found = gradient(load(dtype="bfloat16"))
    assert calls
    monkeypatch.setattr(attention_kernels, "choose", lambda *_: None)
    assert distance(found, gradient(load(dtype="bfloat16"))) < 0.05
