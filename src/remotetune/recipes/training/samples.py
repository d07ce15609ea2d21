"""The prompts that are answered before and after training."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from remotetune.errors import ConfigError
from remotetune.recipes.config import TuningConfig
from remotetune.recipes.data.shapes import Row, question
from remotetune.recipes.data.tokenize import Codec
from remotetune.recipes.engines.base import Engine, Sampling

BY_DEFAULT = 3
_AT_ONCE = 16
_TEXT_SHOWN = 200


@dataclass(frozen=True)
class Prompt:
    shown: str
    ids: list[int]
    expected: str | None = None


def choose_prompts(config: TuningConfig, rows: Sequence[Row], codec: Codec) -> list[Prompt]:
    if config.samples is None:
        prompts = (_from_row(row, codec) for row in rows[: 10 * BY_DEFAULT])
        return [prompt for prompt in prompts if 0 < len(prompt.ids) < codec.max_length][:BY_DEFAULT]
    # A model that learns plain text continues the prompt, and has no turn to answer.
    return given(config.samples, codec, config.data.system, template=rows[0].text is None)


def given(
    texts: Sequence[str], codec: Codec, system: str | None, *, template: bool
) -> list[Prompt]:
    prompts = [
        Prompt(
            text, codec.chat_prompt(question(text, system)) if template else codec.text_prompt(text)
        )
        for text in texts
    ]
    for prompt in prompts:
        if not 0 < len(prompt.ids) < codec.context:
            raise ConfigError(
                f"The prompt {prompt.shown[:40]!r} has {len(prompt.ids)} tokens, and the model "
                f"takes 1 to {codec.context - 1}.\n  Change the prompt."
            )
    return prompts


def answers(
    engine: Engine, codec: Codec, prompts: Sequence[Prompt], sampling: Sampling
) -> list[str]:
    def room(prompt: Prompt) -> int:
        return min(sampling.max_new_tokens, codec.context - len(prompt.ids))

    texts: list[str] = []
    # A prompt near the model's limit goes apart from the others, so that it cuts no other answer.
    for tokens, group in itertools.groupby(prompts, room):
        while batch := [prompt.ids for prompt in itertools.islice(group, _AT_ONCE)]:
            settings = dataclasses.replace(
                sampling, max_new_tokens=tokens, seed=sampling.seed + len(texts)
            )
            texts += map(codec.answer, engine.generate(batch, settings))
    return texts


def _from_row(row: Row, codec: Codec) -> Prompt:
    if row.text is not None and row.starts:
        opening, answer = row.text[: row.starts[-1]], row.text[row.starts[-1] :]
        return Prompt(opening, codec.text_prompt(opening), answer)
    if row.text is not None:
        text = row.text[: 2 * _TEXT_SHOWN]
        opening = text[: len(text) // 2].rsplit(" ", 1)[0]
        return Prompt(opening, codec.text_prompt(opening), text[len(opening) :])
    last = row.answers[-1]
    ids = codec.chat_prompt(row.messages[:last], row.tools)
    return Prompt(row.messages[last - 1]["content"], ids, row.messages[last]["content"])
