"""Tiny random checkpoints, a tokenizer for them, and rows to train them on."""

import copy
import json
from pathlib import Path

import tokenizers

from remotetune.recipes.config import example
from remotetune.recipes.models.families import known_families

CHATML = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
VOCABULARY = 448
ORDERS = [json.loads(line) for line in Path(example.DATA).read_text().splitlines()]

PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": f"No. {row['prompt'][:n]}"}
    for n, row in enumerate(ORDERS[:24])
]
LABELLED = [
    {"text": row["prompt"], "label": json.loads(row["completion"])["day"]} for row in ORDERS[:40]
]

# Only its shape is ever used.
LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}

JUDGED = [
    {
        "prompt": row["prompt"],
        "completion": row["chosen" if n % 3 else "rejected"],
        "label": n % 3 > 0,
    }
    for n, row in enumerate(PAIRS)
]
ROWS = {"sft": ORDERS, "dpo": PAIRS, "classify": LABELLED, "grpo": ORDERS, "kto": JUDGED}

_SIZE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {**_SIZE, **_SLIDING, "head_dim": 32, "query_pre_attn_scalar": 24}


def _rope(theta, kind="default", **more):
    return {"rope_type": kind, "rope_theta": theta, **more}


_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 8,
}
# Ids that the tokenizer does not give.
_IMAGE, _VIDEO, _AUDIO = range(VOCABULARY - 3, VOCABULARY)
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN3_5 = {
    **_SIZE,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": _rope(200.0, partial_rotary_factor=0.25, mrope_section=[2, 1, 1]),
}
_QWEN3_5_MOE = {**_QWEN3_5, **_EXPERTS, "shared_expert_intermediate_size": 64}
_QWEN_VISION = {
    "vision_config": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 64,
        "num_position_embeddings": 16,
    },
    "image_token_id": _IMAGE,
    "video_token_id": _VIDEO,
}
_GEMMA4 = {
    **_SIZE,
    **_SLIDING,
    "intermediate_size": 128,
    "pad_token_id": 3,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 4.0,
}
# Like the E2B: the last three layers take the keys and values of the two before them.
_GEMMA4_SMALL = {
    **_GEMMA4,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": VOCABULARY,
}
# Like the 12B and up: full attention has fewer heads of keys, which are its values too.
_GEMMA4_LARGE = {**_GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_IDS = {"image_token_id": _IMAGE, "video_token_id": _VIDEO, "audio_token_id": _AUDIO}
_YARN = {"factor": 32.0, "original_max_position_embeddings": 16, "beta_fast": 2.0, "beta_slow": 0.2}
_MINISTRAL3 = {
    **_SIZE,
    "intermediate_size": 128,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rope_parameters": _rope(
        100.0, "yarn", **_YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3
    ),
}

