"""Classification: one label for each text, from a head on the model."""

from collections.abc import Sequence

import numpy as np

from remotetune.recipes.data.labels import LabelEncoder, check_labels
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.tokenized_dataset import Tokenizing
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.engines.base import Engine
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.engines.prompts import DEFAULT_PROMPTS, Prompt
from remotetune.recipes.models.tensors import Tensor
from remotetune.recipes.output.evaluation import Evaluation
from remotetune.recipes.scoring.calls import Completion, Question
from remotetune.recipes.tasks.base import Task, TaskSetup


class Classify(Task):
    is_classifier = True
    eval_metrics = ("eval_accuracy", "eval_macro_f1")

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
            rows = rows[:: max(1, len(rows) // DEFAULT_PROMPTS)][:DEFAULT_PROMPTS]
        else:
            rows = [Row(f"Text {number}", text) for number, text in enumerate(config.samples, 1)]
        self.prompts = [Prompt(row.text or "", [], row.label) for row in rows]
        self.prompt_examples = [self._encoder.example(row) for row in rows]

    def _tokenizing(self, setup: TaskSetup) -> Tokenizing:
        encoder, skips = self._encoder, setup.config.data.skip_bad_rows
        return Tokenizing(encoder.example, encoder.key, encoder.max_length, skips)

    def evaluate(self, engine: Engine, batcher: Microbatcher) -> Evaluation:
        if not self.held_out:
            return Evaluation()
        logprobs = self.logprobs(engine, batcher, self.held_out)
        wanted = np.array([example.sequences[0].ids[-1] for example in self.held_out])
        found, losses = logprobs.argmax(1), -logprobs[np.arange(len(wanted)), wanted]
        metrics = {
            "eval_loss": float(losses.mean(dtype=np.float64)),
            "eval_accuracy": float((found == wanted).mean()),
            "eval_macro_f1": _macro_f1(wanted, found),
        }
        scores = {"loss": losses.tolist(), "accuracy": (found == wanted).astype(float).tolist()}
        return Evaluation(metrics, scores, [self._labels[number] for number in found])

    def question(self, row: Row) -> Question:
        text, label = row.text or "", row.label or ""
        return Question(row, Prompt(text, [], label), text, Completion(label, []))

    def completions(
        self, engine: Engine, batcher: Microbatcher, questions: Sequence[Question], own: Evaluation
    ) -> list[Completion | None]:
        return [Completion(str(label), []) for label in own.answers]

    def answers(self, engine: Engine, batcher: Microbatcher) -> list[str]:
        logprobs = self.logprobs(engine, batcher, self.prompt_examples)
        return [self._labels[number] for number in logprobs.argmax(1)]

    def logprobs(self, engine: Engine, batcher: Microbatcher, rows: Sequence[Example]) -> Tensor:
        """Of each label, for each row."""
        return batcher.classify(engine, rows, len(self._labels))


def _macro_f1(wanted: Tensor, found: Tensor) -> float:
    """Over the labels that some row has or is given, as in scikit-learn."""
    occurrences = np.bincount(np.concatenate([wanted, found]))
    hits = np.bincount(wanted[wanted == found], minlength=len(occurrences))
    return float((2 * hits[occurrences > 0] / occurrences[occurrences > 0]).mean())
