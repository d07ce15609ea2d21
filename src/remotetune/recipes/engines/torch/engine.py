"""The `Engine` protocol on torch."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import GenerationConfig

from remotetune.errors import ConfigError
from remotetune.recipes.data.packing import Bin, pack
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.distributed import mesh
from remotetune.recipes.engines import base
from remotetune.recipes.engines.torch import (
    attention,
    devices,
    fused,
    loading,
    lora,
    probe,
    process_group,
    token_rows,
)
from remotetune.recipes.engines.torch.classifier import ClassScorer
from remotetune.recipes.engines.torch.device_mesh import Grid
from remotetune.recipes.engines.torch.logprobs import Scorer
from remotetune.recipes.engines.torch.parallel_model import Spread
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
        self.dtype = devices.choose_dtype(model.settings.dtype, self._device)
        self._tolerance = _TOLERANCES.get(model.settings.quantize, _TOLERANCES[self.dtype])

        site = devices.site(config, setup.team)
        meshes = mesh.Meshes("torch", model, config, site.hardware)
        self.mesh = meshes.choose(self.dtype, site.memory)
        if self.mesh.devices < setup.team.size:
            raise ConfigError(
                f"The mesh {self.mesh} has no place for all {setup.team.size} processes.\n"
                "  Start one for each of its devices, or leave mesh out."
            )
        self._grid = Grid(self.mesh, self._device)

        # Whatever is trained is kept in float32, and computes in the narrow type.
        stored = torch.float32 if setup.trains_every_weight else getattr(torch, self.dtype)
        # A model that is to be split may not fit on one device.
        first_on = torch.device("cpu") if self.mesh.splits_weights else self._device
        self.network = network = loading.load_model(
            model, first_on, stored, setup.labels, config.seed, for_fsdp=self.mesh.fsdp > 1
        )
        # A model's own defaults, such as a repetition penalty, would set the engines apart.
        network.generation_config = GenerationConfig()
        self._weight_bytes = loading.weight_bytes(network)
        self.outline = lora.outline(network, setup.labels, model.new_tokens)
        self.initial = setup.make_adapter(self.outline)
        # A new adapter adds zero until its first step, as it does while DPO's reference is scored.
        self._is_blank = bool(
            self.initial and not any(b.any() for _, b in self.initial.weights.values())
        )
        trained = self._mark_trained()
        if config.train.gradient_checkpointing:
            _enable_checkpointing(network)
        attention.install(network)
        token_rows.install(network)
        if self.mesh.tp == 1:  # That splits products through hooks on their modules.
            fused.install(network)
        self._trainable = sum(network.get_parameter(path).numel() for path in trained.values())
        self._spread = Spread(
            network,
            trained,
            self._grid,
            config.train,
            splits_heads=mesh.splits_heads(model, self.mesh.tp),
            shards_trained=setup.trains_every_weight,
        )
        added = self._spread.trained.parameters.values() if self.initial else ()
        self._device_weight_bytes = self._grid.largest(loading.weight_bytes(network, added))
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
        arguments = self.network, self._scorer, bin_tokens, longest_row, self._tolerance
        return self._run(probe.packing_matches, *arguments)

    def forward(self, rounds: Sequence[base.Round]) -> base.Scored:
        return self._scored(self._scorer.log_probabilities, rounds)

    def classify(self, rounds: Sequence[base.Round]) -> base.Scored:
        assert isinstance(self._scorer, ClassScorer)
        return self._scored(self._scorer.classes, rounds)

    def seed_dropout(self, seed: int) -> None:
        # The processes that split a product share its input, and have to drop the same of it.
        torch.manual_seed(seed + self._grid.lane * self.mesh.pp + self._grid.place("pp"))

    def forward_backward(
        self, rounds: Sequence[base.Round], loss: base.Loss
    ) -> Callable[[], base.Scored]:
        scored = []

        def value(batch: Bin) -> torch.Tensor:
            with self._mode(training=True):
                scores = self._scorer.log_probabilities(batch).float()
            scored.append((batch, devices.fetch(scores.detach())))
            part = loss.within([] if batch is _FILLER else [batch])
            terms, runs = (devices.send(x, self._device) for x in (part.terms, batch.runs))
            sums = scores.new_zeros(len(terms)).index_add(0, runs, scores)
            result: torch.Tensor = loss.formula(torch, sums, terms)
            return result

        with self._repeatable(), torch.enable_grad():
            self._spread.train(self._own(rounds), value)
        return lambda: self._answer(scored)

    def gradient_norm(self) -> float:
        return self._spread.trained.gradient_norm()

    def optim_step(self, learning_rate: float, gradient_scale: float) -> None:
        self._is_blank = False
        self._spread.trained.step(learning_rate, gradient_scale)

    def discard_gradient(self) -> None:
        self._spread.trained.discard_gradient()

    def trained(self) -> Tensors:
        return self._spread.trained.values()

    def moments(self) -> Tensors:
        return self._spread.trained.moments()

    def restore(self, trained: Mapping[str, Tensor], moments: Mapping[str, Tensor]) -> None:
        self._is_blank = False
        self._spread.trained.restore(trained, moments)

    def save_model(self, folder: Path) -> None:
        network, whole = self.network, None
        if self.mesh.splits_weights:
            stored = network.state_dict(keep_vars=True)
            # A tied head is stored once, under its first name.
            names = {tensor: name for name, tensor in reversed(stored.items())}
            found = gathered(((name, tensor) for tensor, name in names.items()), self._grid)
            whole = {name: torch.from_numpy(value) for name, value in found.items()}
        if not self._setup.team.leads:
            return
        if network.can_generate():  # Ours is blank.
            network.generation_config = GenerationConfig.from_model_config(network.config)
        with without_loading_bars():
            network.save_pretrained(folder, state_dict=whole)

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
        generate = functools.partial(
            self.network.generate,
            input_ids=torch.tensor(ids, device=self._device),
            attention_mask=torch.tensor(mask, device=self._device),
            generation_config=config,
            logits_processor=[process_group.as_the_first_has] if self.mesh.splits_weights else None,
            synced_gpus=False,
        )
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            torch.manual_seed(sampling.seed)
            return list(self._run(generate)[:, width:].tolist())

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
            for name in self.initial.weights:
                # Autocast narrows the input anyway, so PEFT's float32 copy of it would be wasted.
                network.get_submodule(name).cast_input_dtype_enabled = False
        return lora.paths(network, trained)

    def _token_scorer(self) -> Scorer:
        scorer = Scorer(self.network, base.head_chunk(on_cpu=self.device.is_cpu))
        matches = scorer.chunked and self._run(probe.head_matches, self.network, scorer)
        scorer.chunked = self._setup.team.broadcast(matches)
        if not scorer.chunked:
            notice("This model's head cannot be applied in chunks, so its logits take more memory.")
        return scorer

    def _own(self, rounds: Sequence[base.Round]) -> list[Bin]:
        """Under FSDP a lane with no rows still has to lend its shards."""
        filler = _FILLER if self.mesh.fsdp > 1 else None
        return [batch for bins in rounds if (batch := bins[self._grid.lane] or filler)]

    def _scored(self, score: Callable[[Bin], Any], rounds: Sequence[base.Round]) -> base.Scored:
        with fused.without_adapters(self.network) if self._is_blank else contextlib.nullcontext():
            started = [(x, devices.fetch(self._run(score, x).float())) for x in self._own(rounds)]
        return self._answer(started)

    def _answer(self, scored: list[tuple[Bin, Callable[[], Any]]]) -> base.Scored:
        own = scored if self._grid.answers_for_lane else []
        return [(batch, wait()) for batch, wait in own if batch is not _FILLER]

    def _run(self, function: Callable[..., T], *arguments: Any) -> T:
        with self._mode(training=False):
            return self._spread.run(lambda: function(*arguments))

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
