"""The `Engine` protocol on torch."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, SupportsFloat

import numpy as np
import numpy.typing as npt
import torch
from transformers import GenerationConfig

from remotetune.errors import ConfigError
from remotetune.recipes.adapter import Adapter
from remotetune.recipes.data.pack import Bin
from remotetune.recipes.engines import base
from remotetune.recipes.engines.torch import loading, probe
from remotetune.recipes.engines.torch.loss import Scorer
from remotetune.recipes.notices import notice

# The mean difference in a token's log-probability that rounding can explain. On SmolLM2 it is 5e-6
# in float32, 0.025 in bfloat16 and 0.15 in int8, which rounds activations too; a leak gives 1.4.
_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1, "int8": 0.4}


class TorchEngine:
    def __init__(self, setup: base.EngineSetup) -> None:
        settings = setup.model.settings
        if torch.cuda.is_available():
            self._device = torch.device("cuda", torch.cuda.current_device())
            self.device = base.Device(
                torch.cuda.get_device_name(), False, torch.cuda.device_count()
            )
            torch.cuda.reset_peak_memory_stats()
        else:
            self._device = torch.device("cpu")
            self.device = base.Device("cpu", True, 1)
        has_bfloat16 = not self.device.is_cpu and torch.cuda.is_bf16_supported(
            including_emulation=False
        )
        automatic = "bfloat16" if has_bfloat16 else "float32"
        self.dtype: str = automatic if settings.dtype == "auto" else settings.dtype
        self._tolerance = _TOLERANCES.get(settings.quantize, _TOLERANCES[self.dtype])

        self.network = loading.load_model(setup.model, self._device, getattr(torch, self.dtype))
        self._weight_bytes = _weight_bytes(self.network)
        self.shapes = loading.linear_shapes(self.network)
        self._initial = setup.make_adapter(self.shapes)
        self._matrices = (
            loading.apply_adapter(self.network, self._initial, setup.dropout)
            if self._initial
            else {}
        )
        self._parameters = [parameter for pair in self._matrices.values() for parameter in pair]
        self._optimizer = torch.optim.AdamW(
            [{"params": self._parameters}],
            betas=base.ADAM_BETAS,
            eps=base.ADAM_EPSILON,
            weight_decay=setup.weight_decay,
            fused=True,
        )
        if setup.gradient_checkpointing:
            _enable_checkpointing(self.network)
        # The frozen model's own dropout stays off. Only these modules ever enter training mode.
        self._trained = [
            module
            for name, module in self.network.named_modules()
            if ".lora_dropout" in name or getattr(module, "gradient_checkpointing", False)
        ]
        self.network.eval()
        torch.manual_seed(setup.seed)

        self._scorer = Scorer(self.network, base.head_chunk(self.device))
        with self._mode(training=False):
            self._scorer.chunked = self._scorer.chunked and probe.head_matches(
                self.network, self._scorer
            )
        if not self._scorer.chunked:
            notice("This model's head cannot be applied in chunks, so its logits take more memory.")

    def can_pack(self, bin_tokens: int, longest_row: int) -> bool:
        with self._mode(training=False):
            return probe.packing_matches(
                self.network, self._scorer, bin_tokens, longest_row, self._tolerance
            )

    def forward(self, batch: Bin) -> npt.NDArray[np.float32]:
        with self._mode(training=False):
            return np.asarray(self._scorer.log_probabilities(batch).cpu(), np.float32)

    def forward_backward(self, batch: Bin, weight: float) -> SupportsFloat:
        with self._mode(training=True):
            value = -weight * self._scorer.log_probabilities(batch).sum()
        value.backward()
        result: SupportsFloat = value.detach()
        return result

    def gradient_norm(self) -> float:
        return float(torch.nn.utils.get_total_norm(self._gradients()))

    def optim_step(self, learning_rate: float, gradient_scale: float) -> None:
        if gradient_scale != 1:
            torch._foreach_mul_(self._gradients(), gradient_scale)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        self.discard_gradient()

    def discard_gradient(self) -> None:
        self._optimizer.zero_grad()

    def adapter(self) -> Adapter:
        assert self._initial
        weights = {name: (_copy(a), _copy(b)) for name, (a, b) in self._matrices.items()}
        return dataclasses.replace(self._initial, weights=weights)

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
            torch.random.fork_rng([] if self.device.is_cpu else [self._device]),
        ):
            torch.manual_seed(sampling.seed)
            output = self.network.generate(
                input_ids=torch.tensor(ids, device=self._device),
                attention_mask=torch.tensor(mask, device=self._device),
                generation_config=config,
            )
        return list(output[:, width:].tolist())

    def weight_bytes(self) -> int:
        return self._weight_bytes

    def peak_memory_bytes(self) -> int:
        return (
            base.process_peak_bytes()
            if self.device.is_cpu
            else int(torch.cuda.max_memory_allocated())
        )

    def _gradients(self) -> list[torch.Tensor]:
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]

    @contextlib.contextmanager
    def _mode(self, *, training: bool) -> Iterator[None]:
        # Not undone on the way out: a checkpointed layer runs again in the backward pass.
        for module in self._trained:
            module.training = training
        autocast = torch.autocast(
            self._device.type, torch.bfloat16, enabled=self.dtype == "bfloat16"
        )
        with torch.set_grad_enabled(training), autocast:
            yield


def _enable_checkpointing(network: Any) -> None:
    try:
        network.gradient_checkpointing_enable({"use_reentrant": False})
    except ValueError as error:
        raise ConfigError(f"{error}\n  Leave train.gradient_checkpointing off.") from None


def _weight_bytes(network: Any) -> int:
    """transformers' own figure leaves out the scales of quantised weights."""
    total = int(network.get_memory_footprint())
    for parameter in network.parameters():
        scales = getattr(
            getattr(parameter, "quant_state", None), "absmax", getattr(parameter, "SCB", None)
        )
        total += 0 if scales is None else scales.nbytes
    return total


def _copy(parameter: torch.Tensor) -> npt.NDArray[np.float32]:
    return np.array(parameter.detach().cpu().numpy(), np.float32)
