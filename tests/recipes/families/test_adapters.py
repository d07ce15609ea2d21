"""Which modules an adapter has, and that it is never quietly left out."""

import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from remotetune import errors, recipes
from remotetune.recipes.data.packing import pack
from remotetune.recipes.engines.torch import loading
from remotetune.recipes.engines.torch.modules import expert_weights, grouped_matmul
from remotetune.recipes.models import tensors
from remotetune.recipes.models.lora import WEIGHTS_FILE, Adapter
from tests import oracles, tiny
from tests.recipes.engines import harness

TRAIN = {"steps": 2, "batch_size": 2, "learning_rate": 1e-2}


def eval_loss(model, folder):
    return oracles.loss(model, oracles.tokenizer_of(folder), tiny.ORDERS[20:24]).item()


@pytest.mark.parametrize(
    ("name", "targets", "expected"),
    [
        ("qwen3_moe", ["experts"], {"experts.gate_up_proj", "experts.down_proj"}),
        ("qwen3_moe", ["q_proj", "down_proj"], {"self_attn.q_proj", "experts.down_proj"}),
        ("qwen3_moe-sparse", ["gate_proj"], {"mlp.gate_proj", "experts.gate_up_proj"}),
        ("qwen3_moe-sparse", ["mlp.up_proj"], {"mlp.up_proj"}),
        ("gemma4_text-experts", ["router.proj"], {"router.proj"}),
    ],
)
def test_targets_name_experts_as_they_name_an_mlp(tune, checkpoint, name, targets, expected):
    result = tune(name, engine="torch", lora={"targets": targets, "rank": 3}, train=TRAIN)
    modules = Adapter.load(str(result.adapter)).weights
    assert {".".join(module.split(".")[-2:]) for module in modules} == expected
    found = eval_loss(oracles.load(checkpoint(name), result.adapter), result.adapter)
    assert found == pytest.approx(result.metrics["eval_loss"], abs=1e-4)


def test_experts_of_a_family_with_no_record_are_tuned_too(tune, checkpoint):
    result = tune("olmoe", engine="torch", lora={"dropout": 0.1}, train=TRAIN)
    assert len(Adapter.load(str(result.adapter)).experts) == 4
    found = eval_loss(oracles.load(checkpoint("olmoe"), result.adapter), result.adapter)
    assert found == pytest.approx(result.metrics["eval_loss"], abs=1e-4)


@pytest.mark.parametrize("name", ["mllama", "llama4_text", "gemma3n_text"])
def test_unusual_families_with_no_record_train_by_default(tune, checkpoint, name):
    result = tune(name, engine="torch", train=TRAIN)
    assert result.metrics["eval_loss"] != result.metrics["eval_loss_before"]
    found = eval_loss(oracles.load(checkpoint(name), result.adapter), result.adapter)
    assert found == pytest.approx(result.metrics["eval_loss"], abs=1e-4)


@pytest.mark.parametrize(("quantize", "bits"), [("nf4", 4.5), ("int8", 8.5)])
def test_experts_are_held_quantized(checkpoint, quantize, bits):
    loaded = harness.load("torch", checkpoint("qwen3_moe"), quantize=quantize)
    held = sum(x.nbytes for x in loaded.network.model.layers[0].mlp.experts.parameters())
    assert 8 * held / (6 * 3 * 64 * 64) == bits


def test_only_the_chosen_experts_are_computed(checkpoint, monkeypatch):
    monkeypatch.setattr(grouped_matmul, "_works", lambda *_: False)  # torch counts plain products.
    loaded = harness.load("torch", checkpoint("qwen3_moe"))
    [batch] = pack(harness.examples(checkpoint("qwen3_moe"), tiny.ORDERS[:1]), "tree", 2048)
    with FlopCounterMode(display=False) as counter:
        loaded.forward([[batch]])
    [counts] = (
        x for name, x in counter.get_flop_counts().items() if name.endswith("0.mlp.experts")
    )
    assert sum(counts.values()) == 2 * batch.tokens.size * 2 * 3 * 64 * 64


def test_an_adapter_of_the_language_model_alone_fits_the_multimodal_one(checkpoint, engine):
    folder = checkpoint("qwen3_5")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    text_only = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    (adapted := peft.get_peft_model(text_only, config)).save_pretrained("peft")
    rows = tiny.write_rows("eval.jsonl", tiny.ORDERS[20:24])
    scores = recipes.evaluate({"dtype": "float32"}, rows, adapter="peft", engine=engine)
    assert scores["eval_loss"] == pytest.approx(eval_loss(adapted, folder), abs=1e-4)


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    folder, output = checkpoint("qwen3_5_moe"), tmp_path_factory.mktemp("adapter")
    oracles.train_adapter(folder, output, tiny.ORDERS[:1], **oracles.text_targets(folder))
    return output


