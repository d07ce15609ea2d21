"""Loads a transformers model, quantised if asked, and puts a PEFT adapter on it."""

import logging
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GenerationConfig
from transformers.pytorch_utils import Conv1D

from remotetune.errors import ConfigError, ModelError
from remotetune.recipes.adapter import Adapter, Shapes
from remotetune.recipes.models import Model
from remotetune.recipes.notices import without_loading_bars


def load_model(model: Model, device: torch.device, dtype: torch.dtype) -> Any:
    arguments: dict[str, Any] = {
        "dtype": dtype,
        "device_map": {"": device},
        "output_loading_info": True,
    }
    if model.settings.quantize == "nf4":
        arguments["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    elif model.settings.quantize == "int8":
        arguments["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True)
        logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_not_about_casting)
    if getattr(model.load_config().get_text_config(), "attn_logit_softcapping", None):
        arguments["attn_implementation"] = "eager"  # sdpa silently ignores the cap.
    with without_loading_bars():
        network, report = model.load_with(AutoModelForCausalLM, "weights", **arguments)
    if missing := sorted(report["missing_keys"]):
        # transformers fills these at random, and an adapter trained on that fits nothing.
        raise ModelError(
            f"{model.settings.name} lacks {len(missing)} weight(s) of a causal language model, "
            f"such as {missing[0]}.\n  Use a complete causal language model."
        )
    for module in network.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # On such a CPU, bitsandbytes repacks the weights at evaluation and training then fails.
            module.support_avx512bf16_for_cpu = False
    # A model's own sampling defaults, such as a repetition penalty, would set the engines apart.
    network.generation_config = GenerationConfig()
    return network.requires_grad_(False).eval()


def _is_not_about_casting(record: logging.LogRecord) -> bool:
    """bitsandbytes would say this at every int8 product."""
    return "inputs will be cast" not in record.getMessage()


def linear_shapes(network: Any) -> Shapes:
    """The linear modules of the language model's layers, without the head or an image encoder."""
    inside = set(network.get_decoder().modules()) - {network.get_output_embeddings()}
    # A Mamba mixer's fused kernel reads this weight past its adapter, so PEFT refuses it.
    inside -= {getattr(m, "out_proj", None) for m in inside if type(m).__name__.endswith("Mixer")}
    shapes = {}
    for name, module in network.named_modules():
        if module in inside and isinstance(module, torch.nn.Linear):
            shapes[name] = (module.in_features, module.out_features)
        elif module in inside and isinstance(module, Conv1D):
            shapes[name] = (module.nx, module.nf)
    return shapes


def apply_adapter(network: Any, adapter: Adapter, dropout: float) -> dict[str, tuple[Any, Any]]:
    """Add the adapter in place, and return each module's A and B as float32 parameters."""
    config = peft.LoraConfig(
        r=adapter.rank,
        lora_alpha=adapter.alpha,
        lora_dropout=dropout,
        target_modules=list(adapter.weights),
        fan_in_fan_out=any(
            isinstance(network.get_submodule(name), Conv1D) for name in adapter.weights
        ),
    )
    try:
        peft.inject_adapter_in_model(config, network)
    except ValueError as error:
        raise ConfigError(
            f"PEFT cannot adapt this model: {error}\n  Name other modules in lora.targets."
        ) from None
    parameters = {}
    for name, matrices in adapter.weights.items():
        layer = network.get_submodule(name)
        # Autocast narrows the input anyway, so PEFT's float32 copy of it would be wasted.
        layer.cast_input_dtype_enabled = False
        parameters[name] = (layer.lora_A["default"].weight, layer.lora_B["default"].weight)
        for parameter, matrix in zip(parameters[name], matrices, strict=True):
            parameter.data = torch.tensor(matrix, device=parameter.device)
    return parameters
