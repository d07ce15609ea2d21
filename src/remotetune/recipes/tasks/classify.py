"""Classification: one label for each text, from a head on the model."""

from collections.abc import Sequence

import numpy as np

from remotetune.recipes.data.labels import LabelEncoder, check_labels
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.tokenized_dataset import Tokenizing
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.engines import generation
from remotetune.recipes.engines.base import Engine
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.models.tensors import Tensor
from remotetune.recipes.output.metrics import Metrics
from remotetune.recipes.tasks.base import Task, TaskSetup


class Classify(Task):
    is_classifier = True
    eval_metrics = ("eval_accuracy",)

    def __init__(self, setup: TaskSetup) -> None:
        config, model, self._labels = setup.config, setup.model, setup.labels
        check_labels(setup.eval_rows, self._labels)
        model.ensure_padding()
        longest = min(config.data.max_length or model.context, model.context)
        self._encoder = LabelEncoder(model.tokenizer, self._labels, longest, model.embeddings)
        super().__init__(setup)
        rows: Sequence[Row]
        if config.samples is None:
            rows = (self.held_out or self.training).rows
            # Spread out, since such files are often sorted by label.
            rows = rows[:: max(1, len(rows) // generation.DEFAULT_PROMPTS)][
                : generation.DEFAULT_PROMPTS
            ]
        else:
            rows = [Row(f"Text {number}", text) for number, text in enumerate(config.samples, 1)]
        self.prompts = [generation.Prompt(row.text or "", [], row.label) for row in rows]
        self.prompt_examples = [self._encoder.example(row) for row in rows]

    def _tokenizing(self, setup: TaskSetup) -> Tokenizing:
        encoder, skips = self._encoder, setup.config.data.skip_bad_rows
        return Tokenizing(encoder.example, encoder.key, encoder.max_length, skips)

    def evaluate(self, engine: Engine, batcher: Microbatcher) -> Metrics:
        if not self.held_out:
            return {}
        logprobs = self.logprobs(engine, batcher, self.held_out)
        wanted = np.array([example.sequences[0].ids[-1] for example in self.held_out])
        return {
            "eval_loss": -float(logprobs[np.arange(len(wanted)), wanted].mean(dtype=np.float64)),
            "eval_accuracy": float((logprobs.argmax(1) == wanted).mean()),
        }

    def answers(self, engine: Engine, batcher: Microbatcher) -> list[str]:
        logprobs = self.logprobs(engine, batcher, self.prompt_examples)
        return [self._labels[number] for number in logprobs.argmax(1)]

    def logprobs(self, engine: Engine, batcher: Microbatcher, rows: Sequence[Example]) -> Tensor:
        """Of each label, for each row."""
        return batcher.classify(engine, rows, len(self._labels))