@pytest.mark.parametrize(
    "module",
    [
        "model.visual.blocks.0.attn.proj",
        "model.language_model.layers.0.self_attn.q_proj",
        "model.language_model.layers.0.mlp.experts.0.up_proj",
        "model.layers.0.linear_attn.out_proj",
    ],
    ids=["vision", "another-kind-of-layer", "one-expert", "named-twice"],
)
def test_a_key_that_the_model_does_not_take_is_an_error_in_every_use(
    tune, checkpoint, adapter, engine, module
):
    shutil.copytree(adapter, "peft")
    width = 16 if "visual" in module else 64
    pair = {"A": np.ones((4, width), np.float32), "B": np.ones((width, 4), np.float32)}
    more = {f"base_model.model.{module}.lora_{x}.weight": matrix for x, matrix in pair.items()}
    tensors.write(tensors.read(adapter / WEIGHTS_FILE) | more, Path("peft", WEIGHTS_FILE))
    folder, rows = checkpoint("qwen3_5_moe"), tiny.write_rows("rows.jsonl", tiny.ORDERS[:2])
    uses = [
        lambda: recipes.sample(folder, ["Hi"], adapter="peft", engine=engine),
        lambda: recipes.evaluate(folder, rows, adapter="peft", engine=engine),
        lambda: tune("qwen3_5_moe", model={"adapter": "peft"}, engine=engine),
        lambda: recipes.apply_lora(recipes.load_model(folder, engine=engine), adapter="peft"),
    ]
    if "visual" not in module and "experts" not in module:  # The files have those two matrices.
        uses.append(lambda: recipes.merge(folder, "peft", "merged"))
    for use in uses:
        with pytest.raises(errors.ModelError, match=rf"does not fit.*{module}"):
            use()


@pytest.mark.parametrize(("name", "quantize"), [("qwen3_5_moe", "none"), ("gpt_oss", "nf4")])
def test_the_building_blocks_adapt_experts_for_a_trainer_of_ones_own(checkpoint, name, quantize):
    settings = {"name": checkpoint(name), "quantize": quantize, "dtype": "float32"}
    model = recipes.apply_lora(recipes.load_model(settings, engine="torch"), rank=2, dropout=0.1)
    tokenizer = oracles.tokenizer_of(checkpoint(name))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-2)
    for _ in range(2):
        oracles.loss(model.train(), tokenizer, tiny.ORDERS[:2]).backward()
        optimizer.step()
    saved = recipes.save_adapter(model.eval(), "saved")
    loaded = Adapter.load(str(saved))
    assert loaded.experts
    assert all(b.any() for _, b in loaded.weights.values())
    rows = tiny.write_rows("eval.jsonl", tiny.ORDERS[20:24])
    scores = recipes.evaluate({}, rows, adapter=saved, engine="torch")
    assert scores["eval_loss"] == pytest.approx(eval_loss(model, saved), abs=1e-4)


def test_a_family_with_no_classifier_in_transformers_is_refused_on_torch(tune, monkeypatch):
    monkeypatch.setattr(loading, "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES", {})
    with pytest.raises(errors.ModelError, match=r"(?s)no classifier for gemma4.*engine='jax'"):
        tune("gemma4", task="classify", engine="torch")


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        # PEFT gives the experts' gate and input twice the rank.
        ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 20}}),
        ("llama", {"rank_pattern": {"q_proj": 9}, "use_rslora": True}),
    ],
)
def test_an_adapter_with_several_ranks_gives_the_loss_of_peft(checkpoint, name, lora):
    reference = oracles.train_adapter(checkpoint(name), "peft", tiny.ORDERS[:1], **lora)
    rows = tiny.write_rows("eval.jsonl", tiny.ORDERS[20:24])
    scores = recipes.evaluate({"dtype": "float32"}, rows, adapter="peft", engine="torch")
    assert scores["eval_loss"] == pytest.approx(eval_loss(reference, checkpoint(name)), abs=1e-4)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5"])
def test_pefts_all_linear_is_sent_to_a_merge_that_gives_its_loss(checkpoint, name):
    reference = oracles.train_adapter(checkpoint(name), "peft", tiny.ORDERS[:1])
    with pytest.raises(errors.ModelError, match="`remotetune merge` takes"):
        recipes.sample({}, ["Hi"], adapter="peft", engine="torch")
    merged = recipes.merge({}, "peft", "merged")
    expected = eval_loss(reference, checkpoint(name))
    assert eval_loss(oracles.load(merged), merged) == pytest.approx(expected, abs=1e-4)


def test_a_stack_too_large_for_one_call_is_dequantized_in_parts(checkpoint, monkeypatch):
    loaded = harness.load("torch", checkpoint("qwen3_moe"), quantize="nf4")
    stack = expert_weights.Stack.of(loaded.network.model.layers[0].mlp.experts, "down_proj")
    whole = stack.matrices(torch.float32)
    monkeypatch.setattr(expert_weights, "_MOST_AT_ONCE", 4 * 64 * 64)
    assert torch.equal(stack.matrices(torch.float32), whole)
