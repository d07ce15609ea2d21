"""What a task offers. By default it raises the log-probability of its examples' labels."""

import abc
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from remotetune.recipes.data.dataset import Numbers, RowDataset
from remotetune.recipes.data.tokenized_dataset import TokenizedDataset, Tokenizing, Trait
from remotetune.recipes.engines.base import Engine, Loss
from remotetune.recipes.engines.generation import Prompt
from remotetune.recipes.engines.microbatching import Microbatcher, Step
from remotetune.recipes.messages.notices import collected, notice
from remotetune.recipes.models.tensors import Tensors
from remotetune.recipes.output.metrics import Metrics


class Task(abc.ABC):
    # Whether an example's loss needs all its runs at once.
    paired: ClassVar[bool] = False

    prompts: list[Prompt]

    def __init__(
        self, tokenizing: Tokenizing, train_rows: RowDataset, eval_rows: RowDataset
    ) -> None:
        with collected() as notes:  # Rows of one file would give the same notice twice.
            self.training = TokenizedDataset.of(train_rows, tokenizing, "training")
            self.held_out = TokenizedDataset.of(eval_rows, tokenizing, "eval")
        for note in notes:
            notice(note)

    @property
    def sequence_lengths(self) -> Numbers:
        return np.concatenate([self.training.sequence_lengths, self.held_out.sequence_lengths])

    @property
    def notes(self) -> dict[str, Any]:
        """What a later use of the result has to know of this task, as fields of `Notes`."""
        return {}

    def row_counts(self, skipped_in_reading: int) -> dict[str, int]:
        """Under the names that a plan and summary.json share."""
        refused = self.training.having(Trait.BAD) + self.held_out.having(Trait.BAD)
        return {
            "train_rows": len(self.training),
            "eval_rows": len(self.held_out),
            "truncated_rows": self.training.having(Trait.TRUNCATED),
            "dropped_rows": self.training.having(Trait.DROPPED),
            "skipped_rows": skipped_in_reading + refused,
        }

    def begin(
        self, engine: Engine, microbatcher: Microbatcher, steps: Iterable[list[int]]
    ) -> Metrics:
        """Look at the model before it is trained on these rows, and return its eval scores."""
        return self.evaluate(engine, microbatcher)

    def accumulate(
        self, engine: Engine, microbatcher: Microbatcher, step: Step, scale: float
    ) -> Metrics:
        """Add up the gradient of `scale` times the step's loss. Returns `loss`, unscaled."""
        examples = step.examples
        # Every bin is weighted by the whole batch, so that its size does not matter.
        labels = sum(example.labels for example in examples)
        loss_inputs = np.full(
            (sum(len(e.sequences) for e in examples), 1), scale / labels, np.float32
        )
        sums = microbatcher.backward(engine, step, Loss(weighted_nll, loss_inputs))
        return {"loss": -float(sums.sum(dtype=np.float64)) / labels}

    def evaluate(self, engine: Engine, microbatcher: Microbatcher) -> Metrics:
        if not self.held_out:
            return {}
        total = float(microbatcher.forward(engine, self.held_out).sum(dtype=np.float64))
        return {"eval_loss": -total / int(self.held_out.labels.sum())}

    @abc.abstractmethod
    def answers(self, engine: Engine, microbatcher: Microbatcher) -> list[str]:
        """What the model makes of each of `prompts`."""

    def state(self) -> Tensors:
        """What `begin` has found and a resumed run needs."""
        return {}

    def restore(self, state: Tensors) -> None:
        assert not state


def weighted_nll(xp: Any, sums: Any, loss_inputs: Any) -> Any:
    return -(loss_inputs[:, 0] * sums).sum()
