"""The sizes of published models, as their config.json has them. Only their shapes are used."""


def _sizes(layers, width, mlp, heads, kv_heads, head_dim, vocabulary):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocabulary,
    }


def _model(model_type, architecture, **settings):
    return {"model_type": model_type, "architectures": [architecture], **settings}


def _qwen_vision(width):
    sizes = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
    return sizes | {"patch_size": 16, "spatial_merge_size": 2, "out_hidden_size": width}


def _gemma_vision(layers, width, mlp, heads):
    sizes = _sizes(layers, width, mlp, heads, heads, width // heads, 0)
    return sizes | {"patch_size": 16, "position_embedding_size": 10240}


_GEMMA_AUDIO = {"num_hidden_layers": 12, "hidden_size": 1024}
_GEMMA_LARGE = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}

CONFIGS = {
    "Qwen3.5-9B": _model(
        "qwen3_5",
        "Qwen3_5ForConditionalGeneration",
        text_config=_sizes(32, 4096, 12288, 16, 4, 256, 248320),
        vision_config=_qwen_vision(4096),
    ),
    "Qwen3.5-35B-A3B": _model(
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        text_config=_sizes(40, 2048, 512, 16, 2, 256, 248320)
        | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
        | {"shared_expert_intermediate_size": 512},
        vision_config=_qwen_vision(2048),
    ),
    "Qwen3-30B-A3B": _model(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        **_sizes(48, 2048, 6144, 32, 4, 128, 151936),
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "gemma-4-E2B": _model(
        "gemma4",
        "Gemma4ForConditionalGeneration",
        text_config=_sizes(35, 1536, 6144, 8, 1, 256, 262144)
        | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
        | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True},
        vision_config=_gemma_vision(16, 768, 3072, 12),
        audio_config=_GEMMA_AUDIO,
    ),
    "gemma-4-E4B": _model(
        "gemma4",
        "Gemma4ForConditionalGeneration",
        text_config=_sizes(42, 2560, 10240, 8, 2, 256, 262144) | {"num_kv_shared_layers": 18},
        vision_config=_gemma_vision(16, 768, 3072, 12),
        audio_config=_GEMMA_AUDIO,
    ),
    "gemma-4-26B-A4B": _model(
        "gemma4",
        "Gemma4ForConditionalGeneration",
        text_config=_sizes(30, 2816, 2112, 16, 8, 256, 262144)
        | _GEMMA_LARGE
        | {"num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128}
        | {"top_k_experts": 8, "moe_intermediate_size": 704},
        vision_config=_gemma_vision(27, 1152, 4304, 16),
    ),
    "Ministral-3-8B": _model(
        "mistral3",
        "Mistral3ForConditionalGeneration",
        text_config={"model_type": "ministral3", **_sizes(34, 4096, 14336, 32, 8, 128, 131072)},
        vision_config=_sizes(24, 1024, 4096, 16, 16, 64, 0) | {"patch_size": 14},
        tie_word_embeddings=False,
    ),
    "gpt-oss-20b": _model(
        "gpt_oss",
        "GptOssForCausalLM",
        **_sizes(24, 2880, 2880, 64, 8, 64, 201088),
        num_local_experts=32,
        num_experts_per_tok=4,
    ),
}
