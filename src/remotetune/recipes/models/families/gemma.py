"""The Gemmas before the fourth."""

from dataclasses import replace
from functools import partial

from remotetune.recipes.models.families.base import Family, GgufSupport, JaxSupport, llama_linears
from remotetune.recipes.models.text_config import TextConfig


def _score_divisor(config: TextConfig) -> int:
    """llama.cpp knows the 27B by its number of layers."""
    return config.width // config.heads if config.layers == 62 else config.head_dim


# The files of the larger Gemma 3 models leave these out.
_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
}
_ON_JAX = JaxSupport(
    "Gemma 3",
    ("layer_types", "attention_bias", "query_pre_attn_scalar"),
    layer="gemma3",
    activation=("hidden_activation", "gelu_pytorch_tanh"),
    has_qk_norm=True,
)
# transformers does not cap the logits of the Gemma 3 that also reads images.
_TEXT_ON_JAX = replace(_ON_JAX, options=(*_ON_JAX.options, "final_logit_softcapping"))
_IN_GGUF = GgufSupport(
    "Gemma 3",
    "gemma3",
    ("head_dim", "query_pre_attn_scalar"),
    activation=_ON_JAX.activation,
    rope_types=("default", "linear"),
    norms=(
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "post_attention_norm"),
        ("pre_feedforward_layernorm", "ffn_norm"),
        ("post_feedforward_layernorm", "post_ffw_norm"),
    ),
    has_qk_norm=True,
    sliding_period=6,
    score_divisor=_score_divisor,
)
_TEXT_IN_GGUF = replace(_IN_GGUF, options=(*_IN_GGUF.options, "final_logit_softcapping"))
_gemma = partial(Family, linears=llama_linears, norm_offset=1)
_gemma3 = partial(
    _gemma, layer_norms=4, defaults=_DEFAULTS, supports_tp_pp=True, fused_prefix="Gemma3"
)

FAMILIES = [
    _gemma("gemma"),
    _gemma("gemma2", layer_norms=4, supports_tp_pp=True, fused_prefix="Gemma2"),
    _gemma3("gemma3", layers_path="model.language_model.layers", jax=_ON_JAX, gguf=_IN_GGUF),
    _gemma3("gemma3_text", jax=_TEXT_ON_JAX, gguf=_TEXT_IN_GGUF),
    *(Family(f"gemma3n{part}", defaults=_DEFAULTS) for part in ("", "_audio", "_text", "_vision")),
]
