"""Mistral, Ministral and Mixtral."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from remotetune.recipes.models.families.base import (
    Family,
    GgufSupport,
    JaxSupport,
    llama_linears,
    mixtral_linears,
    vision_parameters,
)
from remotetune.recipes.models.text_config import TextConfig


def _tower_parameters(config: Mapping[str, Any]) -> int:
    projector = TextConfig(config.get("text_config") or {}).width ** 2
    return vision_parameters(config, mlp_matrices=3) + projector


# transformers reads a Mistral with `layer_types` as a Ministral, which obeys them.
_MISTRAL = JaxSupport("Mistral", ("sliding_window", "layer_types"))
_MINISTRAL3 = JaxSupport("Ministral 3", ("sliding_window",), has_growing_queries=True)
_MIXTRAL = JaxSupport("Mixtral", ("sliding_window",))
_IN_GGUF = GgufSupport("Mistral", "llama", interleaves_rope=True)
_family = partial(Family, is_tied=False, bears_float16=True)
_dense = partial(_family, linears=llama_linears, supports_tp_pp=True)

FAMILIES = [
    _dense("mistral", fused_prefix="Mistral", jax=_MISTRAL, gguf=_IN_GGUF),
    _dense("ministral3", defaults={"head_dim": 128}, fused_prefix="Ministral3", jax=_MINISTRAL3),
    Family(
        "mistral3",
        holds=("mistral", "ministral3"),
        layers_path="model.language_model.layers",
        tower_parameters=_tower_parameters,
    ),
    _family("mixtral", linears=mixtral_linears, fused_prefix="Mixtral", jax=_MIXTRAL),
]
