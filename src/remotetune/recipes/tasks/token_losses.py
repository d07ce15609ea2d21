"""A user's loss over each learned token's log-probability, with the inputs that it takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from remotetune.errors import ConfigError
from remotetune.recipes.config.functions import name_of
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.engines.base import Engine, TokenLoss
from remotetune.recipes.engines.microbatching import Microbatcher, Step
from remotetune.recipes.models.tensors import Tensor
from remotetune.recipes.output.metrics import Metrics
from remotetune.recipes.scoring.functions import described

_SHAPE = "Write it as def loss(xp, logprobs, **inputs), and return an array like logprobs."


def nll(xp: Any, logprobs: Any) -> Any:
    return -logprobs


@dataclass(frozen=True)
class _Weighted:
    """The first column of the inputs is a token's weight, and the others have these names."""

    function: Callable[..., Any]
    names: tuple[str, ...]

    def __call__(self, xp: Any, logprobs: Any, inputs: Any) -> Any:
        named = {name: inputs[:, column] for column, name in enumerate(self.names, 1)}
        return inputs[:, 0] * self.function(xp, logprobs, **named)


@dataclass(frozen=True)
class MeanLoss:
    """Over all the learned tokens of some rows."""

    function: Callable[..., Any]
    # A value for each token.
    inputs: dict[str, Tensor]
    temperature: float

    @classmethod
    def checked(
        cls,
        function: Callable[..., Any],
        inputs: Mapping[str, Any],
        temperature: float,
        examples: Sequence[Example],
    ) -> Self:
        counts = [example.labels for example in examples]
        by_token = {name: _by_token(name, values, counts) for name, values in inputs.items()}
        made = cls(function, by_token, temperature)
        made._check(sum(counts))
        return made

    def accumulate(
        self, engine: Engine, batcher: Microbatcher, step: Step, scale: float
    ) -> Metrics:
        count = sum(example.labels for example in step.examples)
        columns = np.stack([np.full(count, scale / count), *self.inputs.values()], 1)
        formula = _Weighted(self.function, tuple(self.inputs))
        loss = TokenLoss.of(formula, columns, step.examples, self.temperature)
        values = self._values(batcher.backward(engine, step, loss), slice(None))
        return {"loss": float(values.mean()), "tokens": count}

    def _values(self, logprobs: Tensor, some: slice) -> Tensor:
        inputs = {name: values[some] for name, values in self.inputs.items()}
        with np.errstate(all="ignore"):  # A loss that is not finite skips its step.
            return np.asarray(self.function(np, logprobs[some].astype(np.float64), **inputs))

    def _check(self, count: int) -> None:
        """It sees a microbatch at a time, so a sum or a mean within it would depend on those."""
        name, logprobs = name_of(self.function), np.linspace(-3, -0.1, count, dtype=np.float32)
        cut = -(-count // 2)
        try:
            whole, part = (self._values(logprobs, slice(stop)) for stop in (None, cut))
        except Exception as error:  # The user's code raises what it likes.
            raise ConfigError(
                f"The loss {name} was tried with xp as NumPy, and raised {described(error)}\n"
                f"  {_SHAPE} Use only what NumPy, torch and jax.numpy all have."
            ) from error
        if whole.shape != logprobs.shape:
            raise ConfigError(
                f"The loss {name} returned the shape {whole.shape} for {count} tokens.\n"
                f"  {_SHAPE} The trainer takes the mean."
            )
        if part.shape != (cut,) or not np.allclose(part, whole[:cut], equal_nan=True):
            raise ConfigError(
                f"The loss {name} gives a token a value that depends on other tokens, and it sees "
                "only a microbatch at a time.\n  Find such figures first, with logprobs(rows), and "
                "pass them in inputs."
            )


def _by_token(name: str, values: Any, counts: Sequence[int]) -> Tensor:
    """A row has one number for all its tokens, or one for each."""
    remedy = "Give each row a number, or a list as long as logprobs(rows) gives for it."
    try:
        rows = [np.asarray(value, np.float64) for value in values]
    except (TypeError, ValueError):
        raise ConfigError(f"The input {name} is no list of numbers.\n  {remedy}") from None
    if len(rows) != len(counts):
        raise ConfigError(
            f"The input {name} has {len(rows)} items for {len(counts)} rows.\n  {remedy}"
        )
    for number, (row, count) in enumerate(zip(rows, counts, strict=True), 1):
        if row.shape not in ((), (count,)) or not np.isfinite(row).all():
            has = f"has {row.size} values" if np.isfinite(row).all() else "is not finite"
            raise ConfigError(
                f"The input {name} {has} for row {number}, which has {count} learned tokens.\n"
                f"  {remedy}"
            )
    return np.concatenate(list(map(np.broadcast_to, rows, counts)))
