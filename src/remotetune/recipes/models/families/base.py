"""The record of a model family, which the plan, the mesh, both engines and export read."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from remotetune.recipes.models.lora_targets import Shapes
from remotetune.recipes.models.text_config import TextConfig


def attention_linears(config: TextConfig) -> dict[str, tuple[int, ...]]:
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    return {
        "self_attn.q_proj": (config.width, queries),
        "self_attn.k_proj": (config.width, keys),
        "self_attn.v_proj": (config.width, keys),
        "self_attn.o_proj": (queries, config.width),
    }


def mlp_linears(width: int, inner: int, path: str = "mlp") -> dict[str, tuple[int, ...]]:
    return {
        f"{path}.gate_proj": (width, inner),
        f"{path}.up_proj": (width, inner),
        f"{path}.down_proj": (inner, width),
    }


def expert_linears(config: TextConfig, path: str = "mlp.experts") -> dict[str, tuple[int, ...]]:
    return {
        f"{path}.gate_up_proj": (config.experts, config.width, 2 * config.expert_width),
        f"{path}.down_proj": (config.experts, config.expert_width, config.width),
    }


def llama_linears(config: TextConfig, layer: int) -> Shapes:
    return attention_linears(config) | mlp_linears(config.width, config.mlp_width)


def mixtral_linears(config: TextConfig, layer: int) -> Shapes:
    return attention_linears(config) | expert_linears(config)


def vision_parameters(config: Mapping[str, Any], mlp_matrices: int = 2) -> int:
    """Of a vision transformer, from a patch's pixels on to the language model."""
    if not config.get("vision_config"):
        return 0
    vision, text = TextConfig(config["vision_config"]), TextConfig(config.get("text_config") or {})
    layer = 4 * vision.width + mlp_matrices * vision.mlp_width
    ends = 3 * vision.size("patch_size") ** 2 + text.width
    return vision.width * (vision.size("num_hidden_layers", "depth") * layer + ends)


@dataclass(frozen=True)
class JaxSupport:
    # As messages write it.
    name: str
    # The keys of config.json that the family obeys, of: attention_bias, mlp_bias, layer_types,
    # sliding_window (in every layer, unless it has layer_types), query_pre_attn_scalar,
    # final_logit_softcapping and norm_topk_prob.
    options: tuple[str, ...] = ()
    # The module of `engines/jax/layers/` that builds a layer.
    layer: str = "qwen3"
    # The key of config.json that names the activation, and the one that the layer has.
    activation: tuple[str, str] = ("hidden_act", "silu")
    # With the heads of the layer with this number.
    layer_config: Callable[[TextConfig, int], TextConfig] = lambda config, _: config
    has_qk_norm: bool = False
    has_value_norm: bool = False
    has_qkv_bias: bool = False
    has_sinks: bool = False
    # Whether it obeys `partial_rotary_factor`, and `llama_4_scaling_beta`, of its rope settings.
    has_partial_rope: bool = False
    has_growing_queries: bool = False
    # Whether attention divides its scores by the root of a head's width.
    scales_scores: bool = True


@dataclass(frozen=True)
class GgufSupport:
    # As messages write it.
    name: str
    # llama.cpp's name for it.
    architecture: str
    # The keys of config.json that llama.cpp obeys for it, of: head_dim, attention_bias, mlp_bias,
    # query_pre_attn_scalar and final_logit_softcapping.
    options: tuple[str, ...] = ("head_dim",)
    # The key of config.json that names the activation, and the one that llama.cpp has.
    activation: tuple[str, str] = ("hidden_act", "silu")
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    # Whether llama.cpp rotates neighbouring pairs of a head, where transformers pairs its halves.
    interleaves_rope: bool = False
    # The norms of a layer: transformers' name of each, and GGUF's.
    norms: tuple[tuple[str, str], ...] = (
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "ffn_norm"),
    )
    has_qk_norm: bool = False
    has_qkv_bias: bool = False
    # The last of every so many layers has full attention, and the others a sliding window. With
    # none, llama.cpp has no window.
    sliding_period: int | None = None
    # Whose root llama.cpp divides attention's scores by.
    score_divisor: Callable[[TextConfig], int] = lambda config: config.head_dim


@dataclass(frozen=True)
class Family:
    """The defaults are those of an unknown family, which still trains on torch."""

    model_type: str
    _: KW_ONLY
    # Whatever head it was saved with.
    is_encoder: bool = False
    # transformers' defaults for keys that its config.json may leave out.
    defaults: Mapping[str, int] = field(default_factory=dict, hash=False)
    # The linear modules and experts of the layer with this number. Without them, the plan has
    # torch build the model.
    linears: Callable[[TextConfig, int], Shapes] | None = None
    # Those of the decoder outside its layers, and its tables besides the embeddings and the head.
    outer_linears: Callable[[TextConfig], Shapes] = lambda _: {}
    outer_tables: Callable[[TextConfig], Shapes] = lambda _: {}
    # Of a multimodal model: the families of the language models that it may hold, the usual one
    # first. It takes that one's record, with its own name, `layers_path` and `tower_parameters`.
    holds: tuple[str, ...] = ()
    # How many its vision and audio encoders have, from config.json.
    tower_parameters: Callable[[Mapping[str, Any]], int] = vision_parameters
    layers_path: str = "model.layers"
    # Whether the head is the embeddings, unless config.json says.
    is_tied: bool = True
    has_position_embeddings: bool = False
    # Whether its files hold a linear module, or an expert's matrix, as [inputs, outputs].
    is_transposed: bool = False
    has_transposed_experts: bool = False
    # For the plan: how many norms of the model's width a layer has, besides those of experts.
    layer_norms: int = 2
    # What it adds to its norms' weights.
    norm_offset: int = 0
    # Whether its activations stay within float16's range, which `auto` then takes on a T4.
    bears_float16: bool = False
    # On torch. Its layers have Llama's projections, and pass on nothing but the hidden state.
    supports_tp_pp: bool = False
    # If its norms and gated MLP are Llama's or Gemma's, which torch fuses: what comes before
    # `RMSNorm` and `MLP` in the names of transformers' classes.
    fused_prefix: str | None = None
    jax: JaxSupport | None = None
    gguf: GgufSupport | None = None
