"""The `Engine` protocol on JAX."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from remotetune.recipes.data.packing import rounded
from remotetune.recipes.distributed import mesh
from remotetune.recipes.distributed.process_group import Vector
from remotetune.recipes.engines import base
from remotetune.recipes.engines.base import Loss, MicrobatchGroup, TokenLogprobs, TokenLoss
from remotetune.recipes.engines.dimensions import dimensions_of
from remotetune.recipes.engines.jax import attention_kernels, devices, logprobs, sharding, weights
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.decoder import Decoder
from remotetune.recipes.engines.jax.microbatches import Batch, collect, feed, token_inputs
from remotetune.recipes.engines.jax.optimizers import Arrays, Optimizer
from remotetune.recipes.engines.jax.sampler import Sampler
from remotetune.recipes.engines.jax.token_formula import TokenFormula
from remotetune.recipes.models import export
from remotetune.recipes.models.tensors import Tensor, Tensors


class JaxEngine:
    # What is trained, and the gradient added up for it.
    _weights: Arrays
    _gradient: Arrays

    def __init__(self, setup: base.EngineSetup) -> None:
        self._setup = setup
        config, model, local = setup.config, setup.model, jax.local_devices()
        self.device = base.Device(local[0].device_kind, local[0].platform == "cpu", len(local))
        self.dtype = devices.choose_dtype(model)
        # Accelerators multiply float32 in fewer bits unless they are told not to.
        self._precision = "highest" if self.dtype == "float32" else None
        self._chunk = base.head_chunk(on_cpu=self.device.is_cpu)

        arch = Architecture.of(model, self.dtype, len(setup.labels))
        device_spec = devices.device_spec(model, setup.process_group)
        meshes = mesh.Meshes("jax", model, config, device_spec.hardware, dimensions_of)
        self.mesh = meshes.choose(self.dtype, device_spec.memory)
        every = jax.devices() if setup.process_group.size > 1 else local
        self._mesh = sharding.make_mesh(self.mesh, every)
        # Whatever is trained is kept in float32, and computes in the narrow type.
        stored = "float32" if setup.trains_every_weight else None
        self.decoder = weights.load_decoder(
            model, arch, self._mesh, stored=stored, seed=config.seed
        )
        arrays = jax.tree.leaves(nnx.state(self.decoder))
        self._weight_bytes, self._device_weight_bytes = sharding.held_bytes(arrays)
        self.lora_targets = weights.lora_targets(self.decoder, setup.labels, model.new_tokens)
        self.initial = setup.make_adapter(self.lora_targets)
        if self.initial:
            self.decoder = weights.with_adapter(self.decoder, self.initial, config.lora.dropout)
        self._split(nnx.Param if setup.trains_every_weight else nnx.LoRAParam)
        options = {"xla_gpu_deterministic_ops": True} if config.train.deterministic else None
        self._kernel = attention_kernels.choose(arch, self._mesh, options)

        self._optimizer = Optimizer(self._slots, config.train)
        self._opt_state = self._optimizer.init(self._weights)
        self.set_checkpointing(bool(config.train.gradient_checkpointing))
        self.seed_dropout(config.seed)
        self.discard_gradient()
        jit = functools.partial(jax.jit, compiler_options=options)
        self._sampler = Sampler(self._merged, self._mesh, jit)
        placed = jax.tree.map(lambda array: array.sharding, (self._weights, self._opt_state))
        by_rank = sharding.by_dp_rank(self._mesh)
        self._forward = jit(
            self._label_logprobs, static_argnames="temperature", out_shardings=by_rank
        )
        self._classify = jit(self._class_logprobs, out_shardings=by_rank)
        self._accumulate = jit(
            self._add_gradient,
            static_argnums=(0, 1),
            static_argnames="temperature",
            donate_argnums=2,
            out_shardings=(placed[0], by_rank),
        )
        self._update = jit(
            self._apply_gradient, donate_argnums=(0, 1, 2), out_shardings=(placed[0], *placed)
        )

    def can_pack(self, micro_batch_tokens: int, longest_row: int) -> bool:
        return True

    def forward(self, groups: Sequence[MicrobatchGroup], temperature: float = 1.0) -> TokenLogprobs:
        return self._run(functools.partial(self._forward, temperature=temperature), groups)

    def hold_reference(self) -> None:
        self._reference = list(map(jnp.copy, self._weights))

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        own, self._weights = self._weights, self._reference
        try:
            yield
        finally:
            self._weights = own

    def classify(self, groups: Sequence[MicrobatchGroup]) -> TokenLogprobs:
        return self._run(self._classify, groups)

    def prefill(
        self, prompts: Sequence[list[int]], uniforms: Vector, sampling: base.Sampling
    ) -> base.Decode:
        precisely = jax.default_matmul_precision(self._precision)
        weights = self._weights, self._frozen
        started = precisely(self._sampler.prefill)(weights, prompts, uniforms, sampling)
        decode: base.Decode = precisely(started)
        return decode

    def set_checkpointing(self, is_on: bool) -> None:
        self._is_checkpointing = is_on

    def seed_dropout(self, seed: int) -> None:
        self._seed, self._passes = seed, 0

    def forward_backward(
        self, groups: Sequence[MicrobatchGroup], loss: Loss | TokenLoss
    ) -> Callable[[], TokenLogprobs]:
        spare = rounded(len(loss.loss_inputs)) - len(loss.loss_inputs)
        formula, temperature = loss.formula, 1.0
        if isinstance(loss, TokenLoss):
            formula, temperature = TokenFormula.of(loss), loss.temperature
        started = []
        for group in groups:
            self._passes += 1
            batch = feed(group, self._chunk, self._mesh)
            inputs = (
                token_inputs(group, loss, batch, self._mesh)
                if isinstance(loss, TokenLoss)
                else np.pad(loss.within(group).loss_inputs, ((0, spare), (0, 0)))
            )
            with jax.default_matmul_precision(self._precision):
                self._gradient, logps = self._accumulate(
                    formula,
                    self._is_checkpointing,
                    self._gradient,
                    self._weights,
                    self._frozen,
                    batch,
                    inputs,
                    np.array([self._seed, self._passes], np.int32),
                    temperature=temperature,
                )
            started.append((group, logps))
        return lambda: [pair for one in started for pair in collect(*one)]

    def try_formula(
        self, formula: Callable[[Any, Any, Any], Any], logprobs: Vector, loss_inputs: Vector
    ) -> None:
        jax.eval_shape(jax.grad(lambda x, y: formula(jnp, x, y).sum()), logprobs, loss_inputs)

    def gradient_norm(self) -> float:
        return float(_norm(self._gradient))

    def optim_step(self, learning_rate: float, gradient_scale: float) -> None:
        self._gradient, self._weights, self._opt_state = self._update(
            self._gradient, self._weights, self._opt_state, learning_rate, gradient_scale
        )

    def discard_gradient(self) -> None:
        self._gradient = [jnp.zeros_like(array) for array in self._weights]

    def trainable_state(self) -> Tensors:
        return self._named(self._weights)

    def optimizer_state(self) -> Tensors:
        return {
            key: value
            for key, value in self._optimizer.optimizer_state(self._opt_state)
            if self._setup.process_group.is_main and key.rpartition(".")[0] in self._names
        }

    def restore(self, trained: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        for index, slot in enumerate(self._slots):
            where = self._weights[index].sharding
            self._weights[index] = sharding.place(slot.join(trained), where)
        nnx.update(self.decoder, self._tree.unflatten(self._weights))  # Lets the old ones go.
        self._opt_state = self._optimizer.restored(self._opt_state, state)

    def save_model(self, folder: Path) -> None:
        changes = export.replacements(self.trainable_state())
        if self._setup.process_group.is_main:
            export.write_model(self._setup.model, changes, self._setup.labels, "float32", folder)

    @contextlib.contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # A step that compiles would fill the trace with calls.
        with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
            yield
            jax.block_until_ready(self._weights)

    def trainable_parameters(self) -> int:
        return sum(math.prod(x.shape) * len(self._names.intersection(x.names)) for x in self._slots)

    def weight_bytes(self) -> int:
        return self._weight_bytes

    def device_weight_bytes(self) -> int:
        return self._device_weight_bytes

    def memory(self) -> base.DeviceMemory:
        return max(devices.memory(), key=lambda usage: (usage.peak_bytes, usage.used_bytes))

    def _split(self, kind: type) -> None:
        """Take the arrays of this kind out of the decoder, as a list with a slot for each."""
        self._graph, trained, self._frozen = nnx.split(self.decoder, kind, ...)
        by_path = {slot.path: slot for slot in self.decoder.slots}
        leaves, self._tree = jax.tree.flatten_with_path(trained)
        self._slots = [by_path[tuple(part.key for part in path[:-1])] for path, _ in leaves]
        self._weights = [array for _, array in leaves]
        # An adapter may leave out some layers of a slot.
        every = (name for slot in self._slots for name in slot.names)
        self._names = set(self.initial.tensors() if self.initial else every)

    def _named(self, arrays: Arrays) -> Tensors:
        parts = (slot.split(sharding.fetch(x)) for slot, x in zip(self._slots, arrays, strict=True))
        kept = self._names if self._setup.process_group.is_main else ()
        return {name: x for part in parts for name, x in part.items() if name in kept}

    def _run(self, function: Any, groups: Sequence[MicrobatchGroup]) -> TokenLogprobs:
        fed = (feed(group, self._chunk, self._mesh) for group in groups)
        with jax.default_matmul_precision(self._precision):
            logps = [function(self._weights, self._frozen, batch) for batch in fed]
        return [pair for one in zip(groups, logps, strict=True) for pair in collect(*one)]

    def _merged(self, trained: Arrays, frozen: nnx.State) -> Decoder:
        decoder: Decoder = nnx.merge(self._graph, self._tree.unflatten(trained), frozen)
        return decoder

    def _label_logprobs(
        self, trained: Arrays, frozen: nnx.State, batch: Batch, temperature: float
    ) -> jax.Array:
        decoder = self._merged(trained, frozen)
        hidden = logprobs.states(decoder, batch, kernel=self._kernel)
        head = logprobs.head_of(decoder, temperature)
        return logprobs.with_frozen_head(head, hidden, batch, self._chunk, with_grad=False)

    def _class_logprobs(self, trained: Arrays, frozen: nnx.State, batch: Batch) -> jax.Array:
        decoder = self._merged(trained, frozen)
        hidden = logprobs.states(decoder, batch, kernel=self._kernel)
        return jax.nn.log_softmax(decoder.logits(hidden))

    def _add_gradient(
        self,
        formula: Callable[[Any, Any, Any], Any],
        checkpointing: bool,
        total: Arrays,
        trained: Arrays,
        frozen: nnx.State,
        batch: Batch,
        loss_inputs: jax.Array,
        draw: jax.Array,
        temperature: float = 1.0,
    ) -> tuple[Arrays, jax.Array]:
        setup, config = self._setup, self._setup.config
        has_dropout = self.initial and config.lora.dropout
        key = jax.random.fold_in(jax.random.key(draw[0]), draw[1]) if has_dropout else None
        trains_head = setup.trains_every_weight or setup.labels or self.decoder.rules.tokens
        compute = logprobs.with_trained_head if trains_head else logprobs.with_frozen_head

        def value(trained: Arrays) -> tuple[jax.Array, jax.Array]:
            decoder = self._merged(trained, frozen)
            hidden = logprobs.states(
                decoder, batch, dropout_key=key, checkpointing=checkpointing, kernel=self._kernel
            )
            logps = compute(logprobs.head_of(decoder, temperature), hidden, batch, self._chunk)
            if isinstance(formula, TokenFormula):
                return formula(jnp, logps, loss_inputs), logps
            ids = batch.sequence_ids.ravel()
            sequence_logprobs = jax.ops.segment_sum(logps.ravel(), ids, len(loss_inputs))
            return formula(jnp, sequence_logprobs, loss_inputs), logps

        gradient, logps = jax.grad(value, has_aux=True)(trained)
        return optax.tree.add(total, gradient), logps

    def _apply_gradient(
        self, gradient: Arrays, trained: Arrays, state: list[Any], rate: float, scale: float
    ) -> tuple[Arrays, Arrays, list[Any]]:
        stepped = self._optimizer.step(optax.tree.scale(scale, gradient), state, trained, rate)
        return jax.tree.map(jnp.zeros_like, gradient), *stepped


_norm = jax.jit(optax.tree.norm)
