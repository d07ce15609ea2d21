"""What is trained, wherever its parts lie: its gradient and norm, and its whole values."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import distributed
from torch.distributed.tensor import DTensor, distribute_tensor

from remotetune.recipes.config.sections import TrainConfig
from remotetune.recipes.engines.torch.device_mesh import AXES, Grid
from remotetune.recipes.engines.torch.devices import as_numpy
from remotetune.recipes.engines.torch.optimizers import Optimizer
from remotetune.recipes.engines.torch.tp_fsdp import local
from remotetune.recipes.models.tensors import Tensor, Tensors

# How many values of small gradients travel as one message.
_BUCKET = 2**23


class Trained:
    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        staged: Collection[str],
        by_head: Collection[str],
        grid: Grid,
        settings: TrainConfig,
    ) -> None:
        """Those `staged` are on this stage alone, and those `by_head` see only its heads."""
        self.parameters = parameters
        self._grid = grid
        self._settings = settings
        # For each, the axes along which it has copies, and those of them whose gradients differ.
        self._copied: dict[str, list[str]] = {}
        self._partial: dict[str, list[str]] = {}
        for name, parameter in parameters.items():
            apart = {*_split_along(parameter), *["pp"] * (name in staged)}
            self._copied[name] = [axis for axis in AXES if axis not in apart]
            self._partial[name] = [
                axis for axis in self._copied[name] if axis != "tp" or name in by_head
            ]

    def gradient_norm(self) -> float:
        """Adds up the processes' gradients first."""
        grid = self._grid
        if not grid.mesh:
            return float(torch.nn.utils.get_total_norm(self._gradients().values()))
        for parameter in self.parameters.values():
            if parameter.grad is None:  # This process had no row in the step.
                parameter.grad = torch.zeros_like(parameter)
            elif isinstance(parameter, DTensor) and isinstance(parameter.grad, DTensor):
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        gradients = self._gradients()
        for axis in AXES:
            if grid.size(axis) > 1:
                chosen = (x for name, x in gradients.items() if axis in self._partial[name])
                _add_up(chosen, grid.mesh.get_group(axis))
        own = [x for name, x in gradients.items() if grid.is_first(self._copied[name])]
        squares = torch.nn.utils.get_total_norm(own).to(grid.device).square()
        distributed.all_reduce(squares)
        return float(squares.sqrt())

    def step(self, learning_rate: float, gradient_scale: float) -> None:
        gradients = self._gradients()
        if gradients and gradient_scale != 1:
            torch._foreach_mul_(list(gradients.values()), gradient_scale)
        self._optimizer.step(gradients, learning_rate)
        self.discard_gradient()

    def discard_gradient(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def values(self) -> Tensors:
        return gathered(self.parameters.items(), self._grid)

    def moments(self) -> Tensors:
        def like(parameter: torch.Tensor, moment: torch.Tensor) -> torch.Tensor:
            if not (isinstance(parameter, DTensor) and moment.ndim):
                return moment
            layout = parameter.device_mesh, parameter.placements
            return DTensor.from_local(
                moment, *layout, shape=parameter.shape, stride=parameter.stride()
            )

        named = (
            (f"{name}.{key}", like(self.parameters[name], moment))
            for name, key, moment in self._optimizer.moments()
        )
        return gathered(named, self._grid)

    def restore(self, values: Mapping[str, Tensor], moments: Mapping[str, Tensor]) -> None:
        # Every process reads every tensor, also those of other stages.
        for name, value in values.items():
            if name in self.parameters:
                local(self.parameters[name]).data.copy_(self._own_part(name, value))
        stored: dict[str, dict[str, torch.Tensor]] = {}
        for key, value in moments.items():
            name, _, moment = key.rpartition(".")
            if name in self.parameters:
                stored.setdefault(name, {})[moment] = self._own_part(name, value)
        self._optimizer.restore(stored)

    @cached_property
    def _optimizer(self) -> Optimizer:
        parts = {name: local(parameter) for name, parameter in self.parameters.items()}
        return Optimizer(parts, self._settings)

    def _gradients(self) -> dict[str, torch.Tensor]:
        return {name: local(p.grad) for name, p in self.parameters.items() if p.grad is not None}

    def _own_part(self, name: str, value: Tensor) -> torch.Tensor:
        parameter, tensor = self.parameters[name], torch.tensor(value)
        if not (isinstance(parameter, DTensor) and value.ndim):
            return tensor
        layout = parameter.device_mesh, parameter.placements
        return distribute_tensor(tensor, *layout, src_data_rank=None).to_local().clone()


def gathered(named: Iterable[tuple[str, torch.Tensor]], grid: Grid) -> Tensors:
    """Whole copies in the first process's memory, made one at a time. The others get none."""
    keeps = grid.is_first(set(AXES) - {"pp"})
    found = {}
    for name, tensor in named:
        whole = tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor
        if keeps:
            found[name] = as_numpy(whole)
    if not keeps or grid.sizes.pp == 1:
        return found
    # They pass through the device, which may not have room for a stage's at once.
    group = grid.mesh.get_group("pp")
    if grid.place("pp"):
        for entry in (*found.items(), None):
            distributed.send_object_list([entry], 0, group)
        return {}
    box: list[Any] = [None]
    for stage in range(1, grid.sizes.pp):
        while True:
            distributed.recv_object_list(box, grid.rank_at("pp", stage), group)
            if box[0] is None:
                break
            found.setdefault(*box[0])
    return found


def _split_along(parameter: torch.Tensor) -> list[str]:
    if not isinstance(parameter, DTensor):
        return []
    axes = zip(parameter.device_mesh.mesh_dim_names or (), parameter.placements, strict=True)
    return [axis for axis, placement in axes if not placement.is_replicate()]


def _add_up(tensors: Iterable[torch.Tensor], group: Any) -> None:
    """torch's DDP regroups its buckets after its first step, so a resume would round otherwise."""
    buckets: list[list[torch.Tensor]] = []
    room = 0
    for tensor in tensors:
        if not buckets or tensor.numel() > room:
            buckets.append([])
            room = _BUCKET
        buckets[-1].append(tensor)
        room -= tensor.numel()
    for bucket in buckets:
        flat = torch.cat([tensor.flatten() for tensor in bucket])
        distributed.all_reduce(flat, group=group)
        for tensor, total in zip(bucket, flat.split([x.numel() for x in bucket]), strict=True):
            tensor.copy_(total.view_as(tensor))
