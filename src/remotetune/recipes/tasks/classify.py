"""Classification: one label for each text, from a head on the model."""

from collections.abc import Sequence

import numpy as np

from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.dataset import Table
from remotetune.recipes.data.labels import LabelCodec, check_labels
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.tokenized_dataset import Tokenizing
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.engines import generation
from remotetune.recipes.engines.base import Engine
from remotetune.recipes.engines.microbatching import Layout
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.tensors import Tensor
from remotetune.recipes.tasks.base import Scores, Task


class Classify(Task):
    def __init__(
        self,
        config: TuningConfig,
        model: Model,
        train_rows: Table,
        eval_rows: Table,
        labels: Sequence[str],
    ) -> None:
        check_labels(eval_rows, labels)
        model.ensure_padding()
        self._labels = labels
        longest = min(config.data.max_length or model.context, model.context)
        codec = LabelCodec(model.tokenizer, labels, longest, model.embeddings)
        skips = config.data.skip_bad_rows
        tokenizing = Tokenizing(codec.example, codec.key, codec.max_length, skips)
        super().__init__(tokenizing, train_rows, eval_rows)
        rows: Sequence[Row]
        if config.samples is None:
            rows = (self.held_out or self.training).rows
            # Spread out, since such files are often sorted by label.
            rows = rows[:: max(1, len(rows) // generation.BY_DEFAULT)][: generation.BY_DEFAULT]
        else:
            rows = [Row(f"Text {number}", text) for number, text in enumerate(config.samples, 1)]
        self.prompts = [generation.Prompt(row.text or "", [], row.label) for row in rows]
        self.questions = [codec.example(row) for row in rows]

    def evaluate(self, engine: Engine, layout: Layout) -> Scores:
        if not self.held_out:
            return {}
        scores = self.log_probabilities(engine, layout, self.held_out)
        wanted = np.array([example.runs[0].ids[-1] for example in self.held_out])
        return {
            "eval_loss": -float(scores[np.arange(len(wanted)), wanted].mean(dtype=np.float64)),
            "eval_accuracy": float((scores.argmax(1) == wanted).mean()),
        }

    def answers(self, engine: Engine, layout: Layout) -> list[str]:
        scores = self.log_probabilities(engine, layout, self.questions)
        return [self._labels[number] for number in scores.argmax(1)]

    def log_probabilities(self, engine: Engine, layout: Layout, rows: Sequence[Example]) -> Tensor:
        """Of each label, for each row."""
        return layout.classify(engine, rows, len(self._labels))
