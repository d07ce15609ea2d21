"""DPO's losses, written once for NumPy, torch and JAX. `xp` is the array library."""

from dataclasses import dataclass
from typing import Any

from remotetune.recipes.config.sections import DpoConfig

# The columns of the loss inputs. Sequences alternate: chosen, rejected.
WEIGHT, REFERENCE, PER_TOKEN = range(3)


@dataclass(frozen=True)
class DpoLoss:
    settings: DpoConfig

    def __call__(self, xp: Any, logprobs: Any, loss_inputs: Any) -> Any:
        return (loss_inputs[::2, WEIGHT] * self.per_pair(xp, logprobs, loss_inputs)).sum()

    def per_pair(self, xp: Any, logprobs: Any, loss_inputs: Any) -> Any:
        kind, beta, flips = self.settings.loss, self.settings.beta, self.settings.label_smoothing
        log_ratios = logprobs - loss_inputs[:, REFERENCE]
        chosen, rejected = beta * log_ratios[::2], beta * log_ratios[1::2]
        margin = chosen - rejected

        def softplus(x: Any) -> Any:
            return xp.logaddexp(x, xp.zeros_like(x))

        def sigmoid(x: Any) -> Any:
            return xp.exp(-softplus(-x))

        if kind == "sigmoid":
            return softplus(-margin)
        if kind == "robust":
            return ((1 - flips) * softplus(-margin) - flips * softplus(margin)) / (1 - 2 * flips)
        if kind == "hinge":
            return (1 - margin) * (margin < 1)
        if kind == "ipo":
            means = log_ratios * loss_inputs[:, PER_TOKEN]
            return (means[::2] - means[1::2] - 1 / (2 * beta)) ** 2
        if kind == "apo_zero":
            return sigmoid(-chosen) + sigmoid(rejected)
        return sigmoid(chosen) + sigmoid(-margin)
