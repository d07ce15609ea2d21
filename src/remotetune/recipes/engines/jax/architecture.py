"""A model's shape, from its config.json and never from its name. Imports no framework."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from remotetune.errors import ModelError
from remotetune.recipes.models.families import known_families
from remotetune.recipes.models.families.base import Family, JaxSupport, llama_linears
from remotetune.recipes.models.lora_targets import Shapes
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.text_config import TextConfig

NO_WINDOW = 2**30


@dataclass(frozen=True)
class Architecture:
    family: Family
    support: JaxSupport
    dtype: str
    # With the new tokens, and as the files have it.
    vocabulary: int
    stored_vocabulary: int
    # How many labels a classifier has, and otherwise 0.
    classes: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    attention_scale: float
    tied_head: bool
    logit_cap: float | None
    biased: frozenset[str]
    # One entry for each layer.
    windows: tuple[int, ...]
    frequencies: tuple[tuple[float, ...], ...]

    @classmethod
    def of(cls, model: Model, dtype: str, classes: int = 0) -> Self:
        support, outer = check_supported(model), model.load_config()
        config = outer.get_text_config()
        options = {key: getattr(config, key) for key in support.options}
        heads, rope = config.num_attention_heads, config.rope_parameters
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        kinds = options.get("layer_types", ["full_attention"] * config.num_hidden_layers)
        biased = {"q_proj", "k_proj", "v_proj"} if support.has_qkv_bias else set()
        if options.get("attention_bias"):
            biased |= {"q_proj", "k_proj", "v_proj", "o_proj"}
        if options.get("mlp_bias"):
            biased |= {"gate_proj", "up_proj", "down_proj"}
        return cls(
            family=model.family,
            support=support,
            dtype=dtype,
            vocabulary=model.embeddings,
            stored_vocabulary=config.vocab_size,
            classes=classes,
            width=config.hidden_size,
            mlp_width=config.intermediate_size,
            heads=heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            norm_eps=config.rms_norm_eps,
            attention_scale=options.get("query_pre_attn_scalar", head_dim) ** -0.5,
            tied_head=bool(outer.tie_word_embeddings),
            logit_cap=options.get("final_logit_softcapping"),
            biased=frozenset(biased),
            windows=tuple(
                config.sliding_window if kind == "sliding_attention" else NO_WINDOW
                for kind in kinds
            ),
            frequencies=tuple(
                _frequencies(model, rope.get(kind, rope), head_dim) for kind in kinds
            ),
        )

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def has_token_head(self) -> bool:
        """One that is not the embeddings."""
        return not (self.tied_head or self.classes)

    @property
    def prefix(self) -> str:
        """Where transformers puts the decoder in the model, which PEFT's names start with."""
        return self.family.layers_path.rpartition(".")[0]

    @property
    def tunix_sizes(self) -> dict[str, Any]:
        """What the configurations of Tunix's models have in common."""
        return {
            "num_layers": self.layers,
            "embed_dim": self.width,
            "hidden_dim": self.mlp_width,
            "num_heads": self.heads,
            "head_dim": self.head_dim,
            "num_kv_heads": self.kv_heads,
            "param_dtype": self.dtype,
        }

    @property
    def projections(self) -> Shapes:
        """The (inputs, outputs) of a layer's linear modules, under Hugging Face's names."""
        sizes = {"hidden_size": self.width, "intermediate_size": self.mlp_width}
        sizes |= {"num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads}
        return llama_linears(TextConfig(sizes | {"head_dim": self.head_dim}), 0)

    def module_names(self, projection: str) -> list[str]:
        """One projection's full name in each layer."""
        return [f"{self.family.layers_path}.{layer}.{projection}" for layer in range(self.layers)]

    @property
    def shapes(self) -> Shapes:
        projections = self.projections.items()
        return {name: shape for key, shape in projections for name in self.module_names(key)}


def check_supported(model: Model) -> JaxSupport:
    """Goes by config.json as it is written, so it needs no transformers."""
    if not (support := model.family.jax):
        *others, last = sorted({one.jax.name for one in known_families().values() if one.jax})
        runs = f"it runs {', '.join(others)} and {last}"
        raise _refusal(model, f"the {model.type!r} architecture; {runs}")
    if model.config.get("quantization_config"):
        raise _refusal(model, "weights that are stored quantized")
    given, (key, expected) = model.text_settings, support.activation
    if given.get(key, expected) != expected:
        raise _refusal(model, f"the activation {given[key]!r}")
    for feature in ("attn_logit_softcapping", "use_bidirectional_attention"):
        if given.get(feature):
            raise _refusal(model, feature)
    rope = given.get("rope_parameters") or given.get("rope_scaling") or {}
    for one in [value for value in rope.values() if isinstance(value, dict)] or [rope]:
        _check_rope(model, one)
    return support


def _check_rope(model: Model, rope: dict[str, Any]) -> None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
        raise _refusal(model, f"the rope settings {rope}")


def _frequencies(model: Model, rope: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    """The angle per position of each pair of a head's dimensions."""
    _check_rope(model, rope)
    kind = rope.get("rope_type", "default")
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        # Fast dimensions stay, slow ones are stretched by the factor, and those between blend.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        limits = rope["low_freq_factor"], rope["high_freq_factor"]
        frequencies *= np.interp(turns, limits, (1 / rope["factor"], 1))
    return tuple(frequencies.tolist())


def _refusal(model: Model, what: str) -> ModelError:
    return ModelError(
        f"The JAX engine cannot run {model.settings.name}: it does not support {what}.\n"
        "  The torch engine runs transformers' causal models and encoders: pass engine='torch'."
    )
