"""A model's config.json as llama.cpp's hyperparameters, if llama.cpp would compute the same."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from remotetune.recipes.models.families import known_families
from remotetune.recipes.models.families.base import GgufSupport
from remotetune.recipes.models.gguf import rope
from remotetune.recipes.models.gguf.refusal import refusal
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.text_config import TextConfig

# Each changes what some family computes, if it is set.
_OPTIONS = ("attention_bias", "mlp_bias", "attn_logit_softcapping", "use_bidirectional_attention")


def check_architecture(model: Model) -> GgufSupport:
    """Needs no transformers."""
    if not (support := model.family.gguf):
        *names, last = sorted({one.gguf.name for one in known_families().values() if one.gguf})
        raise refusal(
            f"{model.settings.name} is of the type {model.type}, and export knows "
            f"{', '.join(names)} and {last}",
            "Use `remotetune merge`, and give its result to llama.cpp's convert_hf_to_gguf.py.",
        )
    has_code = any(name.startswith("AutoModel") for name in model.config.get("auto_map") or ())
    if has_code and model.settings.trust_remote_code:
        raise refusal(f"{model.settings.name} runs code of its own, which llama.cpp does not")
    _check_settings(support, model.text_config)
    return support


def _check_settings(support: GgufSupport, config: TextConfig) -> None:
    settings = config.settings
    key, activation = support.activation
    ignored = [name for name in _OPTIONS if settings.get(name) and name not in support.options]
    if settings.get(key, activation) != activation:
        ignored.append(key)
    if "head_dim" not in support.options and config.head_dim * config.heads != config.width:
        ignored.append("head_dim")
    if period := support.sliding_period:
        own = config.size("sliding_window_pattern") or period
        layers = range(config.layers)
        if any(config.is_full_attention(n, own) != (n % period == period - 1) for n in layers):
            ignored.append(
                "layer_types" if settings.get("layer_types") else "sliding_window_pattern"
            )
    if ignored:
        raise refusal(
            f"config.json sets {ignored[0]} to {settings[ignored[0]]!r}, which llama.cpp ignores "
            f"for {support.name}"
        )
    rope.check(settings, support)


@dataclass(frozen=True)
class Architecture:
    support: GgufSupport
    # With transformers' defaults filled in.
    config: TextConfig
    # The rows of the embedding table.
    vocabulary: int
    is_tied: bool
    norm_offset: int

    @classmethod
    def of(cls, model: Model) -> Self:
        support, loaded = check_architecture(model), model.load_config()
        config = TextConfig(loaded.get_text_config().to_dict())
        _check_settings(support, config)
        is_tied = getattr(loaded, "tie_word_embeddings", False)
        return cls(support, config, model.embeddings, is_tied, model.family.norm_offset)

    def obeyed(self, option: str) -> Any:
        return self.config.settings.get(option) if option in self.support.options else None

    @property
    def missing_window(self) -> int | None:
        """A sliding window that llama.cpp lacks. It changes nothing in a context no longer."""
        settings, window = self.config.settings, self.config.size("sliding_window")
        slides = "sliding_attention" in (settings.get("layer_types") or ["sliding_attention"])
        is_missing = slides and not self.support.sliding_period
        return window if is_missing and 0 < window < settings["max_position_embeddings"] else None

    @property
    def query_scale(self) -> float:
        """What makes llama.cpp's scale of the attention scores the model's own."""
        own = self.obeyed("query_pre_attn_scalar") or self.config.head_dim
        return math.sqrt(self.support.score_divisor(self.config) / own)

    @property
    def metadata(self) -> Mapping[str, object]:
        config, settings = self.config, self.config.settings
        values: dict[str, object] = {
            "vocab_size": self.vocabulary,
            "context_length": self.missing_window or settings["max_position_embeddings"],
            "embedding_length": config.width,
            "block_count": config.layers,
            "feed_forward_length": config.mlp_width,
            "attention.head_count": config.heads,
            "attention.head_count_kv": config.kv_heads,
            "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim,
            "attention.layer_norm_rms_epsilon": float(settings["rms_norm_eps"]),
            **rope.metadata(config),
        }
        if self.support.sliding_period:
            values["attention.sliding_window"] = settings["sliding_window"]
        if cap := self.obeyed("final_logit_softcapping"):
            values["final_logit_softcapping"] = float(cap)
        return {f"{self.support.architecture}.{key}": value for key, value in values.items()}
