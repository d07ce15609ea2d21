"""Today's families give what transformers and PEFT give, row by row."""

import numpy as np
import pytest
import torch

from remotetune.recipes.data.packing import pack
from remotetune.recipes.engines import base
from remotetune.recipes.models import peft_experts
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.tasks.base import weighted_nll
from tests import oracles, tiny
from tests.recipes.engines import harness
from tests.recipes.families import matrix

_LONG = " ".join(row["prompt"] for row in tiny.ORDERS[8:14])
# They branch before, and well after, the first cut into a recurrent layer's chunks.
ROWS = [
    *tiny.ORDERS[:2],
    tiny.ORDERS[0],
    {"prompt": _LONG, "completion": "No."},
    {"prompt": _LONG, "completion": tiny.ORDERS[4]["prompt"] * 4},
]


def step(engine, examples, packing):
    """The loss, and the gradient under the names and in the shapes of PEFT's file."""
    engine.discard_gradient()
    weight = 1 / sum(example.labels for example in examples)
    loss = base.Loss(weighted_nll, np.full((len(examples), 1), weight, np.float32))
    groups = [[batch] for batch in pack(examples, packing, 2048)]
    total = sum(logprobs.sum() for _, logprobs in engine.forward_backward(groups, loss)())
    gradient = engine.initial.with_values(harness.gradients(engine))
    return -weight * total, Adapter(1, 1, peft_experts.packed(gradient.weights)).tensors()


def by_peft(reference, folder):
    loss = oracles.loss(reference, oracles.tokenizer_of(folder), ROWS)
    reference.zero_grad()
    loss.backward()
    trained = ((name, x) for name, x in reference.named_parameters() if x.requires_grad)
    return loss.item(), {
        name.replace(".default", ""): x.grad.float().numpy() for name, x in trained
    }


def assert_matches(found, expected, rtol=0):
    assert max(np.abs(x).max() for x in expected[1].values()) > 1e-2
    assert found[0] == pytest.approx(expected[0], abs=1e-5)
    assert found[1].keys() == expected[1].keys()
    for name, gradient in expected[1].items():
        np.testing.assert_allclose(found[1][name], gradient, atol=1e-5, rtol=rtol, err_msg=name)


def trained_by_peft(folder):
    return oracles.train_adapter(folder, "peft", tiny.ORDERS[5:6], **oracles.text_targets(folder))


@pytest.mark.parametrize("name", matrix.models(matrix.USUAL + matrix.OTHERS))
def test_a_tree_gives_the_loss_and_gradients_of_each_row_alone(checkpoint, engine, name):
    folder = checkpoint(name)
    reference = trained_by_peft(folder)
    loaded, examples = harness.load(engine, folder, "peft"), harness.examples(folder, ROWS)
    assert len(examples[3].sequences[0].ids) > 100
    assert loaded.can_pack(512, 200)
    tree = step(loaded, examples, "tree")
    assert_matches(tree, step(loaded, examples, "none"))
    # In float32, PEFT's own rounding takes most of the tolerance. Only eager experts take float64.
    reference.double().set_experts_implementation("eager")
    # Linear attention stays in float32, and magnifies rounding by normalizing results near zero.
    assert_matches(tree, by_peft(reference, folder), rtol=1e-4 * name.startswith("qwen3_5"))


@pytest.mark.parametrize("name", matrix.models(["qwen3_5_moe_text", "gemma4"]))
def test_checkpointing_and_rows_end_to_end_change_nothing(checkpoint, engine, name):
    trained_by_peft(folder := checkpoint(name))
    loaded = harness.load(engine, folder, "peft", train={"gradient_checkpointing": True})
    examples = harness.examples(folder, ROWS)
    expected = step(harness.load(engine, folder, "peft"), examples, "tree")
    assert_matches(step(loaded, examples, "concat"), expected)


@pytest.mark.parametrize("name", matrix.models(matrix.USUAL + matrix.OTHERS))
def test_the_logits_of_a_packed_row_on_torch_are_those_of_transformers(checkpoint, name):
    [example] = harness.examples(checkpoint(name), ROWS[-1:])
    [batch] = pack([example], "tree", 2048)
    head = harness.load("torch", checkpoint(name))._head
    with torch.no_grad():
        found = head.logits(head.hidden(batch)).numpy()
    expected = oracles.logits(oracles.load(checkpoint(name)), batch.tokens.tolist())
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", matrix.models(["qwen3_5_moe_text"]))
def test_bfloat16_packs_and_strays_about_as_far_as_with_peft(checkpoint, engine, name):
    reference = trained_by_peft(folder := checkpoint(name))
    narrow = harness.load(engine, folder, "peft", dtype="bfloat16")
    assert narrow.can_pack(512, 200)
    loss, exact = by_peft(reference, folder)
    found = step(narrow, harness.examples(folder, ROWS), "tree")
    ours, theirs = (
        sum(np.square(gradients[key] - exact[key]).sum() for key in exact) ** 0.5
        for gradients in (found[1], by_peft(reference.bfloat16(), folder)[1])
    )
    assert found[0] == pytest.approx(loss, rel=1e-2)
    assert ours < 2 * theirs
