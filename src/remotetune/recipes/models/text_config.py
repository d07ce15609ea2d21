"""What config.json says of a language model's sizes, read without transformers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TextConfig:
    settings: Mapping[str, Any]

    def size(self, *keys: str) -> int:
        """The first of these that is given, or else 0."""
        sizes = map(self.settings.get, keys)
        return next((size for size in sizes if isinstance(size, int)), 0)

    @property
    def width(self) -> int:
        return self.size("hidden_size", "n_embd", "d_model", "dim") or 1

    @property
    def layers(self) -> int:
        return self.size("num_hidden_layers", "n_layer", "n_layers", "num_layers") or 1

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads", "n_head", "n_heads", "num_heads") or 1

    @property
    def kv_heads(self) -> int:
        return self.size("num_key_value_heads") or self.heads

    @property
    def head_dim(self) -> int:
        return self.size("head_dim") or self.width // self.heads

    @property
    def mlp_width(self) -> int:
        return self.size("n_inner", "intermediate_size", "hidden_dim", "ffn_dim") or 4 * self.width

    @property
    def experts(self) -> int:
        return self.size("num_local_experts", "num_experts", "n_routed_experts")

    @property
    def experts_per_token(self) -> int:
        return self.size("num_experts_per_tok", "top_k_experts") or 1

    @property
    def expert_width(self) -> int:
        return self.size("moe_intermediate_size") or self.mlp_width

    def is_full_attention(self, layer: int, period: int) -> bool:
        """Unless the layers' types are listed, it is the last of every `period` layers."""
        if kinds := self.settings.get("layer_types"):
            return "full_attention" in kinds[layer : layer + 1]
        return (layer + 1) % period == 0
