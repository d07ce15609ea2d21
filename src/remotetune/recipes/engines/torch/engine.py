"""The `Engine` protocol on torch."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from remotetune.errors import ConfigError
from remotetune.recipes import mesh
from remotetune.recipes.data.pack import Bin
from remotetune.recipes.engines import base
from remotetune.recipes.engines.torch import adapters, devices, loading, probe, processes
from remotetune.recipes.engines.torch.classifier import ClassScorer
from remotetune.recipes.engines.torch.loss import Scorer
from remotetune.recipes.engines.torch.optimizers import Optimizer, as_numpy
from remotetune.recipes.notices import notice, without_loading_bars
from remotetune.recipes.team import Vector
from remotetune.recipes.tensors import Tensors

# The mean difference in a token's log-probability that rounding can explain. On SmolLM2 it is 5e-6
# in float32, 0.025 in bfloat16 and 0.15 in int8, which rounds activations too; a leak gives 1.4.
_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1, "float16": 0.1, "int8": 0.4}


class TorchEngine:
    def __init__(self, setup: base.EngineSetup) -> None:
        self._setup = setup
        config, model = setup.config, setup.model
        mesh.check_processes(config.mesh, setup.team.size)
        self.mesh = mesh.MeshSizes(1, 1, 1)
        if config.train.deterministic:  # cuBLAS reads this when it starts.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        self._device = devices.find(config.device)
        self.device = devices.describe(self._device)
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self.dtype = devices.choose_dtype(model.settings.dtype, self._device)
        self._tolerance = _TOLERANCES.get(model.settings.quantize, _TOLERANCES[self.dtype])

        # Whatever is trained is kept in float32, and computes in the narrow type.
        stored = torch.float32 if setup.trains_every_weight else getattr(torch, self.dtype)
        self.network = network = loading.load_model(
            model, self._device, stored, setup.labels, config.seed
        )
        # A model's own defaults, such as a repetition penalty, would set the engines apart.
        network.generation_config = GenerationConfig()
        self._weight_bytes = loading.weight_bytes(network)
        self.outline = adapters.outline(network, setup.labels, model.new_tokens)
        self.initial = setup.make_adapter(self.outline)
        self._parameters = adapters.every_weight(network) if setup.trains_every_weight else {}
        if self.initial:
            self._parameters = adapters.attach(network, self.initial, config.lora.dropout)
            for name in self.initial.weights:
                # Autocast narrows the input anyway, so PEFT's float32 copy of it would be wasted.
                network.get_submodule(name).cast_input_dtype_enabled = False
        if config.train.gradient_checkpointing:
            _enable_checkpointing(network)
        # The model's own dropout stays off. Only these modules ever enter training mode.
        self._trained = [
            module
            for name, module in network.named_modules()
            if ".lora_dropout" in name or getattr(module, "gradient_checkpointing", False)
        ]
        network.eval()
        self._scorer = ClassScorer(network) if setup.labels else self._token_scorer()

    def can_pack(self, bin_tokens: int, longest_row: int) -> bool:
        if isinstance(self._scorer, ClassScorer) and not self._scorer.is_decoder:
            return False
        with self._mode(training=False):
            return probe.packing_matches(
                self.network, self._scorer, bin_tokens, longest_row, self._tolerance
            )

    def forward(self, batch: Bin) -> Vector:
        with self._mode(training=False):
            return as_numpy(self._scorer.log_probabilities(batch))

    def classify(self, batch: Bin) -> Vector:
        assert isinstance(self._scorer, ClassScorer)
        with self._mode(training=False):
            return as_numpy(self._scorer.classes(batch))

    def seed_dropout(self, seed: int) -> None:
        torch.manual_seed(seed)

    def forward_backward(self, batch: Bin, loss: base.Loss) -> Callable[[], Vector]:
        with self._mode(training=True):
            scores = self._scorer.log_probabilities(batch).float()
        terms, runs = (torch.tensor(x, device=self._device) for x in (loss.terms, batch.runs))
        with self._repeatable(), torch.enable_grad():
            sums = scores.new_zeros(len(terms)).index_add(0, runs, scores)
            loss.formula(torch, sums, terms).backward()
        detached = scores.detach()
        return lambda: as_numpy(detached)

    def gradient_norm(self) -> float:
        if self._setup.team.size > 1:
            processes.add_up_gradients(list(self._parameters.values()))
        return float(torch.nn.utils.get_total_norm(self._gradients()))

    def optim_step(self, learning_rate: float, gradient_scale: float) -> None:
        if gradient_scale != 1:
            torch._foreach_mul_(self._gradients(), gradient_scale)
        self._optimizer.step(learning_rate)
        self.discard_gradient()

    def discard_gradient(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def trained(self) -> Tensors:
        return {name: as_numpy(parameter) for name, parameter in self._parameters.items()}

    def moments(self) -> Tensors:
        return self._optimizer.moments()

    def restore(self, trained: Tensors, moments: Tensors) -> None:
        for name, parameter in self._parameters.items():
            parameter.data.copy_(torch.tensor(trained[name]))
        self._optimizer.restore(moments)

    def save_model(self, folder: Path) -> None:
        if self.network.can_generate():  # Ours is blank.
            self.network.generation_config = GenerationConfig.from_model_config(self.network.config)
        with without_loading_bars():
            self.network.save_pretrained(folder)

    @contextlib.contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile(acc_events=True) as profile:
            yield
        folder.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(folder / "trace.json.gz"))

    def generate(self, prompts: Sequence[list[int]], sampling: base.Sampling) -> list[list[int]]:
        width, pad = max(map(len, prompts)), sampling.end_tokens[0]
        ids = [[pad] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        random = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or 0,
        }
        config = GenerationConfig(
            max_new_tokens=sampling.max_new_tokens,
            eos_token_id=sampling.end_tokens,
            pad_token_id=pad,
            use_cache=True,
            **({"do_sample": True, **random} if sampling.temperature else {}),
        )
        with (
            self._mode(training=False),
            torch.random.fork_rng([self._device] if self._device.type == "cuda" else []),
        ):
            torch.manual_seed(sampling.seed)
            output = self.network.generate(
                input_ids=torch.tensor(ids, device=self._device),
                attention_mask=torch.tensor(mask, device=self._device),
                generation_config=config,
            )
        return list(output[:, width:].tolist())

    def trainable_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self._parameters.values())

    def weight_bytes(self) -> int:
        return self._weight_bytes

    def memory(self) -> base.DeviceMemory:
        return devices.memory(self._device)

    @cached_property
    def _optimizer(self) -> Optimizer:
        return Optimizer(self._parameters, self._setup.config.train)

    def _token_scorer(self) -> Scorer:
        scorer = Scorer(self.network, base.head_chunk(self.device))
        with self._mode(training=False):
            scorer.chunked = scorer.chunked and probe.head_matches(self.network, scorer)
        if not scorer.chunked:
            notice("This model's head cannot be applied in chunks, so its logits take more memory.")
        return scorer

    def _gradients(self) -> list[torch.Tensor]:
        return [p.grad for p in self._parameters.values() if p.grad is not None]

    @contextlib.contextmanager
    def _mode(self, *, training: bool) -> Iterator[None]:
        # Not undone on the way out: a checkpointed layer runs again in the backward pass.
        for module in self._trained:
            module.training = training
        with contextlib.ExitStack() as stack:
            if self.dtype != "float32":
                stack.enter_context(torch.autocast(self._device.type, getattr(torch, self.dtype)))
            with torch.set_grad_enabled(training), self._repeatable():
                yield

    @contextlib.contextmanager
    def _repeatable(self) -> Iterator[None]:
        is_ours = (
            self._setup.config.train.deterministic
            and not torch.are_deterministic_algorithms_enabled()
        )
        if is_ours:
            torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            if is_ours:
                torch.use_deterministic_algorithms(False)


def _enable_checkpointing(network: Any) -> None:
    try:
        network.gradient_checkpointing_enable({"use_reentrant": False})
    except ValueError as error:
        raise ConfigError(f"{error}\n  Leave train.gradient_checkpointing off.") from None
