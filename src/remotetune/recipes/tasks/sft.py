"""Supervised tuning: learn each row's answer."""

from typing import Any

from remotetune.recipes.data.tokenized_dataset import Tokenizing
from remotetune.recipes.engines import generation
from remotetune.recipes.engines.base import Engine, Sampling
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.tasks.base import Task, TaskSetup


class Sft(Task):
    def __init__(self, setup: TaskSetup) -> None:
        data, train_rows, eval_rows = setup.config.data, setup.train_rows, setup.eval_rows
        encoder = setup.model.load_encoder(data.max_length, data.chat_template_kwargs)
        if not encoder.has_own_template and train_rows and train_rows[0].text is None:
            notice("The model has no chat template, so a plain one is used and saved with it.")
        self._encoder = encoder
        super().__init__(setup)
        self._asking = generation.PromptStyle.like(train_rows or eval_rows, data, encoder)
        self._systems = {rows.facts.system for rows in (train_rows, eval_rows) if rows}
        rows = (self.held_out or self.training).rows
        self.prompts = generation.choose_prompts(self.config, rows, encoder, self._asking)

    def _tokenizing(self, setup: TaskSetup) -> Tokenizing:
        chat, skips = self._encoder, setup.config.data.skip_bad_rows
        return Tokenizing(chat.example, chat.key, chat.max_length, skips, chat.prefetched)

    @property
    def notes(self) -> dict[str, Any]:
        asking = self._asking
        return {
            "system": asking.system if len(self._systems) == 1 else self.config.data.system,
            "prompt_system": asking.system,
            "chat_template_kwargs": asking.template_kwargs,
            "prompt_format": asking.form,
            "end_tokens": self._encoder.end_tokens,
        }

    def answers(self, engine: Engine, batcher: Microbatcher) -> list[str]:
        sampling = Sampling(self.config.sample_tokens, self._encoder.end_tokens)
        return generation.answers(engine, self._encoder, self.prompts, sampling)