CONFIGS = {
    "llama": {**_SIZE, "rope_parameters": _rope(500.0), "tie_word_embeddings": True},
    "llama-scaled": {
        **_SIZE,
        "max_position_embeddings": 256,
        "rope_parameters": _rope(
            100.0,
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=32,
        ),
    },
    "llama-biased": {**_SIZE, "attention_bias": True, "mlp_bias": True, "head_dim": 8},
    "qwen2": {**_SIZE, "rope_parameters": _rope(3000.0)},
    "qwen2-sliding": {**_SIZE, **_SLIDING, "use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": {**_SIZE, "head_dim": 32, "rope_parameters": _rope(200.0), "rms_norm_eps": 1e-3},
    # Like the 270M and 1B: one key-value head, wider than the model's width over its heads.
    "gemma3_text": {
        **_GEMMA,
        "num_key_value_heads": 1,
        "num_hidden_layers": 7,
        "layer_types": None,
    },
    "gemma3_text-unusual": {
        **_GEMMA,
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-2,
        "tie_word_embeddings": False,
        "final_logit_softcapping": 2.0,
        "rope_parameters": {
            "sliding_attention": _rope(50.0),
            "full_attention": _rope(900.0, "linear", factor=8.0),
        },
    },
    # Like the 4B and up, which also read images.
    "gemma3": {
        "text_config": _GEMMA,
        "vision_config": {**_VISION, "image_size": 16},
        "mm_tokens_per_image": 4,
    },
    "gemma4_text": _GEMMA4_SMALL,
    "gemma4": {
        "text_config": _GEMMA4_SMALL,
        "vision_config": {
            **_VISION,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "position_embedding_size": 16,
        },
        **_GEMMA4_IDS,
    },
    "gemma4_text-experts": {
        **_GEMMA4_LARGE,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "gemma4_unified_text": _GEMMA4_LARGE,
    "gemma4_unified": {"text_config": _GEMMA4_LARGE, **_GEMMA4_IDS},
    "qwen3_5_text": {**_QWEN3_5, "tie_word_embeddings": True},
    "qwen3_5": {"text_config": _QWEN3_5, **_QWEN_VISION},
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_5_moe": {"text_config": _QWEN3_5_MOE, **_QWEN_VISION},
    "qwen3_moe": {**_SIZE, **_EXPERTS, "head_dim": 32, "norm_topk_prob": True},
    # Only its second layer has experts.
    "qwen3_moe-sparse": {**_SIZE, **_EXPERTS, "intermediate_size": 128, "mlp_only_layers": [0]},
    "ministral3": _MINISTRAL3,
    "mistral3": {
        "text_config": {**_MINISTRAL3, "model_type": "ministral3"},
        "vision_config": {**_VISION, "image_size": 16},
        "image_token_index": _IMAGE,
        "tie_word_embeddings": False,
    },
    "gpt_oss": {
        **_SIZE,
        **_SLIDING,
        "intermediate_size": 64,
        "head_dim": 16,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 512,
        "rope_parameters": _rope(100.0, "yarn", **_YARN, truncate=False),
    },
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "mistral": {**_SIZE, "intermediate_size": 128, "sliding_window": 8},
    "mixtral": {**_SIZE, "intermediate_size": 128, "num_local_experts": 4},
    "olmoe": {**_SIZE, "intermediate_size": 64, "num_experts": 6, "num_experts_per_tok": 2},
    # Its embeddings have eight more rows than its head.
    "mllama": {
        "text_config": {
            **_SIZE,
            "num_hidden_layers": 3,
            "cross_attention_layers": [1],
            "pad_token_id": 3,
        },
        "vision_config": {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_global_layers": 1,
            "attention_heads": 2,
            "image_size": 16,
            "patch_size": 8,
            "vision_output_dim": 32,
            "intermediate_layers_indices": [0],
        },
        "image_token_index": _IMAGE,
    },
    # Its router is a linear module that also returns the choices.
    "llama4_text": {**_SIZE, "head_dim": 16, "intermediate_size_mlp": 96, "num_local_experts": 2},
    # Some of its linear modules are in a list.
    "gemma3n_text": {
        **_SIZE,
        **_SLIDING,
        "head_dim": 16,
        "pad_token_id": 3,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 16,
        "num_kv_shared_layers": 0,
        "laurel_rank": 8,
        "activation_sparsity_pattern": [0.0, 0.0],
    },
    "cohere": {**_SIZE, "logit_scale": 0.5},
    "granite": {**_SIZE, "logits_scaling": 3.0},
    "gpt2": {**_SIZE, "n_positions": 128},
    "gpt_neo": {**_SIZE, "attention_types": [[["global", "local"], 1]], "window_size": 80},
    "bloom": _SIZE,
    "mamba": {**_SIZE, "state_size": 4},
    "lfm2": {**_SIZE, "layer_types": ["conv", "full_attention"]},
    "distilbert": {
        "vocab_size": VOCABULARY,
        "dim": 32,
        "hidden_dim": 48,
        "n_layers": 2,
        "n_heads": 2,
    },
    "bert": _SIZE,
    "falcon_h1": {
        **_SIZE,
        "lm_head_multiplier": 0.5,
        "mamba_d_ssm": 32,
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 16,
    },
}


def families_with(feature, but=()):
    found = (name for name, family in known_families().items() if getattr(family, feature))
    return [name for name in found if name not in but]


def tokenizer(template=CHATML):
    """Its pad token is its end token, and it adds a start token, as the template does."""
    import transformers

    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8,
        special_tokens=["<s>", "<|im_start|>", "<|im_end|>", "<|stop|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [f"user assistant\n{row['prompt']} {row['completion']}" for row in ORDERS]
    model.train_from_iterator(texts, trainer)
    model.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
    )


def save(name, folder, **changes):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        name.partition("-")[0], **copy.deepcopy(CONFIGS[name] | changes)
    )
    torch.manual_seed(0)
    is_encoder = name.endswith("bert")
    kind = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    if "text_config" in CONFIGS[name]:
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(config)
    # Large enough that a wrong position, a missing bias or a skipped norm shows in the logits.
    for parameter in model.parameters():
        parameter.data += 0.12 * torch.randn_like(parameter)
    for key, buffer in model.named_buffers():
        if key.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.1)
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):  # As drawn, a recurrent layer would forget within a token.
            parameter.data.uniform_(-5, 0)
    model.save_pretrained(folder, max_shard_size="200KB" if name == "qwen3" else "1GB")
    tokenizer(None if name == "gpt2" else CHATML).save_pretrained(folder)
    return str(folder)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
