import numpy as np
import pytest
import torch

from remotetune.recipes.data.packing import pack
from remotetune.recipes.engines import base
from remotetune.recipes.tasks.base import weighted_nll
from tests import oracles, tiny
from tests.recipes.engines import harness

# Unequal answers, a repeated row, and two answers to one prompt.
ROWS = [
    *tiny.ORDERS[:3],
    tiny.ORDERS[0],
    {"prompt": tiny.ORDERS[1]["prompt"], "completion": "No."},
    {"prompt": "Hi", "completion": tiny.ORDERS[4]["prompt"] * 3},
]
CHECKPOINTING = {"gradient_checkpointing": True}


def step(engine, examples, packing, micro_batch_tokens):
    engine.discard_gradient()
    weight = 1 / sum(example.labels for example in examples)
    surprise = base.Loss(weighted_nll, np.full((len(examples), 1), weight, np.float32))
    rounds = [[batch] for batch in pack(examples, packing, micro_batch_tokens)]
    loss = -weight * sum(scores.sum() for _, scores in engine.forward_backward(rounds, surprise)())
    return loss, flat(harness.gradients(engine))


def flat(gradients):
    return np.concatenate([gradients[name].ravel() for name in sorted(gradients)])


@pytest.mark.parametrize("name", ["llama", "gemma3_text-unusual"])
def test_every_layout_gives_the_loss_and_gradients_of_peft(checkpoint, engine, name):
    folder = checkpoint(name)
    reference = oracles.train_adapter(folder, "peft", tiny.ORDERS[5:7])
    expected_loss = oracles.loss(reference, oracles.tokenizer_of(folder), ROWS)
    expected_loss.backward()
    trained = (pair for pair in reference.named_parameters() if pair[1].requires_grad)
    expected = flat({name: parameter.grad.numpy() for name, parameter in trained})
    assert np.abs(expected).max() > 1e-2

    loaded = harness.load(engine, folder, "peft")
    examples = harness.examples(folder, ROWS)
    assert sum(example.labels for example in examples) > 128, "the head needs more than one chunk"
    for packing, micro_batch_tokens in [
        ("tree", 2048),
        ("tree", 128),
        ("concat", 128),
        ("none", 2048),
    ]:
        loss, gradient = step(loaded, examples, packing, micro_batch_tokens)
        assert loss == pytest.approx(expected_loss.item(), abs=1e-5), packing
        np.testing.assert_allclose(gradient, expected, atol=1e-5, rtol=0, err_msg=packing)


def test_dropout_acts_in_training_only_and_checkpointing_changes_nothing(checkpoint, engine):
    folder = checkpoint("llama")
    reference = oracles.train_adapter(folder, "peft", tiny.ORDERS[5:7])
    expected = oracles.loss(reference, oracles.tokenizer_of(folder), ROWS[:2]).item()
    examples = harness.examples(folder, ROWS[:2])
    [batch] = pack(examples, "tree", 2048)

    plain = harness.load(engine, folder, "peft", lora={"dropout": 0.5})
    plain.seed_dropout(7)
    first, second = (step(plain, examples, "tree", 2048) for _ in range(2))
    assert abs(first[0] - expected) > 1e-3
    assert abs(first[0] - second[0]) > 1e-4
    assert -plain.forward([[batch]])[0][1].mean() == pytest.approx(expected, abs=1e-5)

    checkpointed = harness.load(engine, folder, "peft", lora={"dropout": 0.5}, train=CHECKPOINTING)
    checkpointed.seed_dropout(7)
    np.testing.assert_allclose(
        step(checkpointed, examples, "tree", 2048)[1], first[1], atol=1e-5, rtol=0
    )


def test_checkpointing_runs_each_torch_layer_twice(checkpoint):
    folder = checkpoint("llama")
    oracles.train_adapter(folder, "peft", ROWS[:1])
    loaded = harness.load("torch", folder, "peft", train=CHECKPOINTING)
    calls = []
    loaded.network.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    step(loaded, harness.examples(folder, ROWS[:1]), "tree", 2048)
    assert len(calls) == 2


def test_the_torch_head_never_sees_more_than_a_chunk(checkpoint):
    folder = checkpoint("llama")
    oracles.train_adapter(folder, "peft", ROWS[:1])
    loaded = harness.load("torch", folder, "peft")
    examples = harness.examples(folder, tiny.ORDERS[:40])
    sizes = []
    loaded.network.lm_head.register_forward_hook(lambda *args: sizes.append(args[2].numel()))
    step(loaded, examples, "tree", 4096)
    assert max(sizes) == base.head_chunk(on_cpu=loaded.device.is_cpu) * tiny.VOCABULARY
    assert sum(sizes) == (sum(example.labels for example in examples) + 1) * tiny.VOCABULARY


def test_bfloat16_stays_close_to_float32_and_keeps_a_float32_adapter(checkpoint, engine):
    folder = checkpoint("gemma3_text-unusual")
    oracles.train_adapter(folder, "peft", tiny.ORDERS[5:7])
    examples = harness.examples(folder, ROWS[:2])
    wide, narrow = (
        harness.load(engine, folder, "peft", dtype=dtype) for dtype in ("float32", "bfloat16")
    )
    (loss, gradient), (narrow_loss, narrow_gradient) = (
        step(e, examples, "tree", 2048) for e in (wide, narrow)
    )
    assert narrow.weight_bytes() < 0.55 * wide.weight_bytes()
    assert narrow.can_pack(256, 64)
    assert narrow_loss == pytest.approx(loss, rel=1e-2)
    assert narrow_gradient.dtype == np.float32
    assert torch.cosine_similarity(torch.tensor(gradient), torch.tensor(narrow_gradient), 0) > 0.99
