"""Each attention that skips masked blocks, against torch's plain attention under the whole mask."""

import functools

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention

from remotetune import TuningConfig, remote
from remotetune.recipes.data import block_mask
from remotetune.recipes.data.packing import pack
from remotetune.recipes.data.tokens import Example, Tokens
from remotetune.recipes.engines.torch.modules import attention
from remotetune.recipes.engines.torch.modules import flex_attention as flex
from remotetune.recipes.models.model_info import Model
from tests import oracles, tiny
from tests.recipes.engines import harness
from tests.recipes.engines.test_gradients import flat, step

CPU = torch.device("cpu")
LENGTH = 640
SCALE = 0.3
windows = pytest.mark.parametrize("window", [None, 40])


@functools.cache
def tree():
    """A long shared prefix, a branch within a branch, a row of one token, and a second root."""
    prefix = [1] * 140
    rows = [
        [*prefix, 2] + [3] * 150,
        [*prefix, 2, 3, 4] + [5] * 70,
        prefix + [6] * 9,
        [7],
        [8] * 269,
    ]
    examples = [
        Example((Tokens(np.int32([*row, 0]), np.arange(len(row) + 1) > 0),), False) for row in rows
    ]
    [batch] = pack(examples, "tree", LENGTH + 10)
    return batch


def visible(window):
    """From the rows' own paths, which their labels give."""
    batch = tree()
    allowed = np.zeros((batch.tokens.size,) * 2, bool)
    for seq in np.unique(batch.sequence_ids):
        path = batch.nodes[batch.sequence_ids == seq]
        allowed[np.ix_(path, path)] = np.tri(len(path)) - np.tri(len(path), k=-(window or LENGTH))
    return allowed


def inputs(length):
    torch.manual_seed(0)
    *parts, grad_output = (torch.randn(1, heads, length, 16) for heads in (4, 2, 2, 4))
    return [part.requires_grad_() for part in parts], grad_output


def plainly(parts, grad_output, allowed):
    mixed = torch.nn.functional.scaled_dot_product_attention(
        *parts, torch.tensor(allowed), scale=SCALE, enable_gqa=True
    )
    return mixed, *torch.autograd.grad(mixed, parts, grad_output)


@windows
def test_torchs_blocks_give_plain_attention_and_leave_most_keys_out(window):
    parts, grad_output = inputs(tree().tokens.size)
    mask = attention.tree_mask(tree(), window, torch.float32, CPU)
    mixed = mask.attend(*parts, SCALE).transpose(1, 2)
    found = mixed, *torch.autograd.grad(mixed, parts, grad_output)
    torch.testing.assert_close(
        found, plainly(parts, grad_output, visible(window)), atol=2e-5, rtol=0
    )
    pairs = sum(
        (queries.stop - queries.start) * len(block_mask.visible_keys(tree(), queries, window))
        for queries in block_mask.query_chunks(tree().subtree_end[0])
    )
    assert pairs < 0.35 * mask.numel()


@windows
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_the_flex_mask_has_the_blocks_that_torch_finds(window):
    allowed = visible(window)
    spare = -len(allowed) % flex.BLOCK
    whole = torch.tensor(np.pad(allowed, (0, spare)) | np.eye(len(allowed) + spare, dtype=bool))
    theirs = flex_attention.create_block_mask(
        lambda line, head, query, key: whole[query, key], None, None, *whole.shape, device=CPU
    )
    ours = flex.block_mask(tree(), window, CPU)
    assert (ours.to_dense() >= theirs.to_dense()).all() and ours.sparsity() > 50
    assert torch.equal(ours.full_kv_num_blocks, theirs.full_kv_num_blocks)
    assert ours.full_kv_num_blocks.any() == (window is None)
    parts, grad_output = inputs(len(allowed))
    bare = [part.detach() for part in parts]
    mixed = flex.attend(flex_attention.flex_attention, ours, bare, SCALE).transpose(1, 2)
    torch.testing.assert_close(mixed, plainly(parts, grad_output, allowed)[0], atol=2e-5, rtol=0)


def test_flex_attention_gives_way_where_it_cannot_run(capsys):
    """It has no backward pass on a CPU."""
    parts = (part.bfloat16() for part in inputs(tree().tokens.size)[0])
    assert flex.over(tree(), None, CPU)(*parts, SCALE) is None
    assert "Flex attention cannot run here" in capsys.readouterr().err


def jax_kernel(name, folder):
    import jax

    from remotetune.recipes.distributed.mesh import MeshSizes
    from remotetune.recipes.engines.jax import attention_kernels, sharding
    from remotetune.recipes.engines.jax.architecture import Architecture

    shape = Architecture.of(Model.open(TuningConfig(model=folder).model), "float32")
    mesh = sharding.make_mesh(MeshSizes(), jax.devices("cpu")[:1])
    if name == "splash":
        return attention_kernels.for_tpu(shape, mesh, interpret=True)
    return attention_kernels.Kernel(
        attention_kernels.cpu_attention.attend, attention_kernels.cpu_attention.TILE, mesh
    )


