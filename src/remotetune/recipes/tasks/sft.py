"""Supervised tuning: learn each row's answer."""

from typing import Any

from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.dataset import RowDataset
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.tokenized_dataset import Tokenizing
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.engines import generation
from remotetune.recipes.engines.base import Engine, Sampling
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.tasks.base import Task


class Sft(Task):
    def __init__(
        self,
        config: TuningConfig,
        model: Model,
        train_rows: RowDataset,
        eval_rows: RowDataset,
    ) -> None:
        self._config = config
        self._encoder = encoder = model.load_encoder(
            config.data.max_length, config.data.chat_template_kwargs
        )
        if not encoder.has_own_template and train_rows and train_rows[0].text is None:
            notice("The model has no chat template, so a plain one is used and saved with it.")
        skips = config.data.skip_bad_rows
        tokenizing = Tokenizing(
            self._tokenize, self._key, encoder.max_length, skips, encoder.prefetched
        )
        super().__init__(tokenizing, train_rows, eval_rows)
        self._asking = generation.Asking.like(train_rows or eval_rows, config.data, encoder)
        self._systems = {table.facts.system for table in (train_rows, eval_rows) if table}
        rows = (self.held_out or self.training).rows
        self.prompts = generation.choose_prompts(config, rows, encoder, self._asking)

    @property
    def notes(self) -> dict[str, Any]:
        asking = self._asking
        return {
            "system": asking.system if len(self._systems) == 1 else self._config.data.system,
            "prompt_system": asking.system,
            "chat_template_kwargs": asking.template_kwargs,
            "prompt_format": asking.form,
            "end_tokens": self._encoder.end_tokens,
        }

    def answers(self, engine: Engine, microbatcher: Microbatcher) -> list[str]:
        sampling = Sampling(self._config.sample_tokens, self._encoder.end_tokens)
        return generation.answers(engine, self._encoder, self.prompts, sampling)

    @property
    def _key(self) -> list[object]:
        """All that decides what `_tokenize` gives."""
        return self._encoder.key

    def _tokenize(self, row: Row) -> Example:
        return self._encoder.example(row)
