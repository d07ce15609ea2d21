"""Prompts as tokens: those of a run's rows, and those that are given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from remotetune.errors import ConfigError
from remotetune.recipes.config.sections import DataConfig
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.dataset import Facts
from remotetune.recipes.data.schemas.messages import with_system
from remotetune.recipes.data.schemas.row_schemas import Row, asking_in_text
from remotetune.recipes.data.templates.reasoning import split_inline
from remotetune.recipes.data.tokenize import ChatEncoder
from remotetune.recipes.models.notes import PromptFormat

DEFAULT_PROMPTS = 3
_TEXT_SHOWN = 200


@dataclass(frozen=True)
class Prompt:
    shown: str
    ids: list[int]
    expected: str | None = None
    is_chat: bool = False
    tools: list[Any] | None = None


@dataclass(frozen=True)
class PromptStyle:
    """How a bare prompt is put to the model."""

    form: PromptFormat
    system: str | None
    template_kwargs: dict[str, Any]

    @classmethod
    def like(cls, row: Row, facts: Facts, settings: DataConfig, encoder: ChatEncoder) -> Self:
        """As rows like this put theirs. What they all have counts as if it were a setting."""
        system, kwargs = facts.system, facts.template_kwargs
        form: PromptFormat = "chat"
        if row.text is not None:
            opening = row.text[: row.starts[0]].rstrip() if row.starts else ""
            cue = encoder.has_own_template and opening and encoder.template.cue.strip()
            form = "templated" if cue and opening.endswith(cue) else "text"
        return cls(form, system or settings.system, settings.chat_template_kwargs | (kwargs or {}))

    def notes(self, encoder: ChatEncoder) -> dict[str, Any]:
        """As fields of `Notes`."""
        return {
            "prompt_system": self.system,
            "chat_template_kwargs": self.template_kwargs,
            "prompt_format": self.form,
            "end_tokens": encoder.end_tokens,
        }


def choose_prompts(
    config: TuningConfig,
    rows: Sequence[Row],
    encoder: ChatEncoder,
    asking: PromptStyle,
    tools: list[Any] | None = None,
) -> list[Prompt]:
    """`tools` are for the prompts of the settings."""
    if config.samples is None:
        prompts = (from_row(row, encoder) for row in rows[: 10 * DEFAULT_PROMPTS])
        usable = [prompt for prompt in prompts if 0 < len(prompt.ids) < encoder.max_length]
        return usable[:DEFAULT_PROMPTS]
    asked = (replace(asking_in_text("A prompt", text), tools=tools) for text in config.samples)
    return given(asked, encoder, asking)


def given(rows: Iterable[Row], encoder: ChatEncoder, asking: PromptStyle) -> list[Prompt]:
    """Of rows that end where the model is to answer."""

    def as_prompt(row: Row) -> Prompt:
        text = row.messages[-1]["content"]
        # A model that learns plain text continues the prompt, and has no turn to answer.
        has_cue = asking.form == "templated" and encoder.template.cue.strip() in text
        is_bare = row.asks_in_text and len(row.messages) == 1 and not row.tools
        if is_bare and (asking.form == "text" or has_cue):
            return Prompt(text, encoder.text_prompt(text))
        messages = with_system(list(row.messages), asking.system)
        kwargs = asking.template_kwargs | (row.template_kwargs or {})
        return Prompt(text, encoder.chat_prompt(messages, row.tools, kwargs), None, True, row.tools)

    prompts = list(map(as_prompt, rows))
    for prompt in prompts:
        if not 0 < len(prompt.ids) < encoder.context:
            raise ConfigError(
                f"The prompt {prompt.shown[:40]!r} has {len(prompt.ids)} tokens, and the model "
                f"takes 1 to {encoder.context - 1}.\n  Change the prompt."
            )
    return prompts


def from_row(row: Row, encoder: ChatEncoder) -> Prompt:
    """For its last answer."""
    if row.text is not None and row.starts:
        start = row.starts[-1]
        ends = [at for at in (*row.stops, *row.breaks) if at > start]
        opening, answer = row.text[:start], row.text[start : min(ends, default=None)]
        for end in encoder.end_tokens:
            answer = answer.partition(encoder.decode([end]) or "\0")[0]
        return Prompt(opening, encoder.text_prompt(opening), answer)
    if row.text is not None:
        text = row.text[: 2 * _TEXT_SHOWN]
        opening = text[: len(text) // 2].rsplit(" ", 1)[0]
        return Prompt(opening, encoder.text_prompt(opening), text[len(opening) :])
    last = row.answers[-1]
    ids = encoder.chat_prompt(row.messages[:last], row.tools, row.template_kwargs)
    expected = split_inline(row.messages[last]["content"])[1]
    return Prompt(row.messages[last - 1]["content"], ids, expected, True, row.tools)