@pytest.mark.parametrize("name", ["tiles", "splash"])
def test_jaxs_kernels_give_plain_attention(checkpoint, name):
    import jax

    kernel = jax_kernel(name, checkpoint("llama"))
    parts, grad_output = inputs(LENGTH)

    @jax.jit
    def run(mask, grad_output, *parts):
        mixed, pull_back = jax.vjp(lambda q, k, v: kernel(q * SCALE, k, v, mask[None]), *parts)
        return mixed, *pull_back(grad_output)

    for window in (None, 40):
        allowed = visible(window)[:LENGTH, :LENGTH]
        with jax.default_matmul_precision("highest"):
            found = run(
                allowed, *(x.detach().transpose(1, 2).numpy() for x in (grad_output, *parts))
            )
        for got, wanted in zip(found, plainly(parts, grad_output, allowed), strict=True):
            np.testing.assert_allclose(got, wanted.detach().transpose(1, 2), atol=2e-5, rtol=0)


@pytest.mark.jax
def test_splash_attention_lowers_for_a_tpu_and_gives_way_elsewhere(checkpoint, capsys):
    import jax

    from remotetune.recipes.engines.jax import attention_kernels

    def loss(*parts):
        return attention_kernels._splash(*parts, interpret=False).astype("float32").sum()

    parts = [jax.ShapeDtypeStruct((LENGTH, heads, 64), "bfloat16") for heads in (9, 3, 3)]
    lowered = jax.export.export(jax.jit(jax.grad(loss, (0, 1, 2))), platforms=["tpu"])(
        *parts, jax.ShapeDtypeStruct((LENGTH, LENGTH), bool)
    )
    assert lowered.mlir_module().count("tpu_custom_call") == 3
    decoder = harness.load("jax", checkpoint("llama")).decoder
    assert attention_kernels.for_tpu(decoder.config, decoder.mesh) is None
    assert "Splash attention cannot run here" in capsys.readouterr().err


def peft_gradient(folder, rows):
    reference = oracles.train_adapter(folder, "peft", tiny.ORDERS[5:7])
    oracles.loss(reference, oracles.tokenizer_of(folder), rows).backward()
    return flat(
        {name: p.grad.numpy() for name, p in reference.named_parameters() if p.requires_grad}
    )


@pytest.mark.parametrize("checkpointing", [False, True])
def test_an_engine_trains_through_its_kernel(checkpoint, engine, checkpointing, monkeypatch):
    owner, name = attention._InBlocks, "apply"
    if engine == "jax":
        from remotetune.recipes.engines.jax import cpu_attention

        owner, name = cpu_attention, "attend"
    real, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *parts: calls.append(1) or real(*parts))
    folder, rows = checkpoint("qwen2-sliding" if checkpointing else "qwen3"), tiny.ORDERS[:6]
    expected = peft_gradient(folder, rows)
    loaded = harness.load(engine, folder, "peft", train={"gradient_checkpointing": checkpointing})
    _, gradient = step(loaded, harness.examples(folder, rows), "tree", 2048)
    np.testing.assert_allclose(gradient, expected, atol=1e-5, rtol=0)
    assert calls or not loaded.device.is_cpu


def splash_on_a_mesh(folder, data):
    from unittest import mock

    from remotetune import recipes
    from remotetune.recipes.engines.jax import attention_kernels

    settings = {"model": folder, "data": {"path": data, "eval": 0}, "samples": []}
    settings |= {"engine": "jax", "train": {"steps": 2, "batch_size": 16}, "mesh": {"tp": 2}}
    plain = recipes.sft(**settings, output="plain").history
    chosen = functools.partial(attention_kernels.for_tpu, interpret=True)
    with (
        mock.patch.object(attention_kernels, "choose", chosen),
        mock.patch.object(attention_kernels, "_compare"),
        mock.patch.object(attention_kernels, "_splash", wraps=attention_kernels._splash) as used,
    ):
        return plain, recipes.sft(**settings, output="splash").history, used.called


@pytest.mark.long
@pytest.mark.jax
def test_splash_attention_trains_on_a_mesh(checkpoint, tmp_path):
    data = tiny.write_rows(tmp_path / "a.jsonl", tiny.ORDERS[:16])
    job = remote(splash_on_a_mesh, accelerator="tpu-v5litepod", target="simulate")
    plain, splash, is_used = job(checkpoint("qwen2-sliding"), data)
    assert is_used
    for key in ("loss", "grad_norm"):
        assert [x[key] for x in splash] == pytest.approx([x[key] for x in plain], abs=1e-4)
