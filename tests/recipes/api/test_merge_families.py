"""Merging today's families: experts, multimodal checkpoints and those published quantized."""

import functools
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from remotetune import errors, recipes
from remotetune.recipes.models import sharded_weights
from tests import oracles, quantized, tiny

IDS = np.random.default_rng(0).integers(4, 400, (2, 30)).tolist()
ADAPTER = Path("peft/adapter_model.safetensors")
WEIGHTS = Path("base/model.safetensors")
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
SIZE = tiny.CONFIGS["mixtral"] | {"intermediate_size": 64, "moe_intermediate_size": 32}


def adapted(model, **lora):
    """With a random adapter of plain PEFT's on the language model, which it saves."""
    decoder = set(model.get_decoder().modules())
    linears = [
        name
        for name, module in model.named_modules()
        if module in decoder and type(module) is torch.nn.Linear
    ]
    has_experts = any(name.endswith(EXPERTS[0]) for name, _ in model.named_parameters())
    config = {"target_modules": linears, "target_parameters": EXPERTS if has_experts else None}
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **config | lora))
    torch.manual_seed(0)
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    tuned.save_pretrained("peft", save_embedding_layers=False)
    return tuned.eval()


def assert_merges(base, tuned, ids=IDS):
    merged = recipes.merge(base, "peft", "merged")
    ours = oracles.logits(oracles.load(merged), ids)
    np.testing.assert_allclose(ours, oracles.logits(tuned, ids), atol=1e-4, rtol=0)


def saved(kind, stacked=False, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZE | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained("base", save_original_format=not stacked)
    tiny.tokenizer().save_pretrained("base")
    return oracles.load("base")


def add_tensors(path, more):
    save_file(load_file(path) | more, path, {"format": "pt"})


@pytest.mark.parametrize(
    "name",
    [
        *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_moe", "qwen3_moe-sparse"),
        *("gemma4", "gemma4_text-experts", "gemma4_unified", "mistral3", "mixtral", "gpt_oss"),
    ],
)
def test_the_merged_model_gives_pefts_logits(checkpoint, name):
    assert_merges(checkpoint(name), adapted(oracles.load(checkpoint(name))))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2, "stacked": True}),
        ("qwen2_moe", {"num_experts": 4, "shared_expert_intermediate_size": 32}),
        ("glm4_moe", {"n_routed_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}),
    ],
)
def test_experts_of_a_family_with_no_record_merge(kind, settings):
    assert_merges("base", adapted(saved(kind, **settings)))


def test_experts_that_may_be_stored_transposed_are_refused_without_a_record():
    # The adapter has only their square matrix, which would fit either way.
    model = saved("llama4_text", num_local_experts=4, head_dim=16, intermediate_size_mlp=64)
    adapted(model, target_parameters=EXPERTS[1:])

    with pytest.raises(errors.ModelError, match=r"(?s)experts\.down_proj.*merge_and_unload"):
        recipes.merge("base", "peft", "merged")


def test_a_layers_experts_are_never_in_memory_together(monkeypatch):
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "moe_intermediate_size": 512}
    adapted(saved("qwen3_moe", num_local_experts=48, **sizes))
    monkeypatch.setattr(sharded_weights, "SHARD_BYTES", 2**20)
    recipes.merge("base", "peft", "imports")

    tracemalloc.start()
    recipes.merge("base", "peft", "merged")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < WEIGHTS.stat().st_size / 4


def test_an_adapter_of_the_language_model_alone_merges_into_the_multimodal_one(checkpoint):
    alone = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("qwen3_5"))

    assert_merges(checkpoint("qwen3_5"), adapted(alone))
    assert all(".language_model." not in key for key in load_file(ADAPTER))


def test_gemma_4s_second_table_grows_with_new_tokens(checkpoint):
    model, larger = oracles.load(checkpoint("gemma4")), tiny.tokenizer()
    larger.add_tokens([f"<{number}>" for number in range(12)])
    larger.save_pretrained("peft")
    model.resize_token_embeddings(len(larger), mean_resizing=False)
    table = model.model.language_model.embed_tokens_per_layer.weight.data
    table[tiny.VOCABULARY :] = table[: tiny.VOCABULARY].mean(0)
    tuned = adapted(model, trainable_token_indices=[448, 449, 450, 451])

    assert_merges(checkpoint("gemma4"), tuned, [[5, 451, 9, 448, 7]])


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_moe"])
def test_a_merged_classifier_gives_pefts_logits(checkpoint, name):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        checkpoint(name), num_labels=3
    )
    model.config.get_text_config().pad_token_id = 2

    assert_merges(checkpoint(name), adapted(model, task_type="SEQ_CLS"))


