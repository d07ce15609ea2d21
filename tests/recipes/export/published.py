"""Tiny models whose tokenizers and templates have the form of each family's published ones."""

import functools
import json
from pathlib import Path

import tokenizers
import transformers
from tokenizers import pre_tokenizers

from tests import templates, tiny

TEXTS = [f"user model\n{row['prompt']}  {row['completion']}" for row in tiny.ORDERS]
# As the tokenizers' own files have them.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# It starts with plain text, and has no start token.
ZEPHYR = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content + eos_token }}\n{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt }}"
)
_GEMMA = {"num_hidden_layers": 7, "layer_types": None}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
_MISTRAL = tiny.CONFIGS["mistral"] | {"sliding_window": None}


def byte_level(template, *steps, ignore_merges=False):
    tokenizer = templates.tokenizer_for(template)
    backend = tokenizer.backend_tokenizer
    if steps:
        backend.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    backend.model.ignore_merges = ignore_merges
    return tokenizer


def split_by(regex, template, ignore_merges=True):
    split = pre_tokenizers.Split(tokenizers.Regex(regex), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return byte_level(template, split, to_bytes, ignore_merges=ignore_merges)


def smollm():
    digits = pre_tokenizers.Digits(individual_digits=True)
    return byte_level("smollm2", digits, pre_tokenizers.ByteLevel(add_prefix_space=False))


def qwen(template):
    tokenizer = byte_level(template)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


@functools.cache
def _pieces():
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=170, show_progress=False)
    model.train_from_iterator([text.replace("\n", " ") for text in TEXTS], trainer)
    return [*sorted(model.get_vocab(), key=model.token_to_id), "▁▁"]


def sentencepiece(kind, special, template, added=(), **settings):
    """With every merge that gives a piece, as transformers converts a SentencePiece model."""
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *_pieces()]
    splits = ((piece[:at], piece[at:]) for piece in _pieces() for at in range(1, len(piece)))
    merges = [pair for pair in splits if set(pair) <= set(pieces)]
    tokenizer = kind({x: n for n, x in enumerate(pieces)}, merges, add_bos_token=True, **settings)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in added])
    tokenizer.chat_template = template
    return tokenizer


def mistral(template, **settings):
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    return sentencepiece(transformers.LlamaTokenizer, special, template, **settings)


def gemma(template):
    special = ["<pad>", "<bos>", "<eos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"]
    source = templates.source(template)
    return sentencepiece(transformers.GemmaTokenizer, special, source, added=["▁▁"])


# The name in `tiny.CONFIGS`, the changes to it, and what makes the tokenizer.
MODELS = {
    "llama3": ("llama-scaled", {}, lambda: split_by(LLAMA3, "llama3_2")),
    "mistral": ("mistral", _MISTRAL, lambda: mistral(templates.source("mistral_v3"))),
    "qwen2": ("qwen2", {}, lambda: qwen("qwen2_5")),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}, lambda: qwen("qwen3")),
    "gemma3_text": ("gemma3_text", {}, lambda: gemma("gemma")),
    "gemma3": ("gemma3", {"text_config": tiny.CONFIGS["gemma3_text"]}, lambda: gemma("gemma3")),
    "smollm2": ("llama", {}, smollm),
    "llama3.1": ("llama-biased", {}, lambda: split_by(LLAMA3, "llama3_1", ignore_merges=False)),
    "tinyllama": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}},
        lambda: mistral(ZEPHYR),
    ),
    "llama2-legacy": ("llama", {}, lambda: mistral(ZEPHYR, legacy=True)),
    "base": ("llama", {}, lambda: mistral(None)),
    "nemo": ("mistral", _MISTRAL, lambda: split_by(TEKKEN, "mistral_v2")),
    "mistral3": (
        "mistral3",
        {"text_config": _MISTRAL | {"model_type": "mistral"}},
        lambda: split_by(TEKKEN, "mistral"),
    ),
    "qwen2-yarn": (
        "qwen2",
        {
            "max_position_embeddings": 512,
            "rope_parameters": _YARN | {"original_max_position_embeddings": 128},
        },
        lambda: qwen("qwen2"),
    ),
    "gemma3-unusual": ("gemma3_text-unusual", _GEMMA, lambda: gemma("gemma3")),
}


def save(name, folder):
    """The table has a few more rows than the tokenizer has tokens."""
    config, changes, make = MODELS[name]
    tokenizer = make()
    sizes = {"vocab_size": len(tokenizer) + 5, "eos_token_id": tokenizer.eos_token_id}
    if "text_config" in changes:
        sizes = {"text_config": changes["text_config"] | sizes}
    tiny.save(config, folder, **changes | sizes)
    Path(folder, "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return str(folder)


def edit(path, **changes):
    """Of a JSON file, which need not exist."""
    stored = json.loads(Path(path).read_text()) if Path(path).exists() else {}
    Path(path).write_text(json.dumps(stored | changes))
