"""Turns the tokens that a model wrote into an assistant message."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from remotetune.recipes.data.schemas.messages import REASONING, Message
from remotetune.recipes.data.templates.call_syntax import CallSyntax
from remotetune.recipes.data.templates.chat_template import Template
from remotetune.recipes.data.templates.dialect import Tools, said
from remotetune.recipes.data.templates.special_tokens import MARK, Escaper
from remotetune.recipes.data.templates.tool_calls import Call, split_calls


@dataclass(frozen=True)
class ResponseParser:
    template: Template
    decode: Callable[[Sequence[int]], str]
    escaper: Escaper
    # The texts of the special tokens, those of the end tokens, and an answer's before its end.
    special: Mapping[int, str]
    ends: Collection[str]
    before_end: str

    def message(self, ids: Sequence[int], prompt: str, tools: Tools) -> Message | None:
        """For tokens up to their end token. None if they are a plain answer."""
        written = self._marked(ids)
        seen = sorted({self.special[token] for token in ids if token in self.special}, key=len)
        special = re.compile("|".join(map(re.escape, reversed(seen))) or "(?!)")

        def plain(text: str) -> str:
            return special.sub("", text).replace(MARK, "")

        thoughts, start = self.template.frame.split(prompt, written)
        reasoning = plain(thoughts).strip()
        text = "" if start is None else written[start:]
        calls: list[Call] = []
        if syntax := self._syntax:  # Llama 3.1 may put a token of its own before bare JSON.
            texts, calls = split_calls(
                special.sub("", text) if syntax.is_bare else text, syntax, tools
            )
        if calls:
            content = "\n".join(filter(None, (plain(one).strip() for one in texts)))
        elif reasoning or start is None:
            content = plain(text).removesuffix(self.before_end)
        else:
            return None
        parts = {REASONING: reasoning, "tool_calls": calls}
        return said("assistant", content) | {key: part for key, part in parts.items() if part}

    @cached_property
    def _syntax(self) -> CallSyntax | None:
        return CallSyntax.of(self.template.dialect, self.template.frame, self.ends)

    def _marked(self, ids: Sequence[int]) -> str:
        """With a mark in any text that only spells a special token, so that it frames nothing."""
        starts = [index for index, token in enumerate(ids) if token in self.special]
        pieces: list[str] = []
        # A text is decoded with the token before it, or SentencePiece would drop its first space.
        for start, end in itertools.pairwise(sorted({0, *starts, len(ids)})):
            token = self.special.get(ids[start], "")
            pieces += token, self.escaper.escaped(self.decode(ids[start:end]).removeprefix(token))
        return "".join(pieces)
