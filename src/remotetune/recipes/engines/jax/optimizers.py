"""Optax's optimizers over a decoder's stacked arrays, and their state under torch's names."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from remotetune.recipes.config.sections import TrainConfig
from remotetune.recipes.engines import base
from remotetune.recipes.engines.jax import sharding
from remotetune.recipes.engines.jax.state_dict_map import Slot
from remotetune.recipes.models.tensors import Tensor

Arrays = list[jax.Array]


class Optimizer:
    """Each array has a state of its own, in the order of `slots`."""

    def __init__(self, slots: Sequence[Slot], settings: TrainConfig) -> None:
        self._slots = slots
        self._kind = settings.optimizer
        self._decay = settings.weight_decay
        self._rule = {
            "adamw": optax.scale_by_adam(*base.ADAM_BETAS, base.ADAM_EPSILON),
            "adafactor": optax.scale_by_factored_rms(min_dim_size_to_factor=1),
            "sgd": optax.identity(),
        }[self._kind]

    def init(self, weights: Arrays) -> list[Any]:
        def start(slot: Slot, weight: jax.Array) -> Any:
            whole = sharding.replicated(weight.sharding.mesh)
            return jax.tree.map(
                lambda x: jnp.zeros(
                    x.shape, x.dtype, device=weight.sharding if x.shape == weight.shape else whole
                ),
                jax.eval_shape(
                    self._by_layer(slot, self._by_matrix(slot, self._rule.init)), weight
                ),
            )

        return list(map(start, self._slots, weights))

    def step(
        self, gradients: Arrays, states: list[Any], weights: Arrays, rate: float
    ) -> tuple[Arrays, list[Any]]:
        def one(slot: Slot, gradient: jax.Array, state: Any, weight: jax.Array) -> Any:
            direction, state = self._by_matrix(slot, self._rule.update)(gradient, state, weight)
            if self._kind == "adafactor":
                direction, _ = optax.clip_by_block_rms(1.0).update(direction, None)
            # Norms and biases are the vectors, and do not decay.
            decay = self._decay * (weight.ndim > 1)
            return weight - rate * (direction + decay * weight), state

        parts = zip(self._slots, gradients, states, weights, strict=True)
        done = [self._by_layer(slot, functools.partial(one, slot))(*rest) for slot, *rest in parts]
        return [weight for weight, _ in done], [state for _, state in done]

    def optimizer_state(self, states: list[Any]) -> Iterator[tuple[str, Tensor]]:
        for slot, state in zip(self._slots, states, strict=True):
            for ours, theirs in self._fields(slot).items():
                array = sharding.fetch(getattr(state, ours))
                parts = array if slot.is_stacked else array[None]
                for name, part in zip(slot.names, parts, strict=True):
                    # `_by_matrix` counts the steps for each matrix.
                    value = part.max() if theirs == "step" else slot.turned(part)
                    yield f"{name}.{theirs}", value

    def restored(self, states: list[Any], optimizer_state: Mapping[str, Tensor]) -> list[Any]:
        def field(slot: Slot, like: jax.Array, theirs: str) -> jax.Array:
            blank = np.zeros(like.shape[slot.is_stacked :], like.dtype)
            stored = (optimizer_state.get(f"{name}.{theirs}") for name in slot.names)
            parts = [blank if x is None else blank + slot.turned(x) for x in stored]
            array = np.stack(parts) if slot.is_stacked else np.asarray(parts[0])
            return sharding.place(array.astype(like.dtype), like.sharding)

        def one(slot: Slot, state: Any) -> Any:
            names = self._fields(slot).items()
            return state._replace(**{x: field(slot, getattr(state, x), key) for x, key in names})

        return list(map(one, self._slots, states))

    def _by_layer(self, slot: Slot, function: Any) -> Any:
        """Each layer's tensor is one weight to the optimizer, as it is on torch."""
        return jax.vmap(function) if slot.is_stacked else function

    def _by_matrix(self, slot: Slot, function: Any) -> Any:
        """Optax's Adafactor would factor the two longest axes, and torch's takes the last two."""
        return jax.vmap(function) if self._kind == "adafactor" and len(slot.shape) > 2 else function

    def _fields(self, slot: Slot) -> dict[str, str]:
        """Optax's name for each part of the state, and torch's."""
        if self._kind == "sgd":
            return {}
        if self._kind == "adamw":
            return {"count": "step", "mu": "exp_avg", "nu": "exp_avg_sq"}
        if len(slot.shape) == 1:
            return {"count": "step", "v": "exp_avg_sq"}
        # Optax's rows lie along the shorter axis, or the first of two that are as long.
        rows, columns = slot.shape[-2:]
        same = rows < columns if slot.is_transposed else rows <= columns
        names = ("exp_avg_sq_row", "exp_avg_sq_col")[:: 1 if same else -1]
        return {"count": "step", "v_row": names[0], "v_col": names[1]}
