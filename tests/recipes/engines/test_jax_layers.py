"""Recurrent layers, experts and shared keys on JAX, against transformers, PEFT and bitsandbytes."""

import bitsandbytes
import numpy as np
import peft
import pytest
import torch
import transformers

from remotetune.recipes.engines.dimensions import dimensions_of
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.lora_targets import routers
from tests import oracles, tiny
from tests.recipes.engines import harness
from tests.recipes.engines.test_gradients import step

# Rows that part within a block of the delta rule and after one, and a row that others continue.
_OPENING = " ".join(row["prompt"] for row in tiny.ORDERS[:2])
ROWS = [
    {"prompt": _OPENING, "completion": tiny.ORDERS[0]["completion"]},
    {"prompt": _OPENING, "completion": "No."},
    {"prompt": f"{_OPENING} Hi", "completion": "Yes."},
    tiny.ORDERS[0],
    tiny.ORDERS[4],
]
IDS = np.random.default_rng(0).integers(4, tiny.VOCABULARY - 8, (2, 40)).tolist()
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def matrix(quick, thorough):
    return [*quick, *(pytest.param(name, marks=pytest.mark.thorough) for name in thorough)]


USUAL = ["qwen3_5_moe", "gemma4"]
DEEP = ["qwen3_5_moe_text-deep", "gemma4_text-deep"]
OTHERS = ["qwen3_5_text", "gemma4_text-experts", "gemma4_unified", "qwen3_moe-sparse", "gpt_oss"]


@pytest.fixture(autouse=True)
def _deep_models(monkeypatch):
    """As in real models, a period repeats, and has several layers of one shape."""
    for name, usual, periods, more in [
        ("gemma4_text", "sliding_attention", 4, {"num_kv_shared_layers": 6}),
        ("qwen3_5_moe_text", "linear_attention", 2, {}),
    ]:
        kinds = [usual, usual, "full_attention"] * periods
        sizes = {"layer_types": kinds, "num_hidden_layers": len(kinds), **more}
        monkeypatch.setitem(tiny.CONFIGS, f"{name}-deep", tiny.CONFIGS[name] | sizes)


def peft_adapter(folder):
    """On every linear module of the language model, routers included, and on the experts."""
    model = oracles.load(folder)
    inner = set(model.get_decoder().modules())
    linears = [x for x, m in model.named_modules() if m in inner and isinstance(m, torch.nn.Linear)]
    experts = [x for x, _ in model.named_parameters() if x.endswith(tuple(EXPERTS))]
    targets = {"target_modules": linears, "target_parameters": experts or None}
    return oracles.train_adapter(folder, "peft", tiny.ORDERS[5:6], **targets)


def backward(model, folder):
    loss = oracles.loss(model, oracles.tokenizer_of(folder), ROWS)
    loss.backward()
    return loss.item()


def assert_close(found, expected, atol):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(
            found[name], values, atol=atol, rtol=0, err_msg=name, strict=True
        )


@pytest.mark.parametrize("name", matrix(USUAL, OTHERS))
def test_a_tree_gives_the_loss_and_gradients_of_peft_row_by_row(checkpoint, name):
    reference = peft_adapter(folder := checkpoint(name))
    expected_loss = backward(reference, folder)
    for parameter in reference.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.grad
    reference.save_pretrained("gradients")

    engine = harness.load("jax", folder, "peft")
    assert engine.lora_targets.linears == dimensions_of(engine._setup.model).linears
    loss, _ = step(engine, harness.examples(folder, ROWS), "tree", 2048)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_close(harness.gradients(engine), Adapter.load("gradients").tensors(), 1e-5)


