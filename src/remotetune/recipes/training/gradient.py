"""A step's gradient, which is found again after an overflow or a lack of memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from remotetune.recipes.engines.base import Engine
from remotetune.recipes.engines.microbatching import Microbatcher, Step
from remotetune.recipes.output.metrics import Metrics

# float16 gradients are scaled up so that they do not round to zero.
LARGEST_LOSS_SCALE = 2.0**16
STEPS_BETWEEN_DOUBLINGS = 200


@dataclass(frozen=True)
class Batch:
    """Rows that are ready to be learned."""

    step: Step
    # Adds up the gradient of so many times their loss. Returns `loss`, unscaled.
    accumulate: Callable[[float], Metrics]


@dataclass
class Gradient:
    engine: Engine
    microbatcher: Microbatcher
    seed: int
    step: int
    scale: float
    loss: float = 0.0
    _batches: list[Batch] = field(default_factory=list)

    @staticmethod
    def scale_for(engine: Engine, step: int, last: float | None) -> float:
        if engine.dtype != "float16":
            return 1.0
        growth = 2 if step % STEPS_BETWEEN_DOUBLINGS == 0 else 1
        return min((last or LARGEST_LOSS_SCALE) * growth, LARGEST_LOSS_SCALE)

    def add(self, batch: Batch) -> Metrics:
        self._batches.append(batch)
        metrics = self._accumulate(len(self._batches) - 1)
        self.loss += metrics["loss"]
        return metrics

    def norm(self) -> float:
        """An overflow costs another try and not the step, so the curve is that of float32."""
        while True:
            norm = self.engine.gradient_norm() / self.scale
            if math.isfinite(norm) or self.scale <= 1 or not math.isfinite(self.loss):
                return norm
            self.engine.discard_gradient()
            self.scale /= 2
            self._accumulate(0)

    def _accumulate(self, first: int) -> Metrics:
        """The batches from `first` on. Once memory has run out, the earlier ones are lost too."""

        def work() -> Metrics:
            nonlocal first
            start, first = first, 0
            for number, batch in enumerate(self._batches[start:], start):
                # Drawn from the step, so that a resumed run needs no stored random state.
                entropy = np.random.SeedSequence([self.seed, self.step, *[number] * bool(number)])
                self.engine.seed_dropout(int(entropy.generate_state(1)[0]) >> 1)
                metrics = batch.accumulate(self.scale)
            return metrics

        return self.microbatcher.within_memory(self.engine, self._batches[-1].step, work)
