"""The prompts that are answered before and after training."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from remotetune.errors import ConfigError
from remotetune.recipes.config.sections import DataConfig
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.dataset import RowDataset
from remotetune.recipes.data.schemas.row_schemas import Row, question
from remotetune.recipes.data.templates.reasoning import split_inline
from remotetune.recipes.data.tokenize import ChatEncoder
from remotetune.recipes.engines.base import Engine, Sampling
from remotetune.recipes.models.notes import PromptFormat

DEFAULT_PROMPTS = 3
_AT_ONCE = 16
_TEXT_SHOWN = 200


@dataclass(frozen=True)
class Prompt:
    shown: str
    ids: list[int]
    expected: str | None = None
    is_chat: bool = False


@dataclass(frozen=True)
class PromptStyle:
    """How a bare prompt is put to the model."""

    form: PromptFormat
    system: str | None
    template_kwargs: dict[str, Any]

    @classmethod
    def like(cls, rows: RowDataset, settings: DataConfig, encoder: ChatEncoder) -> Self:
        """As these rows put theirs. What they all have counts as if it were a setting."""
        row, system, kwargs = rows[0], rows.facts.system, rows.facts.template_kwargs
        form: PromptFormat = "chat"
        if row.text is not None:
            opening = row.text[: row.starts[0]].rstrip() if row.starts else ""
            cue = encoder.has_own_template and opening and encoder.template.cue.strip()
            form = "templated" if cue and opening.endswith(cue) else "text"
        return cls(form, system or settings.system, settings.chat_template_kwargs | (kwargs or {}))


def choose_prompts(
    config: TuningConfig, rows: Sequence[Row], encoder: ChatEncoder, asking: PromptStyle
) -> list[Prompt]:
    if config.samples is None:
        prompts = (_from_row(row, encoder) for row in rows[: 10 * DEFAULT_PROMPTS])
        usable = [prompt for prompt in prompts if 0 < len(prompt.ids) < encoder.max_length]
        return usable[:DEFAULT_PROMPTS]
    return given(config.samples, encoder, asking)


def given(texts: Sequence[str], encoder: ChatEncoder, asking: PromptStyle) -> list[Prompt]:
    def as_prompt(text: str) -> Prompt:
        # A model that learns plain text continues the prompt, and has no turn to answer.
        has_cue = asking.form == "templated" and encoder.template.cue.strip() in text
        if asking.form == "text" or has_cue:
            return Prompt(text, encoder.text_prompt(text))
        ids = encoder.chat_prompt(question(text, asking.system), None, asking.template_kwargs)
        return Prompt(text, ids, is_chat=True)

    prompts = list(map(as_prompt, texts))
    for prompt in prompts:
        if not 0 < len(prompt.ids) < encoder.context:
            raise ConfigError(
                f"The prompt {prompt.shown[:40]!r} has {len(prompt.ids)} tokens, and the model "
                f"takes 1 to {encoder.context - 1}.\n  Change the prompt."
            )
    return prompts


def answers(
    engine: Engine,
    encoder: ChatEncoder,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    *,
    raw: bool = False,
) -> list[str]:
    def text(prompt: Prompt, ids: Sequence[int]) -> str:
        if prompt.is_chat and not raw:
            return encoder.answer(ids, prompt.ids)
        return encoder.decode(encoder.written(ids), special=raw)

    def room(prompt: Prompt) -> int:
        return min(sampling.max_new_tokens, encoder.context - len(prompt.ids))

    texts: list[str] = []
    # A prompt near the model's limit goes apart from the others, so that it cuts no other answer.
    for tokens, group in itertools.groupby(prompts, room):
        while batch := list(itertools.islice(group, _AT_ONCE)):
            settings = replace(sampling, max_new_tokens=tokens, seed=sampling.seed + len(texts))
            texts += map(text, batch, engine.generate([one.ids for one in batch], settings))
    return texts


def _from_row(row: Row, encoder: ChatEncoder) -> Prompt:
    if row.text is not None and row.starts:
        opening, answer = row.text[: row.starts[-1]], row.text[row.starts[-1] :]
        return Prompt(opening, encoder.text_prompt(opening), answer)
    if row.text is not None:
        text = row.text[: 2 * _TEXT_SHOWN]
        opening = text[: len(text) // 2].rsplit(" ", 1)[0]
        return Prompt(opening, encoder.text_prompt(opening), text[len(opening) :])
    last = row.answers[-1]
    ids = encoder.chat_prompt(row.messages[:last], row.tools, row.template_kwargs)
    expected = split_inline(row.messages[last]["content"])[1]
    return Prompt(row.messages[last - 1]["content"], ids, expected, is_chat=True)
