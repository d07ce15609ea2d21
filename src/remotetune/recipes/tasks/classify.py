"""Classification: one label for each text, from a head on the model."""

from collections.abc import Sequence

import numpy as np

from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.dataset import RowDataset
from remotetune.recipes.data.labels import LabelEncoder, check_labels
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.tokenized_dataset import Tokenizing
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.engines import generation
from remotetune.recipes.engines.base import Engine
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.tensors import Tensor
from remotetune.recipes.output.metrics import Metrics
from remotetune.recipes.tasks.base import Task


class Classify(Task):
    def __init__(
        self,
        config: TuningConfig,
        model: Model,
        train_rows: RowDataset,
        eval_rows: RowDataset,
        labels: Sequence[str],
    ) -> None:
        check_labels(eval_rows, labels)
        model.ensure_padding()
        self._labels = labels
        longest = min(config.data.max_length or model.context, model.context)
        encoder = LabelEncoder(model.tokenizer, labels, longest, model.embeddings)
        skips = config.data.skip_bad_rows
        tokenizing = Tokenizing(encoder.example, encoder.key, encoder.max_length, skips)
        super().__init__(tokenizing, train_rows, eval_rows)
        rows: Sequence[Row]
        if config.samples is None:
            rows = (self.held_out or self.training).rows
            # Spread out, since such files are often sorted by label.
            rows = rows[:: max(1, len(rows) // generation.BY_DEFAULT)][: generation.BY_DEFAULT]
        else:
            rows = [Row(f"Text {number}", text) for number, text in enumerate(config.samples, 1)]
        self.prompts = [generation.Prompt(row.text or "", [], row.label) for row in rows]
        self.questions = [encoder.example(row) for row in rows]

    def evaluate(self, engine: Engine, microbatcher: Microbatcher) -> Metrics:
        if not self.held_out:
            return {}
        scores = self.logprobs(engine, microbatcher, self.held_out)
        wanted = np.array([example.sequences[0].ids[-1] for example in self.held_out])
        return {
            "eval_loss": -float(scores[np.arange(len(wanted)), wanted].mean(dtype=np.float64)),
            "eval_accuracy": float((scores.argmax(1) == wanted).mean()),
        }

    def answers(self, engine: Engine, microbatcher: Microbatcher) -> list[str]:
        scores = self.logprobs(engine, microbatcher, self.questions)
        return [self._labels[number] for number in scores.argmax(1)]

    def logprobs(
        self, engine: Engine, microbatcher: Microbatcher, rows: Sequence[Example]
    ) -> Tensor:
        """Of each label, for each row."""
        return microbatcher.classify(engine, rows, len(self._labels))
