"""Direct preference optimisation.

The reference is the model as the run finds it, with any parent adapter. Its log-probabilities are
taken once, before the first step, so there is no second model and no second pass in later epochs.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.dataset import RowDataset
from remotetune.recipes.data.preference_pairs import pair_example
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.tokenized_dataset import Trait
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.engines.base import Engine, Loss
from remotetune.recipes.engines.microbatching import Microbatcher, Step
from remotetune.recipes.messages.notices import counting, notice
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.tensors import Tensor, Tensors
from remotetune.recipes.output.metrics import Metrics
from remotetune.recipes.tasks.dpo_losses import REFERENCE, DpoLoss
from remotetune.recipes.tasks.sft import Sft


class Dpo(Sft):
    paired = True

    def __init__(
        self,
        config: TuningConfig,
        model: Model,
        train_rows: RowDataset,
        eval_rows: RowDataset,
    ) -> None:
        super().__init__(config, model, train_rows, eval_rows)
        self._formula = DpoLoss(config.dpo)
        # Each answer's log-probability under the reference.
        self._reference = np.zeros((len(self.training), 2), np.float32)
        self._eval_reference = np.zeros((len(self.held_out), 2), np.float32)
        if config.dpo.label_smoothing and config.dpo.loss != "robust":
            notice(f"As in TRL, {config.dpo.loss} ignores dpo.label_smoothing. robust uses it.")
        if same := self.training.having(Trait.SAME_RUNS) + self.held_out.having(Trait.SAME_RUNS):
            pairs = len(self.training) + len(self.held_out)
            notice(
                f"In {same:,} of {pairs:,} pairs the answers are the same. They teach "
                "nothing, and count as misses in the accuracy."
            )

    def begin(
        self, engine: Engine, microbatcher: Microbatcher, steps: Iterable[list[int]]
    ) -> Metrics:
        is_free = self._config.dpo.reference_free
        for rows in counting([] if is_free else list(steps), "Scoring the reference", "batches"):
            # In the bins of the step itself, so that the first margins are exactly zero.
            pairs = [self.training[row] for row in rows]
            self._reference[rows] = microbatcher.forward(engine, pairs).reshape(-1, 2)
        sums = microbatcher.forward(engine, self.held_out)
        if not is_free:
            self._eval_reference = sums.reshape(-1, 2)
        return self._eval_scores(sums)

    def accumulate(
        self, engine: Engine, microbatcher: Microbatcher, step: Step, scale: float
    ) -> Metrics:
        loss_inputs = _terms(step.examples, self._reference[step.rows], scale / len(step.rows))
        return self._scores(
            microbatcher.backward(engine, step, Loss(self._formula, loss_inputs)), loss_inputs
        )

    def evaluate(self, engine: Engine, microbatcher: Microbatcher) -> Metrics:
        return self._eval_scores(microbatcher.forward(engine, self.held_out))

    def state(self) -> Tensors:
        return {"reference": self._reference, "eval_reference": self._eval_reference}

    def restore(self, state: Tensors) -> None:
        self._reference, self._eval_reference = state["reference"], state["eval_reference"]

    @property
    def _key(self) -> list[object]:
        settings = self._config.dpo
        return [*super()._key, settings.max_prompt_length, settings.max_completion_length]

    def _tokenize(self, row: Row) -> Example:
        return pair_example(row, self._encoder, self._config.dpo)

    def _eval_scores(self, sums: Tensor) -> Metrics:
        if not self.held_out:
            return {}
        scores = self._scores(sums, _terms(self.held_out, self._eval_reference, 1))
        return {
            "eval_loss": scores["loss"],
            "eval_accuracy": scores["reward_accuracy"],
            "eval_reward_margin": scores["reward_margin"],
        }

    def _scores(self, sums: Tensor, loss_inputs: Tensor) -> Metrics:
        with np.errstate(all="ignore"):  # The loop deals with a loss that is not finite.
            losses = self._formula.of_each_pair(np, sums.astype(np.float64), loss_inputs)
            rewards = self._config.dpo.beta * (sums - loss_inputs[:, REFERENCE]).reshape(-1, 2)
            margins = rewards[:, 0] - rewards[:, 1]
            return {
                "loss": float(losses.mean()),
                "reward_margin": float(margins.mean()),
                "reward_accuracy": float((margins > 0).mean(dtype=np.float64)),
            }


def _terms(pairs: Sequence[Example], reference: Tensor, weight: float) -> Tensor:
    lengths = np.array([seq.learned.sum() for pair in pairs for seq in pair.sequences])
    columns = np.full(len(lengths), weight), reference.ravel(), 1 / lengths
    return np.stack(columns, axis=1).astype(np.float32)
