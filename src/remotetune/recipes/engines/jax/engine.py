"""The `Engine` protocol on JAX."""

import dataclasses
from collections.abc import Sequence
from typing import Any, SupportsFloat

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import optax
from flax import nnx
from jax.flatten_util import ravel_pytree

from remotetune.recipes.adapter import Adapter
from remotetune.recipes.data.pack import Bin
from remotetune.recipes.engines import base
from remotetune.recipes.engines.jax import lora, loss
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.sampler import TokenSampler
from remotetune.recipes.engines.jax.weights import load_decoder


class JaxEngine:
    def __init__(self, setup: base.EngineSetup) -> None:
        self._setup = setup
        self._device = jax.local_devices()[0]
        self.device = base.Device(
            self._device.device_kind, self._device.platform == "cpu", jax.local_device_count()
        )
        self.dtype = _dtype(setup.model.settings.dtype, self._device)
        # Accelerators multiply float32 in fewer bits unless they are told not to.
        self._precision = "highest" if self.dtype == "float32" else None
        self._chunk = base.head_chunk(self.device)

        shape = Architecture.of(setup.model, self.dtype)
        self.shapes = shape.shapes
        self._initial = setup.make_adapter(self.shapes)
        rules = lora.rules_for(shape, setup.model.settings.quantize, self._initial, setup.dropout)
        self.decoder = load_decoder(setup.model.repository, shape, rules)
        lora.put(self.decoder.layers, shape, rules, self._initial.weights if self._initial else {})
        self._graph, self._adapters, self._frozen = nnx.split(self.decoder, nnx.LoRAParam, ...)
        self._sampler = TokenSampler(self.decoder)

        self._optimizer = optax.chain(
            optax.scale_by_adam(*base.ADAM_BETAS, base.ADAM_EPSILON),
            optax.add_decayed_weights(setup.weight_decay),
        )
        self._moments = self._optimizer.init(self._adapters)
        self._passes = 0
        self._gradient: nnx.State = optax.tree.zeros_like(self._adapters)
        self._score = jax.jit(self._score_labels)
        self._accumulate = jax.jit(self._add_gradient, donate_argnums=0)
        self._update = jax.jit(self._apply_gradient, donate_argnums=(0, 1))

    def can_pack(self, bin_tokens: int, longest_row: int) -> bool:
        return True

    def forward(self, batch: Bin) -> npt.NDArray[np.float32]:
        with jax.default_matmul_precision(self._precision):
            scores = self._score(self._adapters, self._frozen, loss.padded(batch, self._chunk))
        return np.asarray(scores)[: len(batch.nodes)]

    def forward_backward(self, batch: Bin, weight: float) -> SupportsFloat:
        self._passes += 1
        with jax.default_matmul_precision(self._precision):
            self._gradient, value = self._accumulate(
                self._gradient,
                self._adapters,
                self._frozen,
                loss.padded(batch, self._chunk),
                weight,
                self._passes,
            )
        result: SupportsFloat = value
        return result

    def gradient_norm(self) -> float:
        if self._setup.team.size > 1:
            flat, unflatten = ravel_pytree(self._gradient)
            self._gradient = unflatten(jnp.asarray(self._setup.team.total(np.asarray(flat))))
        return float(_norm(self._gradient))

    def optim_step(self, learning_rate: float, gradient_scale: float) -> None:
        self._gradient, self._moments, self._adapters = self._update(
            self._gradient, self._moments, self._adapters, learning_rate, gradient_scale
        )

    def discard_gradient(self) -> None:
        self._gradient = optax.tree.zeros_like(self._adapters)

    def adapter(self) -> Adapter:
        assert self._initial
        weights = lora.take(self._adapters, self.decoder.config, self.decoder.rules)
        return dataclasses.replace(
            self._initial, weights={name: weights[name] for name in self._initial.weights}
        )

    def generate(self, prompts: Sequence[list[int]], sampling: base.Sampling) -> list[list[int]]:
        with jax.default_matmul_precision(self._precision):
            return self._sampler.generate(self._adapters, prompts, sampling)

    def weight_bytes(self) -> int:
        return sum(array.on_device_size_in_bytes() for array in jax.tree.leaves(self._frozen))

    def peak_memory_bytes(self) -> int:
        return int(
            (self._device.memory_stats() or {}).get("peak_bytes_in_use")
            or base.process_peak_bytes()
        )

    def _score_labels(self, adapters: nnx.State, frozen: nnx.State, batch: loss.Batch) -> jax.Array:
        return loss.log_probabilities(
            nnx.merge(self._graph, adapters, frozen), batch, self._chunk, training=False
        )

    def _add_gradient(
        self,
        total: nnx.State,
        adapters: nnx.State,
        frozen: nnx.State,
        batch: loss.Batch,
        weight: float,
        number: int,
    ) -> tuple[nnx.State, jax.Array]:
        setup = self._setup

        def weighted_loss(adapters: nnx.State) -> jax.Array:
            scores = loss.log_probabilities(
                nnx.merge(self._graph, adapters, frozen),
                batch,
                self._chunk,
                training=True,
                dropout_key=jax.random.fold_in(jax.random.key(setup.seed), number)
                if setup.dropout
                else None,
                checkpointing=setup.gradient_checkpointing,
            )
            return -weight * scores.sum()

        value, gradient = jax.value_and_grad(weighted_loss)(adapters)
        return optax.tree.add(total, gradient), value

    def _apply_gradient(
        self,
        gradient: nnx.State,
        moments: Any,
        adapters: nnx.State,
        learning_rate: float,
        scale: float,
    ) -> tuple[nnx.State, Any, nnx.State]:
        direction, moments = self._optimizer.update(
            optax.tree.scale(scale, gradient), moments, adapters
        )
        adapters = optax.tree.add_scale(adapters, -learning_rate, direction)
        return jax.tree.map(jnp.zeros_like, gradient), moments, adapters


_norm = jax.jit(optax.tree.norm)


def _dtype(asked: str, device: Any) -> str:
    if asked != "auto":
        return asked
    # NVIDIA's chips have bfloat16 from compute capability 8.
    capability = str(getattr(device, "compute_capability", "8")).partition(".")[0]
    old_gpu = capability.isdigit() and int(capability) < 8
    return "float32" if device.platform == "cpu" or old_gpu else "bfloat16"
