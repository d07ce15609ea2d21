"""Has an engine answer prompts, a batch at a time, and reads what it has written."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from remotetune.recipes.data.schemas.messages import Message
from remotetune.recipes.data.tokenize import ChatEncoder
from remotetune.recipes.engines import sampler
from remotetune.recipes.engines.base import Engine, Sampling
from remotetune.recipes.engines.prompts import Prompt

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
    engine: Engine,
    reader: Reader,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    max_new_tokens: int,
    start: int = 0,
) -> Iterator[list[list[int]]]:
    """For each batch from the prompt at `start`, the tokens before each answer's end token."""
    encoder, asked = reader.encoder, requests(reader, prompts[start:], max_new_tokens, 0, start)
    for written in sampler.sample(
        engine, asked, sampling, encoder.context, sampler.Room.of(engine)
    ):
        yield [list(encoder.written(ids)) for ids in written]


def requests(
    reader: Reader, prompts: Sequence[Prompt], max_new_tokens: int, step: int, first_row: int
) -> list[sampler.Request]:
    return [
        sampler.Request(
            prompt.ids,
            min(max_new_tokens, reader.encoder.context - len(prompt.ids)),
            step,
            row,
            watch=functools.partial(reader.has_stopped, prompt) if reader.stop else None,
        )
        for row, prompt in enumerate(prompts, first_row)
    ]
