"""Qwen2 and Qwen3."""

from functools import partial

from remotetune.recipes.models.families.base import Family, JaxSupport, llama_linears

_qwen = partial(Family, linears=llama_linears, is_tied=False, supports_tp_pp=True)
_QWEN2 = JaxSupport("Qwen2", ("layer_types",), has_qkv_bias=True)
_QWEN3 = JaxSupport("Qwen3", ("layer_types", "attention_bias"), has_qk_norm=True)

FAMILIES = [
    _qwen("qwen2", fused_prefix="Qwen2", jax=_QWEN2),
    _qwen("qwen3", fused_prefix="Qwen3", jax=_QWEN3),
]
