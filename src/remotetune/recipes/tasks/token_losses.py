"""A user's loss over each learned token's log-probability, with the inputs that it takes."""

import copy
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from remotetune.errors import ConfigError, TrainingError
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
    # Its values for the logprobs that it was tried on.
    trial: Tensor

    @classmethod
    def checked(
        cls,
        engine: Engine,
        function: Callable[..., Any],
        inputs: Mapping[str, Any],
        temperature: float,
        examples: Sequence[Example],
    ) -> Self:
        counts = [example.labels for example in examples]
        by_token = {name: _by_token(name, values, counts) for name, values in inputs.items()}
        made = cls(_as_it_is_now(function), by_token, temperature, np.zeros(sum(counts)))
        return replace(made, trial=made._check(engine))

    def accumulate(
        self, engine: Engine, batcher: Microbatcher, step: Step, scale: float
    ) -> Metrics:
        if not np.allclose(self._values(self._tried, slice(None)), self.trial, equal_nan=True):
            raise TrainingError(
                f"The loss {name_of(self.function)} has to be computed again, after an overflow or "
                "a lack of memory, and now gives other values.\n  Pass what changes in inputs."
            )
        count = len(self.trial)
        columns = np.stack([np.full(count, scale / count), *self.inputs.values()], 1)
        formula = _Weighted(self.function, tuple(self.inputs))
        loss = TokenLoss.of(formula, columns, step.examples, self.temperature)
        values = self._values(batcher.backward(engine, step, loss), slice(None))
        return {"loss": float(values.mean()), "tokens": count}

    @property
    def _tried(self) -> Tensor:
        return np.linspace(-3, -0.1, len(self.trial), dtype=np.float32)

    def _values(self, logprobs: Tensor, some: slice) -> Tensor:
        inputs = {name: values[some] for name, values in self.inputs.items()}
        with np.errstate(all="ignore"):  # A loss that is not finite skips its step.
            return np.asarray(self.function(np, logprobs[some].astype(np.float64), **inputs))

    def _check(self, engine: Engine) -> Tensor:
        """It sees a microbatch at a time, so a sum or a mean within it would depend on those."""
        name, logprobs, count = name_of(self.function), self._tried, len(self.trial)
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
        try:
            columns = np.stack([np.ones(count), *self.inputs.values()], 1).astype(np.float32)
            engine.try_formula(_Weighted(self.function, tuple(self.inputs)), logprobs, columns)
        except Exception as error:
            raise ConfigError(
                f"The loss {name} was tried on the engine, and raised {described(error)}\n"
                "  Use only what NumPy, torch and jax.numpy all have. To bound by a number, use "
                "xp.clip."
            ) from error
        return whole


def _as_it_is_now(function: Callable[..., Any]) -> Callable[..., Any]:
    """It may be called again, when a loop has changed the variables that it reads."""
    if not isinstance(function, types.FunctionType):
        return function

    def held(cell: types.CellType) -> types.CellType:
        try:
            return types.CellType(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            return cell

    cells = tuple(map(held, function.__closure__ or ()))
    parts = dict(function.__globals__), function.__name__, function.__defaults__, cells
    kept = types.FunctionType(function.__code__, *parts)
    kept.__kwdefaults__ = copy.copy(function.__kwdefaults__)
    return kept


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
