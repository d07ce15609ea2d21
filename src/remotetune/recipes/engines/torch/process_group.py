"""Joins the other processes of a launch through `torch.distributed`."""

import atexit
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from remotetune.env_vars import rank_and_world_size
from remotetune.recipes.distributed.process_group import ProcessGroup, Vector
from remotetune.recipes.engines.torch import devices

# The others wait while the main rank merges, uploads or pushes.
_TIMEOUT = timedelta(hours=3)


def start(device: torch.device, path: Path | None = None) -> None:
    """One host's processes can rendezvous in the file `path`. Otherwise MASTER_ADDR says where."""
    if distributed.is_initialized():
        return
    rank, size = rank_and_world_size()
    where: dict[str, Any] = {}
    if size == 1 or path:
        store = distributed.FileStore(str(path), size) if path else distributed.HashStore()
        where = {"store": store, "rank": rank, "world_size": size}
    backend = distributed.get_default_backend_for_device(device)
    distributed.init_process_group(backend, timeout=_TIMEOUT, **where)
    atexit.register(_stop)


def unclaimed_devices(name: str) -> int:
    """How many of this host's devices a run can start processes for."""
    # A job says that its process is the host's only one. Any other launcher has its own plan.
    is_alone = os.environ.get("LOCAL_WORLD_SIZE") == "1" and "TORCHELASTIC_RUN_ID" not in os.environ
    is_launched = "LOCAL_RANK" in os.environ and not is_alone
    return 1 if is_launched or distributed.is_initialized() else devices.count(name)


def join(name: str, rendezvous: Path | None) -> ProcessGroup:
    device = devices.find(name)
    start(device, rendezvous)

    def all_reduce(vector: Vector) -> Vector:
        tensor = torch.tensor(vector, device=device)
        distributed.all_reduce(tensor)
        result: Vector = tensor.cpu().numpy()
        return result

    def broadcast(value: Any) -> Any:
        box = [value]
        distributed.broadcast_object_list(box, src=0, device=device)
        return box[0]

    return ProcessGroup(distributed.get_rank(), distributed.get_world_size(), all_reduce, broadcast)


def _stop() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
