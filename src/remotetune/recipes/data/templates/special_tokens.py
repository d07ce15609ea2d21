"""Keeps a message's text from being taken for the special token that it spells.

A mark goes inside each such text before the template is applied. A copy of the tokenizer then
finds no special token there, drops the mark, and encodes the text with what is around it.
"""

import json
import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

from remotetune.errors import DataError

# Unicode sets this aside for a program's own use.
MARK = "\ufdd0"
# Answers hold these on purpose.
_REASONING = ("<think>", "</think>", "[THINK]", "[/THINK]")


class Escaper:
    def __init__(self, tokenizer: Any, ends: Collection[int], new: Collection[int]) -> None:
        """`new` tokens are there to be learned from the rows, unless they frame a turn."""
        self._tokenizer = tokenizer
        template = str(tokenizer.chat_template)
        self._texts = {
            token.content
            for number, token in tokenizer.added_tokens_decoder.items()
            if number in ends
            or (token.special and (number not in new or token.content in template))
        }.difference(_REASONING)
        # Tokenizers have hundreds of them, and most share their first character.
        starts = "".join({re.escape(text[0]) for text in self._texts if len(text) > 1})
        whole = "|".join(re.escape(text) for text in sorted(self._texts) if len(text) > 1)
        self._pattern = re.compile(f"(?=[{starts}])(?={whole})." if starts else "(?!)", re.DOTALL)

    def is_needed(self, value: Any) -> bool:
        """For any text within a list or a dictionary."""
        if isinstance(value, dict):
            value = [*value, *value.values()]
        for item in value if isinstance(value, list | tuple) else ():
            is_text = isinstance(item, str)
            if item and (self._pattern.search(item) if is_text else self.is_needed(item)):
                return True
        return False

    def escaped(self, value: Any) -> Any:
        """Every text in it, however deep."""
        if isinstance(value, str):
            return self._pattern.sub(rf"\g<0>{MARK}", value)
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return type(value)(map(self.escaped, value)) if isinstance(value, list | tuple) else value

    def encode(self, text: str) -> list[int]:
        return list(self._unmarking.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _unmarking(self) -> Any:
        from tokenizers import Tokenizer

        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise DataError(
                "A message spells a special token, and this tokenizer cannot keep it as text.\n"
                "  Take it out, or name a fast tokenizer in model.tokenizer."
            )
        described = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in described["added_tokens"]:
            if token["content"] in self._texts:  # Or it would be found again without its mark.
                token["normalized"] = False
        drop = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
        steps = [drop, *filter(None, [described["normalizer"]])]
        changes = {"normalizer": {"type": "Sequence", "normalizers": steps}, "truncation": None}
        return Tokenizer.from_str(json.dumps(described | changes | {"padding": None}))
