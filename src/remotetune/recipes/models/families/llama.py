"""Llama, and the families that have its linear modules and no close relative."""

from functools import partial

from remotetune.recipes.models.families.base import Family, GgufSupport, JaxSupport, llama_linears

_untied = partial(Family, linears=llama_linears, is_tied=False)
_ON_JAX = JaxSupport("Llama", ("attention_bias", "mlp_bias"))
_IN_GGUF = GgufSupport(
    "Llama",
    "llama",
    ("head_dim", "attention_bias", "mlp_bias"),
    rope_types=("default", "linear", "yarn", "llama3"),
    interleaves_rope=True,
)

FAMILIES = [
    _untied(
        "llama",
        supports_tp_pp=True,
        bears_float16=True,
        fused_prefix="Llama",
        jax=_ON_JAX,
        gguf=_IN_GGUF,
    ),
    _untied("granite", supports_tp_pp=True),
    _untied("olmo2"),
    Family("cohere", linears=llama_linears, bears_float16=True, supports_tp_pp=True),
    Family("smollm3", linears=llama_linears, bears_float16=True),
]
