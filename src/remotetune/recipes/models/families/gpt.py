"""GPT-2, the first GPT and gpt-oss."""

from remotetune.recipes.models.families.base import Family, JaxSupport, mixtral_linears
from remotetune.recipes.models.lora_targets import Shapes
from remotetune.recipes.models.text_config import TextConfig


def _linears(config: TextConfig, layer: int) -> Shapes:
    width, mlp = config.width, config.size("n_inner") or 4 * config.width
    attention = {"attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
    return attention | {"mlp.c_fc": (width, mlp), "mlp.c_proj": (mlp, width)}


FAMILIES = [
    Family(
        "gpt2",
        linears=_linears,
        layers_path="transformer.h",
        has_position_embeddings=True,
        is_transposed=True,
        bears_float16=True,
    ),
    Family("openai-gpt", is_transposed=True),
    Family(
        "gpt_oss",
        defaults={"head_dim": 64},
        linears=mixtral_linears,
        is_tied=False,
        has_transposed_experts=True,
        fused_prefix="GptOss",
        jax=JaxSupport("gpt-oss", ("layer_types", "attention_bias"), "gpt_oss", has_sinks=True),
    ),
]
