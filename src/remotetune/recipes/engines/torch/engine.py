"""The `Engine` protocol on torch."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import GenerationConfig

from remotetune.errors import ConfigError
from remotetune.recipes.data.packing import Microbatch, pack
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.distributed import mesh
from remotetune.recipes.distributed.process_group import Vector
from remotetune.recipes.engines import base
from remotetune.recipes.engines.base import Loss, MicrobatchGroup, TokenLogprobs, TokenLoss
from remotetune.recipes.engines.dimensions import dimensions_of
from remotetune.recipes.engines.torch import checkpointing, devices, loading, lora, sampler
from remotetune.recipes.engines.torch.classifier import ClassHead
from remotetune.recipes.engines.torch.device_mesh import RankMesh
from remotetune.recipes.engines.torch.logprobs import TokenHead
from remotetune.recipes.engines.torch.modules import (
    attention,
    experts,
    fused,
    last_layer,
    linear_attention,
    token_rows,
)
from remotetune.recipes.engines.torch.parallel_model import ParallelModel
from remotetune.recipes.engines.torch.probe import head_matches, packing_matches
from remotetune.recipes.engines.torch.trainable_params import gathered
from remotetune.recipes.messages.library_logs import without_loading_bars
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models.tensors import Tensor, Tensors

T = TypeVar("T")

# The mean difference in a token's log-probability that rounding can explain. On SmolLM2 it is 5e-6
# in float32, 0.025 in bfloat16 and 0.15 in int8, which rounds activations too; a leak gives 1.4.
_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1, "float16": 0.1, "int8": 0.4}
# One label, as a classifier's row has.
[_FILLER] = pack([Example.of_ids([0, 0, 0], learned_from=2)], "none", 2)


class TorchEngine:
    def __init__(self, setup: base.EngineSetup) -> None:
        self._setup = setup
        config, model = setup.config, setup.model
        if config.train.deterministic:  # cuBLAS reads this when it starts.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        self._device = devices.find(config.device)
        self.device = devices.describe(self._device)
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self.dtype = devices.choose_dtype(model, self._device)
        self._tolerance = _TOLERANCES.get(model.settings.quantize, _TOLERANCES[self.dtype])

        device_spec = devices.device_spec(model, config, setup.process_group)
        meshes = mesh.Meshes("torch", model, config, device_spec.hardware, dimensions_of)
        self.mesh = meshes.choose(self.dtype, device_spec.memory)
        if self.mesh.devices < setup.process_group.size:
            raise ConfigError(
                f"The mesh {self.mesh} has no place for all {setup.process_group.size} processes.\n"
                "  Start one for each of its devices, or leave mesh out."
            )
        self._rank_mesh = RankMesh(self.mesh, self._device)

        # Whatever is trained is kept in float32, and computes in the narrow type.
        stored = torch.float32 if setup.trains_every_weight else getattr(torch, self.dtype)
        # A model that is to be split may not fit on one device.
        first_on = torch.device("cpu") if self.mesh.splits_weights else self._device
        self.network = network = loading.load_model(
            model,
            first_on,
            stored,
            setup.labels,
            config.seed,
            for_fsdp=self.mesh.fsdp > 1,
            is_frozen=not setup.trains_every_weight,
            defers=self.mesh.splits_weights,
        )
        self._weight_bytes = loading.weight_bytes(network)
        self.lora_targets = lora.lora_targets(network, setup.labels, model.new_tokens)
        self.initial = setup.make_adapter(self.lora_targets)
        # A new adapter adds zero until its first step, as it does while DPO's reference is scored.
        pairs = self.initial.weights.values() if self.initial else ()
        self._is_blank = bool(self.initial) and not any(b.any() for _, b in pairs)
        trained = self._mark_trained()
        self._checkpointed = checkpointing.prepare(network)
        self.set_checkpointing(bool(config.train.gradient_checkpointing))
        attention.install(network)
        linear_attention.install(network)
        experts.install(network)
        token_rows.install(network)
        if self.mesh.tp == 1:  # That splits products through hooks on their modules.
            fused.install(network)
            # Dropout would draw other masks for fewer tokens.
            if model.family.fused_prefix and not (config.lora.dropout or setup.labels):
                last_layer.install(network)
        self._trainable = sum(network.get_parameter(path).numel() for path in trained.values())
        self._parallel = ParallelModel(
            network,
            trained,
            self._rank_mesh,
            config.train,
            getattr(torch, self.dtype),
            splits_heads=mesh.splits_heads(model, self.mesh.tp),
            shards_trained=setup.trains_every_weight,
        )
        added = self._parallel.trained.parameters.values() if self.initial else ()
        self._device_weight_bytes = self._rank_mesh.largest(loading.weight_bytes(network, added))
        # The model's own dropout stays off.
        self._dropouts = [x for name, x in network.named_modules() if ".lora_dropout" in name]
        network.eval()
        self._head = ClassHead(network) if setup.labels else self._token_head()
        self._head.may_pad &= self.mesh.pp == 1

    def can_pack(self, micro_batch_tokens: int, longest_row: int) -> bool:
        if isinstance(self._head, ClassHead) and not self._head.is_decoder:
            return False
        arguments = self.network, self._head, micro_batch_tokens, longest_row, self._tolerance
        return self._run(packing_matches, *arguments)

    def forward(self, groups: Sequence[MicrobatchGroup], temperature: float = 1.0) -> TokenLogprobs:
        return self._forward(self._head.at(temperature).logprobs, groups)

    def hold_reference(self) -> None:
        self._reference, self._is_reference_blank = self._parallel.trained.copies(), self._is_blank

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        was_blank, self._is_blank = self._is_blank, self._is_reference_blank
        self._parallel.trained.swap(self._reference)
        try:
            yield
        finally:
            self._parallel.trained.swap(self._reference)
            self._is_blank = was_blank

    def classify(self, groups: Sequence[MicrobatchGroup]) -> TokenLogprobs:
        assert isinstance(self._head, ClassHead)
        return self._forward(self._head.classes, groups)

    def set_checkpointing(self, is_on: bool) -> None:
        if is_on and not self._checkpointed:
            raise ConfigError(
                f"transformers has no gradient checkpointing for {self._setup.model.type}.\n"
                "  Set train.gradient_checkpointing=False."
            )
        self._is_checkpointing = is_on

    def seed_dropout(self, seed: int) -> None:
        # The processes that split a product share its input, and have to drop the same of it.
        ranks = self._rank_mesh
        torch.manual_seed(seed + ranks.dp_rank * self.mesh.pp + ranks.coordinate("pp"))

    def forward_backward(
        self, groups: Sequence[MicrobatchGroup], loss: Loss | TokenLoss
    ) -> Callable[[], TokenLogprobs]:
        pending = []
        head = self._head.at(loss.temperature if isinstance(loss, TokenLoss) else 1.0)

        def value(batch: Microbatch) -> torch.Tensor:
            with self._mode(training=True):
                logps = head.logprobs(batch).float()
            pending.append((batch, devices.fetch(logps.detach())))
            if isinstance(loss, TokenLoss):
                if batch is _FILLER:
                    return 0 * logps.sum()
                inputs = devices.send(loss.inputs_of(batch), self._device)
                return torch.sum(loss.formula(torch, logps, inputs))
            part = loss.within([] if batch is _FILLER else [batch])
            loss_inputs = devices.send(part.loss_inputs, self._device)
            ids = devices.send(batch.sequence_ids, self._device)
            sequence_logprobs = logps.new_zeros(len(loss_inputs)).index_add(0, ids, logps)
            result: torch.Tensor = loss.formula(torch, sequence_logprobs, loss_inputs)
            return result

        with self._repeatable(), torch.enable_grad():
            self._parallel.train(self._own(groups), value)
        return lambda: self._collect(pending)

    def try_formula(
        self, formula: Callable[[Any, Any, Any], Any], logprobs: Vector, loss_inputs: Vector
    ) -> None:
        given, inputs = (devices.send(x, self._device) for x in (logprobs, loss_inputs))
        with torch.enable_grad():
            formula(torch, given.requires_grad_(), inputs).sum().backward()

    def gradient_norm(self) -> float:
        return self._parallel.trained.gradient_norm()

    def optim_step(self, learning_rate: float, gradient_scale: float) -> None:
        self._is_blank = False
        self._parallel.trained.step(learning_rate, gradient_scale)

    def discard_gradient(self) -> None:
        self._parallel.trained.discard_gradient()

    def trainable_state(self) -> Tensors:
        return self._parallel.trained.values()

    def optimizer_state(self) -> Tensors:
        return self._parallel.trained.optimizer_state()

    def restore(self, trained: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        self._is_blank = False
        self._parallel.trained.restore(trained, state)

    def save_model(self, folder: Path) -> None:
        network, whole = self.network, None
        if self.mesh.splits_weights:
            stored = network.state_dict(keep_vars=True)
            # A tied head is stored once, under its first name.
            names = {tensor: name for name, tensor in reversed(stored.items())}
            found = gathered(((name, tensor) for tensor, name in names.items()), self._rank_mesh)
            whole = {name: torch.from_numpy(value) for name, value in found.items()}
        if not self._setup.process_group.is_main:
            return
        if network.can_generate():  # transformers refuses to save some models' own.
            network.generation_config = GenerationConfig.from_model_config(network.config)
        with without_loading_bars():
            network.save_pretrained(folder, state_dict=whole)

    @contextlib.contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile(acc_events=True) as profile:
            yield
        folder.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(folder / "trace.json.gz"))

    def prefill(
        self, prompts: Sequence[list[int]], uniforms: Vector, sampling: base.Sampling
    ) -> base.Decode:
        where = self._rank_mesh, self._setup.process_group
        return sampler.Decoder(self.network, self._run, *where, prompts, uniforms, sampling)

    def trainable_parameters(self) -> int:
        return self._trainable

    def weight_bytes(self) -> int:
        return self._weight_bytes

    def device_weight_bytes(self) -> int:
        return self._device_weight_bytes

    def memory(self) -> base.DeviceMemory:
        return devices.memory(self._device)

    def _mark_trained(self) -> dict[str, str]:
        """Adds any adapter. Returns the path of each trained parameter, by its stored name."""
        network = self.network
        trained = lora.every_weight(network) if self._setup.trains_every_weight else {}
        if self.initial:
            trained = lora.attach(network, self.initial, self._setup.config.lora.dropout)
            for name in self.initial.modules:
                # Autocast narrows the input anyway, so PEFT's float32 copy of it would be wasted.
                network.get_submodule(name).cast_input_dtype_enabled = False
        return lora.paths(network, trained)

    def _token_head(self) -> TokenHead:
        head = TokenHead(self.network, base.head_chunk(on_cpu=self.device.is_cpu))
        matches = head.chunked and self._run(head_matches, self.network, head)
        head.chunked = self._setup.process_group.broadcast(matches)
        if not head.chunked:
            notice("This model's head cannot be applied in chunks, so its logits take more memory.")
        return head

    def _own(self, groups: Sequence[MicrobatchGroup]) -> list[Microbatch]:
        """Under FSDP a dp rank with no rows still has to take part in gathering the weights."""
        filler = _FILLER if self.mesh.fsdp > 1 else None
        return [batch for group in groups if (batch := group[self._rank_mesh.dp_rank] or filler)]

    def _forward(
        self, compute: Callable[[Microbatch], Any], groups: Sequence[MicrobatchGroup]
    ) -> TokenLogprobs:
        with fused.without_adapters(self.network) if self._is_blank else contextlib.nullcontext():
            started = [(x, devices.fetch(self._run(compute, x).float())) for x in self._own(groups)]
        return self._collect(started)

    def _collect(self, pending: list[tuple[Microbatch, Callable[[], Any]]]) -> TokenLogprobs:
        own = pending if self._rank_mesh.reports_dp_rank else []
        return [(batch, wait()) for batch, wait in own if batch is not _FILLER]

    def _run(self, function: Callable[..., T], *arguments: Any) -> T:
        with self._mode(training=False):
            return self._parallel.run(lambda: function(*arguments))

    @contextlib.contextmanager
    def _mode(self, *, training: bool) -> Iterator[None]:
        # Not undone on the way out: a checkpointed layer runs again in the backward pass.
        for module in self._dropouts:
            module.training = training
        for module in self._checkpointed:
            module.training = training and self._is_checkpointing
        autocast = contextlib.nullcontext()
        if self.dtype != "float32":
            autocast = torch.autocast(self._device.type, getattr(torch, self.dtype))
        with autocast, torch.set_grad_enabled(training), self._repeatable():
            yield

    @contextlib.contextmanager
    def _repeatable(self) -> Iterator[None]:
        is_wanted = self._setup.config.train.deterministic
        is_ours = is_wanted and not torch.are_deterministic_algorithms_enabled()
        if is_ours:
            torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            if is_ours:
                torch.use_deterministic_algorithms(False)
