import gc
import weakref
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from remotetune.recipes.data.packing import pack
from remotetune.recipes.engines.torch.modules import fused, matmul, mlp, projections
from tests import oracles, tiny
from tests.recipes.engines import harness
from tests.recipes.engines.test_gradients import flat, step
from tests.recipes.families.matrix import has_experts

FUSED = tiny.families_with("fused_prefix", but=["gemma3"])


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", ["gate_proj"], ["up_proj"], ["down_proj"]])
def test_any_targets_get_the_gradients_of_peft(checkpoint, targets, onednn, monkeypatch):
    monkeypatch.setattr(matmul, "_prefers_onednn", lambda: onednn)
    folder, rows = checkpoint("llama-biased"), tiny.ORDERS[:3]
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    reference = peft.get_peft_model(oracles.load(folder), config)
    reference.save_pretrained("peft")
    oracles.loss(reference, oracles.tokenizer_of(folder), rows).backward()
    expected = flat({k: p.grad.numpy() for k, p in reference.named_parameters() if p.requires_grad})
    loaded = harness.load("torch", folder, "peft")
    _, gradient = step(loaded, harness.examples(folder, rows), "tree", 2048)
    np.testing.assert_allclose(gradient, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_dropout_and_nf4_get_the_gradients_of_peft_with_its_masks(
    checkpoint, quantize, checkpointing
):
    folder, rows = checkpoint("llama-biased"), tiny.ORDERS[:1]
    oracles.train_adapter(folder, "peft", rows)
    settings = {"lora": {"dropout": 0.3}, "train": {"gradient_checkpointing": checkpointing}}

    def gradient():
        loaded = harness.load("torch", folder, "peft", quantize=quantize, device="cpu", **settings)
        loaded.seed_dropout(3)
        return step(loaded, harness.examples(folder, rows), "tree", 2048)[1]

    with mock.patch.object(mlp, "forward", wraps=mlp.forward) as used:
        found = gradient()
    with mock.patch.object(fused, "install"):
        np.testing.assert_allclose(found, gradient(), atol=1e-5, rtol=0)
    assert used.called


def test_the_last_mlp_takes_only_the_tokens_that_predict_a_label(checkpoint):
    folder = checkpoint("llama")
    [batch] = pack(harness.examples(folder, tiny.ORDERS[:3]), "tree", 2048)
    with mock.patch.object(mlp, "forward", wraps=mlp.forward) as used:
        loaded = harness.load("torch", folder, device="cpu")
        loaded.forward([[batch]])
    first, last = (call.args[-1].shape[-2] for call in used.call_args_list[-2:])
    assert (first, last) == (batch.tokens.size, len(set(batch.nodes))) and last < first


def test_checkpointing_does_not_repeat_a_layers_last_product(checkpoint):
    folder, rows = checkpoint("llama"), tiny.ORDERS[:1]
    oracles.train_adapter(folder, "peft", rows)
    loaded = harness.load("torch", folder, "peft", train={"gradient_checkpointing": True})
    product = projections._Matrix.add_product
    with mock.patch.object(projections._Matrix, "add_product", autospec=True) as used:
        used.side_effect = product
        step(loaded, harness.examples(folder, rows), "tree", 2048)
    layer = loaded.network.model.layers[0].mlp
    weights = [call.args[0].weight for call in used.call_args_list]
    counts = [
        sum(x is y.base_layer.weight for x in weights) for y in (layer.up_proj, layer.down_proj)
    ]
    assert counts == [2, 1]


@pytest.mark.parametrize("name", [name for name in FUSED if not has_experts(name)])
def test_an_mlp_keeps_two_wide_tensors_where_transformers_keeps_four(checkpoint, name, monkeypatch):
    """transformers may rename the classes that the fused passes are chosen by."""
    sizes = {"intermediate_size": 88, "use_double_wide_mlp": False}  # As nothing else is wide.
    monkeypatch.setitem(tiny.CONFIGS, f"{name}-narrow", tiny.CONFIGS[name] | sizes)
    folder = checkpoint(f"{name}-narrow")
    oracles.train_adapter(folder, "peft", tiny.ORDERS[:1])
    [batch] = pack(harness.examples(folder, tiny.ORDERS[:1]), "tree", 2048)

    def kept_per_layer():
        loaded, kept = harness.load("torch", folder, "peft"), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            loaded._head.hidden(batch)
        config = loaded.network.config
        shape = (batch.tokens.size, config.intermediate_size)
        return len({x.data_ptr() for x in kept if x.shape[-2:] == shape}) / config.num_hidden_layers

    assert kept_per_layer() == 2
    monkeypatch.setattr(fused, "install", lambda _: None)
    assert kept_per_layer() == 4


def test_the_weights_go_with_the_engine_and_need_no_collection(checkpoint):
    oracles.train_adapter(checkpoint("llama"), "peft", tiny.ORDERS[:1])
    loaded = harness.load("torch", checkpoint("llama"), "peft")
    projection = loaded.network.model.layers[0].mlp.up_proj
    assert projection(torch.zeros(0, 64)).shape == (0, 96), "an expert may get no token"
    weight = weakref.ref(projection.base_layer.weight)
    gc.collect()
    gc.disable()
    try:
        del loaded, projection
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("smallest", [0.0, 0.01])
def test_a_norm_has_transformers_gradient_also_with_a_weight_of_zero(smallest):
    torch.manual_seed(0)
    norm = LlamaRMSNorm(8).requires_grad_(False)
    norm.weight[:3] = torch.tensor([smallest, -2, 0.3])
    x, grad_output = torch.randn(5, 8, requires_grad=True), torch.randn(5, 8)
    expected = torch.autograd.grad(norm(x), x, grad_output)
    fused.install(norm)
    assert "_Norm" in norm(x).grad_fn.name()
    torch.testing.assert_close(torch.autograd.grad(norm(x), x, grad_output), expected)
