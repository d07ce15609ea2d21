"""A batch of completions with their advantages, which serves `grpo.num_iterations` steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from remotetune.recipes.config.grpo import GrpoConfig
from remotetune.recipes.data.tokens import Example, Tokens
from remotetune.recipes.engines.base import Engine, TokenLoss
from remotetune.recipes.engines.microbatching import Microbatcher, Step
from remotetune.recipes.models import tensors
from remotetune.recipes.models.tensors import Tensor, Tensors
from remotetune.recipes.output.metrics import Metrics
from remotetune.recipes.tasks import grpo_losses
from remotetune.recipes.tasks.grpo_losses import OLD, REFERENCE, WEIGHT, GrpoLoss


@dataclass
class Experience:
    settings: GrpoConfig
    # Only those that add to the gradient.
    examples: list[Example]
    # A row for each of their learned tokens.
    inputs: Tensor
    # Of the rewards and the lengths.
    metrics: Metrics

    @classmethod
    def of(
        cls,
        settings: GrpoConfig,
        examples: Sequence[Example],
        advantages: Tensor,
        are_cut: Sequence[bool],
        metrics: Metrics,
    ) -> Self:
        is_masked = np.array(are_cut) & settings.mask_truncated_completions
        counts = np.array([example.labels for example in examples]) * ~is_masked
        columns = np.zeros((len(examples), 4))
        columns[:, WEIGHT] = grpo_losses.token_weights(counts, settings)
        columns[:, grpo_losses.ADVANTAGE] = advantages
        kept = np.flatnonzero(counts * ((advantages != 0) | bool(settings.beta)))
        inputs = columns[kept].repeat(counts[kept], 0)
        return cls(settings, [examples[number] for number in kept.tolist()], inputs, metrics)

    def score_reference(self, engine: Engine, batcher: Microbatcher) -> None:
        with engine.as_reference():
            found = batcher.token_logprobs(engine, self.examples, self.settings.temperature)
        self.inputs[:, REFERENCE] = found

    def accumulate(
        self, engine: Engine, batcher: Microbatcher, step: Step, scale: float, *, is_first: bool
    ) -> Metrics:
        formula, scaled = GrpoLoss(self.settings), self.inputs * [scale, 1, 1, 1]
        used = formula.on_policy if is_first else formula
        loss = TokenLoss.of(used, scaled, self.examples, self.settings.temperature)
        logprobs = batcher.backward(engine, step, loss).astype(np.float64)
        if is_first:
            self.inputs[:, OLD] = logprobs
        with np.errstate(all="ignore"):  # The loop deals with a loss that is not finite.
            found = {"loss": float(formula(np, logprobs, self.inputs).sum())}
            if self.settings.beta:
                found["kl"] = float(
                    grpo_losses.kl(np, logprobs, self.inputs).sum() / max(1, len(logprobs))
                )
        return found | self.metrics

    def state(self) -> Tensors:
        sequences = [example.sequences[0] for example in self.examples]
        tokens = [[seq.ids.tolist(), np.flatnonzero(seq.learned).tolist()] for seq in sequences]
        return {"inputs": self.inputs, "batch": tensors.of_json([tokens, self.metrics])}

    @classmethod
    def restored(cls, settings: GrpoConfig, state: Tensors) -> Self:
        tokens, metrics = tensors.as_json(state["batch"])
        sequences = (
            Tokens(np.array(ids, np.int32), np.isin(range(len(ids)), own)) for ids, own in tokens
        )
        examples = [Example((seq,), False) for seq in sequences]
        return cls(settings, examples, state["inputs"].copy(), metrics)
