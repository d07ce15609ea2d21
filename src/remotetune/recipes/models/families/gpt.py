"""GPT-2 and the first GPT."""

from remotetune.recipes.models.families.base import Family
from remotetune.recipes.models.lora_targets import Shapes


def _linears(width: int, queries: int, keys: int, mlp: int) -> Shapes:
    attention = {"attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
    return attention | {"mlp.c_fc": (width, mlp), "mlp.c_proj": (mlp, width)}


FAMILIES = [
    Family(
        "gpt2",
        linears=_linears,
        layers_path="transformer.h",
        mlp_width_keys=("n_inner",),
        has_position_embeddings=True,
        is_transposed=True,
    ),
    Family("openai-gpt", is_transposed=True),
]
