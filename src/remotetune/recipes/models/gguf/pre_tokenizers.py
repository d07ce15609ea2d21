"""Finds which of llama.cpp's tokenizers a tokenizer.json describes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from remotetune.recipes.models.gguf.refusal import refusal

# What SentencePiece writes for a space.
SPACE = "\u2581"

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_BLANKS}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_BLANKS}"
)
# By how text is split, and whether a word of the vocabulary is a token whatever the merges say.
_BYTE_LEVEL: dict[tuple[tuple[str, ...], bool], str] = {
    (("ByteLevel with its regex",), False): "gpt-2",
    (("Digits", "ByteLevel with its regex"), False): "smollm",
    ((_LLAMA3, "ByteLevel"), True): "llama-bpe",
    ((_LLAMA3, "ByteLevel"), False): "dbrx",
    ((_QWEN2, "ByteLevel"), False): "qwen2",
    ((_TEKKEN, "ByteLevel"), True): "tekken",
}
# Whether each puts a space before a text.
_SENTENCEPIECE: dict[tuple[str, ...], bool] = {
    ("Replace",): False,
    ("Replace", "Split at spaces"): False,  # Gemma's, which has none left to split at.
    ("Prepend", "Replace"): True,
    ("Metaspace never",): False,
    ("Metaspace first",): True,
    ("Metaspace always",): True,
}


@dataclass(frozen=True)
class PreTokenizer:
    # llama.cpp's name for that of a byte-level BPE. SentencePiece has none.
    name: str | None
    adds_space: bool = False


def recognised(described: Mapping[str, Any]) -> PreTokenizer:
    model = described["model"]
    steps = (*_steps(described.get("normalizer")), *_steps(described.get("pre_tokenizer")))
    extras = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
    if model.get("type", "BPE") != "BPE" or any(map(model.get, extras)):
        raise refusal(f"the tokenizer is a {model.get('type')} model, and not a plain BPE")
    is_whole = bool(model.get("ignore_merges"))
    if model.get("byte_fallback") and not is_whole and steps in _SENTENCEPIECE:
        return PreTokenizer(None, _SENTENCEPIECE[steps])
    # Qwen's composes accents first, which changes no text as it is usually typed.
    if name := _BYTE_LEVEL.get((steps[steps[:1] == ("NFC",) :], is_whole)):
        return PreTokenizer(name)
    raise refusal(
        f"no pre-tokenizer of llama.cpp's is known to equal this one: {', '.join(steps) or 'none'}"
    )


def _steps(step: Mapping[str, Any] | None) -> list[str]:
    """A step with unusual settings gets a name that no table has."""
    match step:
        case None:
            return []
        case {"normalizers": inner} | {"pretokenizers": inner}:
            return [name for one in inner for name in _steps(one)]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["ByteLevel with its regex" if step.get("use_regex", True) else "ByteLevel"]
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"}:
            return [regex]
        case {"type": "Split", "pattern": {"String": " "}, "invert": False}:
            return ["Split at spaces"]
        case {"type": "Metaspace", "replacement": "\u2581", "split": False}:
            return [f"Metaspace {step.get('prepend_scheme')}"]
        case (
            {"type": "NFC"}
            | {"type": "Digits", "individual_digits": True}
            | {"type": "Prepend", "prepend": "\u2581"}
            | {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}
        ):
            return [step["type"]]
    return [str(step)]
