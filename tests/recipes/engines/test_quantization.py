import bitsandbytes
import numpy as np
import pytest
import torch

from remotetune import recipes
from tests import oracles, tiny
from tests.recipes.engines import harness


def test_nf4_takes_four_and_a_half_bits_on_torch(checkpoint):
    network = harness.load("torch", checkpoint("llama"), quantize="nf4").network
    linears = [module for module in network.model.modules() if isinstance(module, torch.nn.Linear)]
    stored = sum(
        module.weight.nbytes + module.weight.quant_state.absmax.nbytes for module in linears
    )
    assert len(linears) == 14
    assert 8 * stored / sum(module.in_features * module.out_features for module in linears) == 4.5
    assert not any(module.support_avx512bf16_for_cpu for module in linears)


def test_nf4_is_four_bit_arrays_with_tile_scales_on_jax(checkpoint):
    import jax.numpy as jnp
    import qwix

    [layers] = harness.load("jax", checkpoint("llama"), quantize="nf4").decoder.layers
    up, down = layers.mlp.up_proj.kernel.array, layers.mlp.down_proj.kernel.array
    assert (up.qvalue.dtype, up.qvalue.shape, up.scale.shape) == (
        jnp.uint4,
        (2, 64, 96),
        (2, 1, 96),
    )
    # 64 does not divide 96 inputs, so their tiles are 32.
    assert (down.qvalue.dtype, down.scale.shape) == (jnp.uint4, (2, 3, 64))
    assert layers.attn.k_proj.kernel.array.qvalue.dtype == jnp.uint4

    weight = oracles.load(checkpoint("llama")).model.layers[1].mlp.up_proj.weight.data
    theirs = bitsandbytes.functional.dequantize_4bit(
        *bitsandbytes.functional.quantize_4bit(weight, quant_type="nf4")
    )
    ours = qwix.dequantize(qwix.QArray(up.qvalue[...][1], up.scale[...][1], qtype="nf4"))
    np.testing.assert_allclose(ours.T, theirs.numpy(), atol=1e-6)


@pytest.mark.parametrize(
    ("quantize", "dtype"),
    [
        pytest.param("nf4", "float32", marks=pytest.mark.thorough),
        ("int8", "float32"),
        ("nf4", "bfloat16"),
    ],
)
def test_a_quantised_model_is_smaller_close_to_the_original_and_learns(
    checkpoint, engine, quantize, dtype, caplog
):
    folder, rows = checkpoint("qwen2"), tiny.ORDERS[:4]
    data = tiny.write_rows("rows.jsonl", rows)
    metrics = recipes.sft(
        model={"name": folder, "quantize": quantize, "dtype": dtype},
        data={"path": data, "eval": data},
        engine=engine,
        train={"steps": 8, "learning_rate": 1e-2, "eval_every": 2},
        samples=["Hi"],
        sample_tokens=2,
        verbose=True,  # Or nothing would be logged.
    ).metrics
    original = oracles.load(folder)
    loss = oracles.loss(original, oracles.tokenizer_of(folder), rows).item()
    assert 1e-5 < abs(metrics["eval_loss_before"] - loss) < 0.03 * loss
    assert metrics["eval_loss"] < 0.8 * loss
    unquantised = original.num_parameters() * getattr(torch, dtype).itemsize
    assert metrics["weight_bytes"] < 0.85 * unquantised
    assert "will be cast" not in caplog.text
