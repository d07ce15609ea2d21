"""GRPO's advantages, and TRL's losses written once for NumPy, torch and JAX."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from remotetune.recipes.config.grpo import GrpoConfig
from remotetune.recipes.models.tensors import Tensor
from remotetune.recipes.scoring.rewards import mean_of, spread_of

# The columns of the loss inputs. The last two are logprobs: when sampled, and the reference's.
WEIGHT, ADVANTAGE, OLD, REFERENCE = range(4)


def advantages(rewards: Tensor, settings: GrpoConfig) -> Tensor:
    """`rewards` has a line for each group. A completion with none has no advantage."""
    spreads = np.array(list(map(spread_of, rewards)))[:, None]
    found = np.nan_to_num(rewards - np.array(list(map(mean_of, rewards)))[:, None]) * (spreads > 0)
    if settings.scale_rewards != "none":
        found /= 1e-4 + (spreads if settings.scale_rewards == "group" else spread_of(rewards))
    return np.asarray(found).ravel()


def token_weights(counts: Tensor, settings: GrpoConfig) -> Tensor:
    """Of each completion's tokens, from how many of them count."""
    divisors = {
        "dapo": max(1, counts.sum()),
        "grpo": len(counts) * np.maximum(1, counts),
        "dr_grpo": len(counts) * settings.max_completion_length,
    }
    return np.asarray((counts > 0) / divisors[settings.loss])


@dataclass(frozen=True)
class GrpoLoss:
    settings: GrpoConfig

    def __call__(self, xp: Any, logprobs: Any, inputs: Any) -> Any:
        low, high = self.settings.epsilon, self.settings.epsilon_high
        ratio, advantage = xp.exp(logprobs - inputs[:, OLD]), inputs[:, ADVANTAGE]
        clipped = xp.clip(ratio, 1 - low, 1 + (low if high is None else high))
        # Not as a minimum, whose gradient the libraries share out differently at a tie.
        loss = -xp.where(ratio * advantage <= clipped * advantage, ratio, clipped) * advantage
        if self.settings.beta:
            loss = loss + self.settings.beta * kl(xp, logprobs, inputs)
        return inputs[:, WEIGHT] * loss

    def on_policy(self, xp: Any, logprobs: Any, inputs: Any) -> Any:
        """It has the same gradient while the ratio is 1, and needs no pass for the old logprobs."""
        loss = -inputs[:, ADVANTAGE] * logprobs
        if self.settings.beta:
            loss = loss + self.settings.beta / 2 * (logprobs - inputs[:, REFERENCE]) ** 2
        return inputs[:, WEIGHT] * loss


def kl(xp: Any, logprobs: Any, inputs: Any) -> Any:
    """Each token's estimate, times its ratio."""
    gap = inputs[:, REFERENCE] - logprobs
    return (xp.exp(gap) - gap - 1) * xp.exp(logprobs - inputs[:, OLD])
