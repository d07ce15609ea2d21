"""Today's layouts with random weights, small enough for a CPU. A step's time needs no others."""

from pathlib import Path

from remotetune.recipes.config.sections import DEFAULT_MODEL

CONFIGS = {
    # Eight of the 24 layers of Qwen3.5-0.8B, at their full size.
    "hybrid": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 8,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "tie_word_embeddings": True,
    },
    # Eight of the 48 layers of Qwen3-30B-A3B, at a quarter of their width, with all their experts.
    "experts": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 8,
        "hidden_size": 512,
        "moe_intermediate_size": 192,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
}


def save(name: str, folder: Path) -> None:
    """With SmolLM2's tokenizer, and in bfloat16 as models are published."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(**CONFIGS[name], **tokens)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
