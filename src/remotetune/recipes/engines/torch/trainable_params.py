"""What is trained, wherever its parts lie: its gradient and norm, and its whole values."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import distributed
from torch.distributed.tensor import DTensor, distribute_tensor

from remotetune.recipes.config.sections import TrainConfig
from remotetune.recipes.engines.torch.device_mesh import AXES, RankMesh
from remotetune.recipes.engines.torch.devices import as_numpy
from remotetune.recipes.engines.torch.optimizers import Optimizer
from remotetune.recipes.engines.torch.tp_fsdp import local
from remotetune.recipes.models.tensors import Tensor, Tensors

# How many values of small gradients go in one message.
_BUCKET = 2**23


class TrainableParams:
    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        staged: Collection[str],
        by_head: Collection[str],
        rank_mesh: RankMesh,
        settings: TrainConfig,
    ) -> None:
        """Those `staged` are on this stage alone, and those `by_head` see only its heads."""
        self.parameters = parameters
        self._rank_mesh = rank_mesh
        self._settings = settings
        # For each, the axes along which it has copies, and those of them whose gradients differ.
        self._copied: dict[str, list[str]] = {}
        self._partial: dict[str, list[str]] = {}
        for name, parameter in parameters.items():
            apart = {*_split_along(parameter), *["pp"] * (name in staged)}
            self._copied[name] = [axis for axis in AXES if axis not in apart]
            self._partial[name] = [x for x in self._copied[name] if x != "tp" or name in by_head]

    def gradient_norm(self) -> float:
        """Adds up the processes' gradients first."""
        rank_mesh = self._rank_mesh
        if not rank_mesh.mesh and (gradients := self._gradients()):
            return float(torch.nn.utils.get_total_norm(gradients.values()))
        for parameter in self.parameters.values():
            if parameter.grad is None:  # This process had no row, and momentum still acts.
                parameter.grad = torch.zeros_like(parameter)
            elif isinstance(parameter, DTensor) and isinstance(parameter.grad, DTensor):
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        if not rank_mesh.mesh:
            return 0.0
        gradients = self._gradients()
        for axis in AXES:
            if rank_mesh.size(axis) > 1:
                chosen = (x for name, x in gradients.items() if axis in self._partial[name])
                _add_up(chosen, rank_mesh.mesh.get_group(axis))
        own = [x for name, x in gradients.items() if rank_mesh.is_first(self._copied[name])]
        squares = torch.nn.utils.get_total_norm(own).to(rank_mesh.device).square()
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

    def copies(self) -> list[torch.Tensor]:
        """Of this process's parts."""
        return [local(parameter).data.clone() for parameter in self.parameters.values()]

    def swap(self, copies: Sequence[torch.Tensor]) -> None:
        """Exchanges their values for the parameters'."""
        for parameter, other in zip(self.parameters.values(), copies, strict=True):
            held = (own := local(parameter).data).clone()
            own.copy_(other)
            other.copy_(held)

    def values(self) -> Tensors:
        return gathered(self.parameters.items(), self._rank_mesh)

    def optimizer_state(self) -> Tensors:
        def like(weight: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
            if not (isinstance(weight, DTensor) and state.ndim):
                return state
            layout = weight.device_mesh, weight.placements
            return DTensor.from_local(state, *layout, shape=weight.shape, stride=weight.stride())

        states = self._optimizer.optimizer_state()
        named = ((f"{name}.{key}", like(self.parameters[name], x)) for name, key, x in states)
        return gathered(named, self._rank_mesh)

    def restore(self, values: Mapping[str, Tensor], optimizer_state: Mapping[str, Tensor]) -> None:
        # Every process reads every tensor, also those of other stages.
        for name, value in values.items():
            if name in self.parameters:
                local(self.parameters[name]).data.copy_(self._own_part(name, value))
        stored: dict[str, dict[str, torch.Tensor]] = {}
        for key, value in optimizer_state.items():
            name, _, state = key.rpartition(".")
            if name in self.parameters:
                stored.setdefault(name, {})[state] = self._own_part(name, value)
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


def gathered(named: Iterable[tuple[str, torch.Tensor]], rank_mesh: RankMesh) -> Tensors:
    """Whole copies in the main rank's memory, made one at a time. The others get none."""
    keeps = rank_mesh.is_first(set(AXES) - {"pp"})
    found = {}
    for name, tensor in named:
        whole = tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor
        if keeps:
            found[name] = as_numpy(whole)
    if not keeps or rank_mesh.sizes.pp == 1:
        return found
    # They pass through the device, which may not have room for a stage's at once.
    group = rank_mesh.mesh.get_group("pp")
    if rank_mesh.coordinate("pp"):
        for entry in (*found.items(), None):
            distributed.send_object_list([entry], 0, group)
        return {}
    box: list[Any] = [None]
    for stage in range(1, rank_mesh.sizes.pp):
        while True:
            distributed.recv_object_list(box, rank_mesh.rank_at("pp", stage), group)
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
