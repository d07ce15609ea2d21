"""A tokenizer as GGUF's lists of tokens, and the tokens that llama.cpp makes with them."""

import json
import re
from collections.abc import Mapping
from enum import IntEnum
from functools import cached_property
from typing import Any

from remotetune.recipes.models.gguf.pre_tokenizers import SPACE, recognised
from remotetune.recipes.models.gguf.refusal import refusal

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# llama.cpp stops at these whatever the file says.
_KNOWN_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<|im_end|>", "<|endoftext|>", "<end_of_turn>"),
)
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


class _Type(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    """Of the tokenizer as it is loaded, since transformers rebuilds some from tokenizer.json."""

    def __init__(self, tokenizer: Any, rows: int, end_tokens: list[int]) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise refusal(
                f"the tokenizer, a {type(tokenizer).__name__}, has no tokenizer.json",
                "Name a fast tokenizer in model.tokenizer.",
            )
        self._tokenizer, self._backend, self._rows = tokenizer, tokenizer.backend_tokenizer, rows
        described = json.loads(self._backend.to_str())
        self.pre_tokenizer = recognised(described)
        self._pieces: dict[str, int] = described["model"]["vocab"]
        self._merges: list[list[str]] = described["model"]["merges"]
        self._added = {
            token["id"]: token
            for token in described["added_tokens"]
            if token["id"] < rows and not self._is_made_by_merges(token)
        }
        self._end_tokens = [token for token in end_tokens if token < rows]
        self.adds_bos: bool = tokenizer.encode("a")[0] == tokenizer.bos_token_id

    @cached_property
    def end_keys(self) -> dict[str, int]:
        """A file can name three end tokens. The first is the tokenizer's own."""
        eos, text = self._tokenizer.eos_token_id, self._backend.id_to_token
        ends = [eos, *self.unknown_ends]
        if len(ends) > len(_END_KEYS):
            raise refusal(
                f"the model stops at {', '.join(map(text, ends))}, and llama.cpp can be given only "
                f"{len(_END_KEYS)} end tokens"
            )
        ends += (token for token in self._end_tokens if token not in ends)
        return dict(zip(_END_KEYS, [*ends, eos][: max(2, len(ends))], strict=False))

    @cached_property
    def unknown_ends(self) -> list[int]:
        """Those that llama.cpp would not stop at with the base model's file."""
        others = (token for token in self._end_tokens if token != self._tokenizer.eos_token_id)
        return [token for token in others if self._backend.id_to_token(token) not in _KNOWN_ENDS]

    @property
    def metadata(self) -> Mapping[str, object]:
        texts = {number: text for text, number in self._pieces.items()}
        texts |= {number: token["content"] for number, token in self._added.items()}
        tokens = [texts.get(number, f"[PAD{number}]") for number in range(self._rows)]
        if len(set(tokens)) < len(tokens):
            raise refusal("two of the tokenizer's tokens have the same text")
        values: dict[str, object] = {
            "tokens": tokens,
            "token_type": [int(self._type(n, texts.get(n))) for n in range(self._rows)],
            "add_eos_token": False,
            **self.end_keys,
            "eos_token_ids": self._end_tokens,  # For Ollama.
        }
        if name := self.pre_tokenizer.name:
            values |= {"model": "gpt2", "pre": name, "merges": list(map(" ".join, self._merges))}
        else:
            values |= {"model": "llama", "pre": "default", "scores": self._scores(tokens)}
        for key, role in (("bos", "bos"), ("unknown", "unk"), ("padding", "pad")):
            number = getattr(self._tokenizer, f"{role}_token_id")
            if number is not None and number < self._rows:
                values[f"{key}_token_id"] = number
        return {f"tokenizer.ggml.{key}": value for key, value in values.items()}

    def encode(self, text: str, *, adds_space: bool) -> list[int]:
        """As llama.cpp does: it cuts the added tokens out as they are spelled, and then treats
        each text between them alike."""
        numbers = {token["content"]: number for number, token in self._added.items()}
        present = sorted((one for one in numbers if one in text), key=len, reverse=True)
        pattern = "|".join(map(re.escape, present)) or "(?!)"
        ids: list[int] = []
        for part in filter(None, re.split(f"({pattern})", text)):
            if part in numbers:
                ids.append(numbers[part])
            elif self.pre_tokenizer.name:
                ids += self._backend.encode(part, add_special_tokens=False).ids
            else:
                spaced = (" " * adds_space + part).replace(" ", SPACE)
                ids += (token.id for token in self._backend.model.tokenize(spaced))
        return ids

    def _is_made_by_merges(self, token: Mapping[str, Any]) -> bool:
        """Gemma lists its runs of spaces as added tokens, which llama.cpp would print as marks."""
        is_piece = token["content"] in self._pieces and not token["special"]
        return is_piece and not self.pre_tokenizer.name and SPACE in token["content"]

    def _type(self, number: int, text: str | None) -> _Type:
        if text is None:
            return _Type.UNUSED
        if number in self._added:
            is_control = self._added[number]["special"] or number in self._end_tokens
            if number == self._tokenizer.unk_token_id and not self.pre_tokenizer.name:
                return _Type.UNKNOWN
            return _Type.CONTROL if is_control else _Type.USER_DEFINED
        return _Type.BYTE if not self.pre_tokenizer.name and _BYTE.fullmatch(text) else _Type.NORMAL

    def _scores(self, tokens: list[str]) -> list[float]:
        """llama.cpp joins any two neighbours that make a token, that of the highest score first.

        The merges of a converted SentencePiece model list every such pair in that order.
        """
        ranks: dict[str, int] = {}
        for left, right in self._merges:
            ranks.setdefault(left + right, len(ranks))
        if len(ranks) == len(self._merges) and any(map(self._splits_in_two_ways, ranks)):
            raise refusal(
                "the tokenizer has SentencePiece's form and was not trained by it, so llama.cpp "
                "would merge other pairs"
            )
        return [-float(ranks.get(token, len(ranks))) for token in tokens]

    def _splits_in_two_ways(self, token: str) -> bool:
        pieces = self._pieces
        return sum(token[:at] in pieces and token[at:] in pieces for at in range(1, len(token))) > 1
