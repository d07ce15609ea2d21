"""The optimizers, and their state under the names of the weights."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers.optimization import Adafactor

from remotetune.recipes.config.sections import TORCH_OPTIMIZERS, TrainConfig
from remotetune.recipes.engines.base import ADAM_BETAS, ADAM_EPSILON


class Optimizer:
    def __init__(self, parameters: Mapping[str, torch.Tensor], settings: TrainConfig) -> None:
        self._parameters = parameters
        self._kind = settings.optimizer
        # Norms and biases are the vectors, and do not decay.
        groups = [
            {"params": chosen, "weight_decay": settings.weight_decay * is_matrix}
            for is_matrix in (True, False)
            if (chosen := [p for p in parameters.values() if (p.ndim > 1) == is_matrix])
        ]
        # A pipeline's stage may hold nothing that is trained.
        self._inner = _create(self._kind, groups) if groups else None

    def step(self, gradients: Mapping[str, torch.Tensor], learning_rate: float) -> None:
        if not self._inner:
            return
        for name, gradient in gradients.items():
            self._parameters[name].grad = gradient
        for group in self._inner.param_groups:
            group["lr"] = learning_rate
        self._inner.step()
        self._inner.zero_grad()

    def optimizer_state(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        """Each with the name of its weight, and its own."""
        for name, parameter in self._parameters.items():
            assert self._inner
            for key, value in self._inner.state.get(parameter, {}).items():
                if key != "RMS":  # Adafactor takes it anew at each step.
                    yield name, key, torch.as_tensor(value)

    def restore(self, stored: Mapping[str, Mapping[str, torch.Tensor]]) -> None:
        if not self._inner:
            return
        names = {parameter: name for name, parameter in self._parameters.items()}
        for number, group in enumerate(self._inner.param_groups):
            for index, parameter in enumerate(group["params"]):
                if (values := stored.get(names[parameter])) is None:
                    continue
                if self._kind in TORCH_OPTIMIZERS:  # It has to allocate paged memory itself.
                    self._inner.init_state(group, parameter, number, index)
                state = self._inner.state[parameter]
                for key, value in values.items():
                    if key == "step" and self._kind == "adamw":
                        state[key] = value.float().to(parameter.device if group["fused"] else "cpu")
                    elif key == "step":
                        state[key] = int(value)
                    elif key in state:
                        state[key].copy_(value)
                    else:
                        state[key] = value.to(parameter.device)


def _create(kind: str, groups: list[dict[str, Any]]) -> Any:
    if kind == "sgd":
        return torch.optim.SGD(groups)
    if kind == "adafactor":
        # As transformers' Trainer sets it up. torch's own takes the rate as a relative one.
        return Adafactor(groups, lr=1.0, scale_parameter=False, relative_step=False)
    adam = {"betas": ADAM_BETAS, "eps": ADAM_EPSILON}
    if kind == "adamw":
        is_fused = groups[0]["params"][0].device.type in ("cpu", "cuda")
        return torch.optim.AdamW(groups, fused=is_fused or None, **adam)
    import bitsandbytes

    bits = 8 if kind.endswith("8bit") else 32
    return bitsandbytes.optim.AdamW(groups, optim_bits=bits, is_paged="paged" in kind, **adam)
