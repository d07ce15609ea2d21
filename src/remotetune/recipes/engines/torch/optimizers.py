"""The optimizers, and their state under the names of the weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers.optimization import Adafactor

from remotetune.recipes.engines.base import ADAM_BETAS, ADAM_EPSILON
from remotetune.recipes.sections import TORCH_OPTIMIZERS, TrainConfig
from remotetune.recipes.tensors import Tensor, Tensors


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
        self._inner = _create(self._kind, groups)

    def step(self, learning_rate: float) -> None:
        for group in self._inner.param_groups:
            group["lr"] = learning_rate
        self._inner.step()

    def moments(self) -> Tensors:
        return {
            f"{name}.{key}": as_numpy(value)
            if torch.is_tensor(value)
            else np.array(value, np.int64)
            for name, parameter in self._parameters.items()
            for key, value in self._inner.state.get(parameter, {}).items()
            if key != "RMS"  # Adafactor takes it anew at each step.
        }

    def restore(self, moments: Tensors) -> None:
        stored: dict[str, Tensors] = {}
        for key, value in moments.items():
            name, _, moment = key.rpartition(".")
            stored.setdefault(name, {})[moment] = value
        names = {parameter: name for name, parameter in self._parameters.items()}
        for number, group in enumerate(self._inner.param_groups):
            for index, parameter in enumerate(group["params"]):
                if (values := stored.get(names[parameter])) is None:
                    continue
                if self._kind in TORCH_OPTIMIZERS:  # It has to allocate paged memory itself.
                    self._inner.init_state(group, parameter, number, index)
                self._fill(self._inner.state[parameter], values, parameter.device)

    def _fill(self, state: dict[str, Any], values: Tensors, device: torch.device) -> None:
        for key, value in values.items():
            if key == "step" and self._kind == "adamw":
                where = device if self._inner.defaults["fused"] else "cpu"
                state[key] = torch.tensor(float(value), device=where)
            elif key == "step":
                state[key] = int(value)
            elif key in state:
                state[key].copy_(torch.tensor(value))
            else:
                state[key] = torch.tensor(value, device=device)


def as_numpy(tensor: torch.Tensor) -> Tensor:
    """A copy in the host's memory."""
    copied = tensor.detach().to("cpu", copy=True)
    array: Tensor = (copied.float() if copied.is_floating_point() else copied).numpy()
    return array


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
