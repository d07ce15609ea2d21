"""Has an engine answer prompts, a batch at a time, and reads what it has written."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from remotetune.recipes.data.schemas.messages import Message
from remotetune.recipes.data.tokenize import ChatEncoder
from remotetune.recipes.engines.base import Engine, Sampling
from remotetune.recipes.engines.prompts import Prompt
from remotetune.recipes.messages.oom import is_out_of_memory

ROWS_AT_ONCE = 16
# Bounds the key-value cache, where prompts or answers are long.
_TOKENS_AT_ONCE = 2**15

Returns = Literal["text", "raw", "message"]


@dataclass(frozen=True)
class Reader:
    """Turns the tokens that follow a prompt into an answer, which ends before any of `stop`."""

    encoder: ChatEncoder
    returns: Returns = "text"
    stop: Sequence[str] = ()

    def read(self, prompt: Prompt, ids: Sequence[int]) -> str | Message:
        return self.message(prompt, ids) if self.returns == "message" else self.text(prompt, ids)

    def message(self, prompt: Prompt, ids: Sequence[int]) -> Message:
        if not prompt.is_chat:
            return {"role": "assistant", "content": self.text(prompt, ids)}
        message = self.encoder.message(ids, prompt.ids, prompt.tools)
        return message | {"content": self._cut(message["content"])}

    def text(self, prompt: Prompt, ids: Sequence[int]) -> str:
        text = self._whole(prompt, ids)
        return text if self._is_reasoning(prompt, ids) else self._cut(text)

    def has_stopped(self, prompt: Prompt, ids: Sequence[int]) -> bool:
        """Asked after every token, so the prompt is decoded only once a stop text is there."""
        if self._cut(written := self._decoded(ids)) == written:
            return False
        text = self._whole(prompt, ids)
        return self._cut(text) != text and not self._is_reasoning(prompt, ids)

    def _whole(self, prompt: Prompt, ids: Sequence[int]) -> str:
        if prompt.is_chat and self.returns != "raw":
            return self.encoder.answer(ids, prompt.ids)
        return self._decoded(ids)

    def _decoded(self, ids: Sequence[int]) -> str:
        return self.encoder.decode(self.encoder.written(ids), special=self.returns == "raw")

    def _is_reasoning(self, prompt: Prompt, ids: Sequence[int]) -> bool:
        if not (self.stop and prompt.is_chat) or self.returns == "raw":
            return False
        texts = map(self.encoder.decode, (prompt.ids, self.encoder.written(ids)))
        return self.encoder.template.frame.answer_start(*texts) is None

    def _cut(self, text: str) -> str:
        return text[: min((text.index(x) for x in self.stop if x in text), default=None)]


def generate(
    engine: Engine, reader: Reader, prompts: Sequence[Prompt], sampling: Sampling, start: int = 0
) -> Iterator[list[list[int]]]:
    """For each batch from the prompt at `start`, the tokens before each answer's end token."""
    encoder, most = reader.encoder, ROWS_AT_ONCE

    def room(prompt: Prompt) -> int:
        return min(sampling.max_new_tokens, encoder.context - len(prompt.ids))

    def fit_together(batch: Sequence[Prompt]) -> bool:
        # A prompt near the model's limit goes apart, so that it cuts no other answer.
        longest = max(len(one.ids) for one in batch) + room(batch[0])
        return len(set(map(room, batch))) == 1 and len(batch) * longest <= _TOKENS_AT_ONCE

    def stopped(written: list[list[int]]) -> list[bool]:
        return list(map(reader.has_stopped, batch, written))

    while batch := list(prompts[start : start + most]):
        while len(batch) > 1 and not fit_together(batch):
            batch.pop()
        settings = replace(sampling, max_new_tokens=room(batch[0]), seed=sampling.seed + start)
        if reader.stop and not sampling.watch:
            settings = replace(settings, watch=stopped)
        try:
            written = engine.generate([one.ids for one in batch], settings)
        except (RuntimeError, ValueError) as error:
            # Devices that share the weights would be left waiting for this one.
            if len(batch) == 1 or engine.mesh.splits_weights or not is_out_of_memory(error):
                raise
            most = len(batch) // 2
        else:
            start += len(batch)
            yield [list(encoder.written(ids)) for ids in written]
            continue
        gc.collect()
