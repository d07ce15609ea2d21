"""Joins the other processes of a launch through `torch.distributed`."""

import atexit
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from remotetune.recipes.engines.torch import devices
from remotetune.recipes.team import Team, Vector, place_in_launch

# The others wait while the first process merges, uploads or pushes.
_PATIENCE = timedelta(hours=3)


def start(device: torch.device) -> None:
    if distributed.is_initialized():
        return
    backend = distributed.get_default_backend_for_device(device)
    alone = {"store": distributed.HashStore(), "rank": 0, "world_size": 1}
    distributed.init_process_group(
        backend, timeout=_PATIENCE, **(alone if place_in_launch()[1] == 1 else {})
    )
    atexit.register(_stop)


def join(name: str) -> Team:
    device = devices.find(name)
    start(device)

    def total(vector: Vector) -> Vector:
        tensor = torch.tensor(vector, device=device)
        distributed.all_reduce(tensor)
        result: Vector = tensor.cpu().numpy()
        return result

    def broadcast(value: Any) -> Any:
        box = [value]
        distributed.broadcast_object_list(box, src=0, device=device)
        return box[0]

    return Team(distributed.get_rank(), distributed.get_world_size(), total, broadcast)


def add_up_gradients(parameters: Sequence[torch.Tensor]) -> None:
    for parameter in parameters:
        if parameter.grad is None:  # This process had no row in the step.
            parameter.grad = torch.zeros_like(parameter)
    for work in [distributed.all_reduce(p.grad, async_op=True) for p in parameters]:
        work.wait()


def _stop() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
