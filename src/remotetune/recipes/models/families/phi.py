"""Phi-3, which has one matrix for q, k and v, and one for the MLP's gate and input."""

from remotetune.recipes.models.families.base import Family
from remotetune.recipes.models.lora_targets import Shapes
from remotetune.recipes.models.text_config import TextConfig


def _linears(config: TextConfig, layer: int) -> Shapes:
    width, mlp = config.width, config.mlp_width
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    return {
        "self_attn.qkv_proj": (width, queries + 2 * keys),
        "self_attn.o_proj": (queries, width),
        "mlp.gate_up_proj": (width, 2 * mlp),
        "mlp.down_proj": (mlp, width),
    }


FAMILIES = [Family("phi3", linears=_linears, is_tied=False, bears_float16=True)]
