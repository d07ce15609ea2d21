"""Gemma 4: two sizes of head, layers that borrow keys and values, and an input for each layer."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from remotetune.recipes.models.families.base import (
    Family,
    JaxSupport,
    attention_linears,
    expert_linears,
    mlp_linears,
    vision_parameters,
)
from remotetune.recipes.models.lora_targets import Shapes
from remotetune.recipes.models.text_config import TextConfig


def layer_config(config: TextConfig, layer: int) -> TextConfig:
    """With this layer's heads. transformers has saved those of full attention in two ways."""
    own: Mapping[str, Any] = {}
    if "per_layer_config" in config.settings:
        by_layer = config.settings["per_layer_config"] or {}
        own = {int(number): values for number, values in by_layer.items()}.get(layer, {})
    elif _is_full(config, layer):
        heads = config.size("attention_k_eq_v") and config.size("num_global_key_value_heads")
        own = {
            "head_dim": config.size("global_head_dim") or config.head_dim,
            "num_key_value_heads": heads or config.kv_heads,
        }
    return TextConfig({**config.settings, **own})


def _is_full(config: TextConfig, layer: int) -> bool:
    return config.is_full_attention(layer, 6) or layer == config.layers - 1


def _linears(config: TextConfig, layer: int) -> Shapes:
    width, linears = config.width, attention_linears(layer_config(config, layer))
    borrows = layer >= config.layers - config.size("num_kv_shared_layers")
    if borrows:
        del linears["self_attn.k_proj"]
    if borrows or (config.size("attention_k_eq_v") and _is_full(config, layer)):
        del linears["self_attn.v_proj"]
    is_double = borrows and config.size("use_double_wide_mlp")
    linears |= mlp_linears(width, config.mlp_width * (2 if is_double else 1))
    if narrow := config.size("hidden_size_per_layer_input"):
        linears |= {"per_layer_input_gate": (width, narrow)}
        linears |= {"per_layer_projection": (narrow, width)}
    if config.size("enable_moe_block"):
        linears |= {"router.proj": (width, config.experts)} | expert_linears(config, "experts")
    return linears


def _outer_linears(config: TextConfig) -> Shapes:
    inputs = config.layers * config.size("hidden_size_per_layer_input")
    return {"per_layer_model_projection": (config.width, inputs)} if inputs else {}


def _outer_tables(config: TextConfig) -> Shapes:
    inputs = config.layers * config.size("hidden_size_per_layer_input")
    tokens = config.size("vocab_size_per_layer_input")
    return {"embed_tokens_per_layer": (tokens, inputs)} if inputs else {}


def _tower_parameters(config: Mapping[str, Any]) -> int:
    vision, audio = (TextConfig(config.get(f"{x}_config") or {}) for x in ("vision", "audio"))
    positions = 2 * vision.size("position_embedding_size") * vision.width
    # Two MLPs, attention with relative keys, and a gated convolution.
    conformer = audio.size("num_hidden_layers") * (16 + 5 + 3) * audio.width**2
    return vision_parameters(config, mlp_matrices=3) + positions + conformer


_DEFAULTS = {"vocab_size": 262_144, "head_dim": 256, "global_head_dim": 512}
_PER_LAYER = {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144}
_ON_JAX = JaxSupport(
    "Gemma 4",
    ("layer_types", "attention_bias", "final_logit_softcapping"),
    layer="gemma4",
    activation=("hidden_activation", "gelu_pytorch_tanh"),
    layer_config=layer_config,
    has_qk_norm=True,
    has_value_norm=True,
    scales_scores=False,
)
_text = partial(
    Family,
    layer_norms=4,
    linears=_linears,
    outer_linears=_outer_linears,
    outer_tables=_outer_tables,
    jax=_ON_JAX,
)
_multimodal = partial(
    Family, layers_path="model.language_model.layers", tower_parameters=_tower_parameters
)

FAMILIES = [
    _text("gemma4_text", defaults=_DEFAULTS | _PER_LAYER, fused_prefix="Gemma4"),
    _text("gemma4_unified_text", defaults=_DEFAULTS, fused_prefix="Gemma4Unified"),
    _multimodal("gemma4", holds=("gemma4_text",)),
    _multimodal("gemma4_unified", holds=("gemma4_unified_text",)),
]
