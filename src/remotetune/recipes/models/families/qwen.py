"""Qwen2, Qwen3 and Qwen3.5, and their mixtures of experts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from remotetune.recipes.models.families.base import (
    Family,
    GgufSupport,
    JaxSupport,
    attention_linears,
    expert_linears,
    llama_linears,
    mixtral_linears,
    mlp_linears,
    vision_parameters,
)
from remotetune.recipes.models.lora_targets import Shapes
from remotetune.recipes.models.text_config import TextConfig


def _qwen3_moe(config: TextConfig, layer: int) -> Shapes:
    is_dense = layer in (config.settings.get("mlp_only_layers") or ()) or not config.experts
    is_dense |= (layer + 1) % (config.size("decoder_sparse_step") or 1) > 0
    return (llama_linears if is_dense else mixtral_linears)(config, layer)


def _qwen3_5(config: TextConfig, layer: int) -> Shapes:
    width, linears = config.width, attention_linears(config)
    if config.is_full_attention(layer, config.size("full_attention_interval") or 4):
        # Each head's query comes with a gate for its result.
        linears["self_attn.q_proj"] = (width, 2 * config.heads * config.head_dim)
    else:
        heads = config.size("linear_num_value_heads")
        keys = config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
        values = heads * config.size("linear_value_head_dim")
        linears = {
            "linear_attn.in_proj_qkv": (width, 2 * keys + values),
            "linear_attn.in_proj_z": (width, values),
            "linear_attn.in_proj_b": (width, heads),
            "linear_attn.in_proj_a": (width, heads),
            "linear_attn.out_proj": (values, width),
        }
    if not config.experts:
        return linears | mlp_linears(width, config.mlp_width)
    shared = mlp_linears(width, config.size("shared_expert_intermediate_size"), "mlp.shared_expert")
    return linears | expert_linears(config) | shared | {"mlp.shared_expert_gate": (width, 1)}


def _tower_parameters(config: Mapping[str, Any]) -> int:
    vision = TextConfig(config.get("vision_config") or {})
    merged = vision.width * vision.size("spatial_merge_size") ** 2
    return vision_parameters(config) + merged * (merged + vision.size("out_hidden_size"))


_QWEN2 = JaxSupport("Qwen2", ("layer_types",), has_qkv_bias=True)
_QWEN3 = JaxSupport("Qwen3", ("layer_types", "attention_bias"), has_qk_norm=True)
_QWEN3_MOE = replace(_QWEN3, options=("sliding_window", "attention_bias", "norm_topk_prob"))
_QWEN3_5 = JaxSupport("Qwen3.5", ("attention_bias",), has_qk_norm=True, has_partial_rope=True)
_QWEN2_IN_GGUF = GgufSupport("Qwen2", "qwen2", options=(), has_qkv_bias=True)
_QWEN3_IN_GGUF = GgufSupport("Qwen3", "qwen3", has_qk_norm=True)
_QWEN3_5_DEFAULTS = {
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}

_qwen = partial(
    Family, linears=llama_linears, is_tied=False, bears_float16=True, supports_tp_pp=True
)
_hybrid = partial(
    Family, defaults=_QWEN3_5_DEFAULTS, linears=_qwen3_5, is_tied=False, norm_offset=1, jax=_QWEN3_5
)
_multimodal = partial(
    Family, layers_path="model.language_model.layers", tower_parameters=_tower_parameters
)

FAMILIES = [
    _qwen("qwen2", fused_prefix="Qwen2", jax=_QWEN2, gguf=_QWEN2_IN_GGUF),
    _qwen("qwen3", fused_prefix="Qwen3", jax=_QWEN3, gguf=_QWEN3_IN_GGUF),
    Family("qwen3_moe", linears=_qwen3_moe, is_tied=False, fused_prefix="Qwen3Moe", jax=_QWEN3_MOE),
    _hybrid("qwen3_5_text", fused_prefix="Qwen3_5"),
    _hybrid("qwen3_5_moe_text", fused_prefix="Qwen3_5Moe"),
    _multimodal("qwen3_5", holds=("qwen3_5_text",)),
    _multimodal("qwen3_5_moe", holds=("qwen3_5_moe_text",)),
]
