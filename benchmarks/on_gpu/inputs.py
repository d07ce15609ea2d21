"""A model of a real shape with random weights, and rows for it, all made with no network."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import workloads

_SPECIAL = ["<pad>", "<user>", "<assistant>", "<end>"]
_TEMPLATE = (
    "{% for m in messages %}<{{ m['role'] }}> {{ m['content'] }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def device() -> str:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"


def save_model(shape: dict[str, Any], folder: Path) -> str:
    """With an adapter beside it. Each word of its tokenizer is a token. Returns the device."""
    import tokenizers
    import torch
    import transformers

    words = [*_SPECIAL, *(f"w{n}" for n in range(len(_SPECIAL), shape["vocab_size"]))]
    plain = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, words[-1])
    )
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain,
        pad_token="<pad>",
        eos_token="<end>",
        extra_special_tokens=_SPECIAL[1:3],
        chat_template=_TEMPLATE,
    ).save_pretrained(folder)
    ends = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": _SPECIAL.index("<end>")}
    config = transformers.AutoConfig.for_model(**shape | ends)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    draw = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)

    def drawn(name: str, like: torch.Tensor) -> torch.Tensor:
        """One at a time, since a small GPU cannot hold them all."""
        value = torch.empty_like(like, device=draw.device)
        if like.ndim == 1:
            return value.fill_(name.endswith("weight") and "gemma" not in shape["model_type"]).cpu()
        return value.normal_(0, config.initializer_range, generator=draw).cpu()

    weights = {name: drawn(name, like) for name, like in model.named_parameters()}
    model.save_pretrained(folder, state_dict=weights, max_shard_size="4GB")
    workloads.new_adapter(str(folder), folder.with_name("adapter"))
    return device()


def save_prompts(path: Path, count: int, shared: int, own: int, vocabulary: int) -> Path:
    """Random words, of which so many open them all."""
    drawn = np.random.default_rng(0).integers(len(_SPECIAL), vocabulary, (count, shared + own))
    drawn[:, :shared] = drawn[0, :shared]
    texts = (" ".join(f"w{n}" for n in words) for words in drawn)
    rows = ({"prompt": [{"role": "user", "content": text}]} for text in texts)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def save_rows(path: Path, lengths: list[int], vocabulary: int) -> Path:
    """Random words, so that rows share only their first token. A quarter of each is its prompt."""
    draw = np.random.default_rng(0)

    def text(count: int) -> str:
        return " ".join(f"w{n}" for n in draw.integers(len(_SPECIAL), vocabulary, count))

    # The template adds four tokens.
    rows = ({"prompt": text(n // 4), "completion": text(n - n // 4 - 4)} for n in lengths)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
