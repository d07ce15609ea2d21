"""Loads a transformers model: quantized if asked, with room for new tokens, or with a new head."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from remotetune.errors import ModelError
from remotetune.recipes.data.labels import head_settings
from remotetune.recipes.engines.torch import deferred_weights, shard_loader
from remotetune.recipes.engines.torch.modules import expert_weights
from remotetune.recipes.engines.torch.tp_fsdp import local
from remotetune.recipes.messages.library_logs import without_loading_bars
from remotetune.recipes.models import stored_quantization
from remotetune.recipes.models.lora_targets import ROUTER, new_head_tensor
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.quantization import HEAD_MODULES
from remotetune.recipes.models.sharded_weights import has_safetensors


def load_model(
    model: Model,
    device: torch.device,
    dtype: torch.dtype,
    labels: Sequence[str] = (),
    seed: int = 0,
    *,
    for_fsdp: bool = False,
    is_frozen: bool = False,
    defers: bool = False,
) -> Any:
    """With `labels` it is a classifier, and `seed` draws what the files lack of its head.

    With `defers`, the layers' matrices may have no values until `deferred_weights.load`.
    """
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_not_cast_warning)
    arguments = _quantization_arguments(model, dtype, bool(labels), for_fsdp)
    arguments |= {"dtype": dtype, "device_map": {"": device}, "output_loading_info": True}
    if getattr(model.load_config().get_text_config(), "attn_logit_softcapping", None):
        arguments["attn_implementation"] = "eager"  # sdpa silently ignores the cap.
    loader = _causal_loader(model)
    if labels:
        _check_has_classifier(model)
        loader = transformers.AutoModelForSequenceClassification
        arguments |= head_settings(labels) | {"ignore_mismatched_sizes": True}
    has_experts = bool(model.text_config.experts)
    stacks_experts = is_frozen and device.type == "cpu" and has_experts and _is_readable(model)
    # transformers transposes a Conv1D to quantize it, and needs an int8 weight's values at once.
    defers = defers and not model.family.is_transposed and model.settings.quantize != "int8"
    defers = defers and _is_readable(model)
    for_experts = model.settings.quantize if model.quantizes_experts else "none"
    if stacks_experts or defers or stored_quantization.is_dequantized(model.config):
        loader = shard_loader.Loader(loader, model, stacks_experts, defers)
    with without_loading_bars(), expert_weights.quantizing(for_experts):
        network, report = model.load_with(loader, "weights", **arguments)
    for path, read in report.get("deferred", {}).items():
        deferred_weights.defer(network, path, read, for_experts)
    absent = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    head = head_parameters(network) if labels else {}
    if missing := sorted(absent - head.keys()):
        # transformers fills these at random, and an adapter trained on that fits nothing.
        raise ModelError(
            f"{model.settings.name} lacks {len(missing)} weight(s) that its config.json calls for, "
            f"such as {missing[0]}.\n  Use a complete model that suits the task."
        )
    network.requires_grad_(False)
    for name in absent:
        head[name].copy_(torch.from_numpy(new_head_tensor(name, tuple(head[name].shape), seed)))
    _make_room(network, model.embeddings)
    for module in network.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # On such a CPU, bitsandbytes repacks the weights at evaluation and training then fails.
            module.support_avx512bf16_for_cpu = False
    if labels:
        network.config.get_text_config().pad_token_id = model.tokenizer.pad_token_id
    return network.requires_grad_(False).eval()


def head_parameters(classifier: Any) -> dict[str, torch.Tensor]:
    """What lies outside the backbone, and BERT's pooler, which many checkpoints lack."""
    backbone = set(classifier.base_model.parameters())
    named = classifier.named_parameters()
    return {name: p for name, p in named if p not in backbone or ".pooler." in name}


def weight_bytes(network: Any, without: Collection[torch.Tensor] = ()) -> int:
    """What this process holds. transformers' own figure leaves out quantized weights' scales."""
    tensors = {*network.parameters(), *network.buffers()}.difference(without)
    total = sum(local(tensor).nbytes for tensor in tensors)
    for parameter in network.parameters():
        state = getattr(parameter, "quant_state", None)
        scales = getattr(state, "absmax", getattr(parameter, "SCB", None))
        total += 0 if scales is None else scales.nbytes
    return total


def without_weights(model: Model) -> Any:
    loader = transformers.AutoModel if model.is_encoder else _causal_loader(model)
    with torch.device("meta"):
        trusts = model.settings.trust_remote_code
        return loader.from_config(model.load_config(), trust_remote_code=trusts)


def _is_readable(model: Model) -> bool:
    """Whether it is in files that `Shards` is known to read."""
    is_known = model.family.linears and not stored_quantization.stays_quantized(model.config)
    return bool(is_known and has_safetensors(model.repository))


def _check_has_classifier(model: Model) -> None:
    if not (
        model.type in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES or "auto_map" in model.config
    ):
        raise ModelError(
            f"transformers has no classifier for {model.type}, which {model.settings.name} is.\n"
            "  Teach it to write the label with task='sft'"
            + (", or pass engine='jax'." if model.family.jax else ", or use another model.")
        )


def _causal_loader(model: Model) -> Any:
    """That of the class which the checkpoint names, so that an adapter's names fit that class.

    Of some multimodal models, AutoModelForCausalLM takes only the language model.
    """
    if model.is_multimodal:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _quantization_arguments(
    model: Model, dtype: torch.dtype, classifies: bool, for_fsdp: bool
) -> dict[str, Any]:
    if (kind := model.settings.quantize) == "none" or stored_quantization.stays_quantized(
        model.config
    ):
        return {}
    how: dict[str, Any] = {"load_in_8bit": True}
    if kind == "nf4":
        how = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        if for_fsdp:  # It takes only floats, so the packed bytes pose as those.
            how["bnb_4bit_quant_storage"] = dtype
    kept = HEAD_MODULES if classifies else None
    if model.text_config.experts and model.quantizes_experts:
        kept = [*(kept or ["lm_head"]), f".*{ROUTER.pattern}"]
    how["llm_int8_skip_modules"] = kept
    return {"quantization_config": transformers.BitsAndBytesConfig(**how)}


def _is_not_cast_warning(record: logging.LogRecord) -> bool:
    """bitsandbytes logs it at every int8 product, which would flood a user's own training loop."""
    return "inputs will be cast" not in record.getMessage()


def _make_room(network: Any, embeddings: int) -> None:
    """A new token starts as the mean of the others. transformers would draw it at random."""
    known = len(network.get_input_embeddings().weight)
    if embeddings <= known:
        return
    head = network.get_output_embeddings()
    if head is not None and head.weight is not network.get_input_embeddings().weight:
        network.config.tie_word_embeddings = False  # Resizing would tie them by the config.
    network.resize_token_embeddings(embeddings, mean_resizing=False)
    per_layer = getattr(network.get_decoder(), "embed_tokens_per_layer", None)  # Gemma 4's
    tables = network.get_input_embeddings(), network.get_output_embeddings(), per_layer
    for table in filter(None, tables):
        for parameter in table.parameters():
            parameter.data[known:] = parameter.data[:known].mean(0, dtype=torch.float32)
