"""Rotary position embeddings, as llama.cpp describes and lays them out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from remotetune.recipes.models.families.base import GgufSupport
from remotetune.recipes.models.gguf.refusal import refusal
from remotetune.recipes.models.rope import rope_of
from remotetune.recipes.models.tensors import Tensor
from remotetune.recipes.models.text_config import TextConfig

# The only value of each that is exported.
_FIXED = {
    "partial_rotary_factor": 1,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
}


def check(settings: Mapping[str, Any], support: GgufSupport) -> None:
    """`settings` may be those of a config.json from before transformers 5."""
    full, sliding = _parameters(settings)
    for parameters, known in ((full, support.rope_types), (sliding, ("default",))):
        if _type(parameters) not in known:
            raise refusal(
                f"the model has the rope type {_type(parameters)!r}, where a {support.name} in "
                f"GGUF has {' or '.join(known)}"
            )
        for key, fixed in _FIXED.items():
            if (value := parameters.get(key, settings.get(key))) not in (None, fixed):
                raise refusal(f"the model's rope sets {key} to {value!r}, which llama.cpp ignores")


def metadata(config: TextConfig) -> dict[str, object]:
    full, sliding = _parameters(config.settings)
    values: dict[str, object] = {
        "dimension_count": config.head_dim,
        "freq_base": float(full["rope_theta"]),
    }
    if sliding:  # llama.cpp reads the first, and Ollama the second.
        values |= dict.fromkeys(("freq_base_swa", "local.freq_base"), float(sliding["rope_theta"]))
    if (kind := _type(full)) in ("linear", "yarn"):
        longest = config.size("max_position_embeddings")
        original = full.get("original_max_position_embeddings") or longest
        factor = full.get("factor") or longest / original
        values |= {"scaling.type": kind, "scaling.factor": float(factor)}
        values |= {"scaling.original_context_length": original} if kind == "yarn" else {}
    return {f"rope.{key}": value for key, value in values.items()}


def frequency_divisors(config: TextConfig) -> Tensor | None:
    """Llama 3's scaling, which GGUF holds as a tensor."""
    full, _ = _parameters(config.settings)
    if _type(full) != "llama3":
        return None
    plain = rope_of({"rope_theta": full["rope_theta"]}, config.head_dim)
    divisors: Tensor = np.divide(plain.frequencies, rope_of(full, config.head_dim).frequencies)
    return divisors


def interleaved(tensor: Tensor, head_dim: int) -> Tensor:
    """With the two halves of each head's rows taken in turn."""
    halves = tensor.reshape(-1, 2, head_dim // 2, *tensor.shape[1:])
    return halves.swapaxes(1, 2).reshape(tensor.shape)


def _parameters(settings: Mapping[str, Any]) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Those of the layers with full attention, and those of the others if they have their own."""
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    return given.get("full_attention", given), given.get("sliding_attention") or {}


def _type(parameters: Mapping[str, Any]) -> str:
    return str(parameters.get("rope_type") or parameters.get("type") or "default")