@pytest.mark.parametrize(
    "module", ["model.language_model.layers.5.self_attn.k_proj", "mtp.layers.0.self_attn.k_proj"]
)
def test_an_adapter_for_a_stored_matrix_that_the_model_leaves_out_is_refused(checkpoint, module):
    adapted(oracles.load(shutil.copytree(checkpoint("gemma4"), "base")))
    add_tensors(WEIGHTS, {f"{module}.weight": torch.ones(32, 64)})
    pair = {"A": torch.ones(4, 64), "B": torch.ones(32, 4)}
    add_tensors(ADAPTER, {f"base_model.model.{module}.lora_{x}.weight": pair[x] for x in pair})

    with pytest.raises(errors.ModelError, match=f"takes no adapter for {module}"):
        recipes.merge("base", "peft", "merged")


@pytest.mark.parametrize(
    ("key", "lora"),
    [
        ("model.other.token_adapter.trainable_tokens_delta", {"trainable_token_indices": [5]}),
        ("model.other.weight", {"task_type": "SEQ_CLS"}),
    ],
)
def test_rows_or_a_head_that_the_model_lacks_are_refused(checkpoint, key, lora):
    adapted(oracles.load(checkpoint("qwen3_5_text")), **lora)
    add_tensors(ADAPTER, {f"base_model.model.{key}": torch.ones(1, 64)})

    with pytest.raises(errors.ModelError, match=r"does not fit.*model\.other"):
        recipes.merge(checkpoint("qwen3_5_text"), "peft", "merged")


@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        ("qwen3_moe", quantized.fp8),
        ("mistral3", functools.partial(quantized.fp8, block=None)),
        ("gpt_oss", quantized.mxfp4),
    ],
)
def test_a_quantized_checkpoint_merges_into_a_plain_one(checkpoint, name, quantize):
    model = quantized.dequantized(quantize(checkpoint(name), "base"))

    assert_merges("base", adapted(model))
    assert "quantization_config" not in Path("merged/config.json").read_text()
    plain = load_file(Path(checkpoint(name), "model.safetensors"))
    assert load_file("merged/model.safetensors").keys() == plain.keys()


@pytest.mark.parametrize("rank", [0, 4])
def test_a_multimodal_model_keeps_what_text_does_not_use(tune, checkpoint, rank):
    base = Path(shutil.copytree(checkpoint("qwen3_5"), "base"))
    add_tensors(WEIGHTS, {"mtp.fc.weight": torch.randn(64, 128)})
    files = {
        "preprocessor_config.json": {"processor_class": "Qwen3VLProcessor"},
        "video_preprocessor_config.json": {"fps": 3},
        "processor_config.json": {"chat_template": "An old one."},
        "chat_template.json": {"chat_template": "Another old one."},
    }
    for name, settings in files.items():
        (base / name).write_text(json.dumps(settings))
    Path("new.jinja").write_text(template := "Hello. " + tiny.CHATML)
    model = {"name": "base", "chat_template": "new.jinja"}

    result = tune(model=model, lora={"rank": rank}, merge=True, engine="torch")

    folder = result.output / ("merged" if rank else "model")
    kept = {k: x for path in folder.glob("*.safetensors") for k, x in load_file(path).items()}
    for key, tensor in load_file(WEIGHTS).items():
        if key.startswith(("mtp.", "model.visual.")):
            assert torch.equal(kept[key], tensor), key
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        assert json.loads((folder / name).read_text()) == files[name]
    assert transformers.ProcessorMixin.get_processor_dict(folder)[0]["chat_template"] == template
    loss = oracles.loss(oracles.load(folder), oracles.tokenizer_of(folder), tiny.ORDERS[20:24])
    assert loss.item() == pytest.approx(result.metrics["eval_loss"], abs=1e-4)