@pytest.mark.parametrize(
    "name", matrix(["gpt_oss", "qwen3_5_text"], ["gemma4", "gemma4_text-experts", "qwen3_5_moe"])
)
def test_full_tuning_has_the_gradients_and_adafactor_state_of_transformers(checkpoint, name):
    reference = oracles.load(folder := checkpoint(name))
    backward(reference, folder)
    trained = {key: p for key, p in reference.named_parameters() if p.grad is not None}
    settings = {"lora": {"rank": 0}, "train": {"optimizer": "adafactor", "weight_decay": 0}}
    engine = harness.load("jax", folder, **settings)
    step(engine, harness.examples(folder, ROWS), "tree", 2048)
    gradients = harness.gradients(engine)
    assert_close(gradients, {key: p.grad.numpy() for key, p in trained.items()}, 1e-5)

    optimizer = transformers.optimization.Adafactor(
        trained.values(), lr=0.01, scale_parameter=False, relative_step=False
    )
    for key, parameter in trained.items():  # It would blow up the rounding of a zero gradient.
        parameter.grad = torch.tensor(gradients[key].copy())
    optimizer.step()
    engine.optim_step(0.01, 1.0)
    weights, state = engine.trainable_state(), engine.optimizer_state()
    assert_close(weights, {key: p.detach().numpy() for key, p in trained.items()}, 1e-5)
    for key, parameter in trained.items():
        for part in optimizer.state[parameter].keys() - {"RMS"}:
            expected = optimizer.state[parameter][part]
            assert state[f"{key}.{part}"].shape == np.shape(expected)
            np.testing.assert_allclose(state[f"{key}.{part}"], expected, rtol=1e-4, atol=1e-20)
    engine.restore(weights, state)
    assert_close(engine.optimizer_state(), state, 0)


@pytest.mark.parametrize("name", matrix(DEEP, USUAL + OTHERS))
def test_prompts_of_unequal_lengths_get_the_answers_of_transformers(checkpoint, name):
    reference = peft_adapter(folder := checkpoint(name))
    prompts = [IDS[0] + IDS[1], IDS[0][:2], IDS[1][:19]]
    found = harness.generate(harness.load("jax", folder, "peft"), prompts, 6)
    for prompt, answer in zip(prompts, found, strict=True):
        [logits] = oracles.logits(reference, [prompt + answer])
        assert answer == logits[len(prompt) - 1 : -1].argmax(-1).tolist()
        assert len(answer) == 6


@pytest.mark.parametrize(
    "name", matrix(["gemma4_text-experts", "qwen3_5_text"], ["gemma4", "qwen3_5_moe", "gpt_oss"])
)
def test_nf4_rounds_all_but_the_routers_as_bitsandbytes_does(checkpoint, name):
    """The adapter's rank is Qwen3.5's number of heads, so some A has the shape of its kernel."""
    peft_adapter(checkpoint(name))
    engine = harness.load("jax", checkpoint(name), "peft", quantize="nf4")
    reference, linears = oracles.load(checkpoint(name)), engine.lora_targets.linears
    for key, parameter in reference.named_parameters():
        if key.removesuffix(".weight") in linears.keys() - routers(linears):
            weight = parameter.data.mT if key in linears and name == "gpt_oss" else parameter.data
            packed = bitsandbytes.functional.quantize_4bit(weight.contiguous(), quant_type="nf4")
            weight.copy_(bitsandbytes.functional.dequantize_4bit(*packed))
    expected = oracles.logits(peft.PeftModel.from_pretrained(reference, "peft"), IDS)
    np.testing.assert_allclose(harness.jax_logits(engine, IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4", "gemma4_text-experts", "gpt_oss"])
@pytest.mark.parametrize(
    ("settings", "similarity"),
    [
        ({"dtype": "bfloat16"}, 0.8),
        ({"quantize": "int8", "dtype": "float16"}, 0.8),
        ({"lora": {"dropout": 1e-4}, "train": {"gradient_checkpointing": True}}, 0.9),
    ],
)
def test_other_settings_stay_close(checkpoint, name, settings, similarity):
    peft_adapter(folder := checkpoint(name))
    examples = harness.examples(folder, ROWS)
    engines = [harness.load("jax", folder, "peft", **own) for own in ({}, settings)]
    (loss, gradient), (other_loss, other) = (step(x, examples, "tree", 2048) for x in engines)
    assert [key for key, values in harness.gradients(engines[1]).items() if not values.any()] == []
    assert other_loss == pytest.approx(loss, rel=2e-2)
    assert torch.cosine_similarity(torch.tensor(gradient), torch.tensor(other), 0) > similarity


def test_the_gradient_of_an_experts_bias_counts_every_row_in_bfloat16():
    """Added up in bfloat16, ones stop at 256."""
    import jax

    from remotetune.recipes.engines.jax.modules import experts

    bias, chosen = jax.numpy.zeros((2, 1), "bfloat16"), np.arange(4096) % 2
    gradient = jax.grad(lambda x: experts._by_row(x, chosen).sum())(bias)
    assert gradient.tolist() == [[2048], [2048]]
