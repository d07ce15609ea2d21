"""A process's coordinates in the mesh."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

from remotetune.recipes.distributed.mesh import MeshSizes

# Neighbouring ranks share a host, so the axis that talks most comes last.
AXES = ("pp", "dp", "fsdp", "tp")


class RankMesh:
    def __init__(self, sizes: MeshSizes, device: torch.device) -> None:
        self.sizes = sizes
        self.device = device
        self.mesh: Any = None
        if sizes.devices > 1:
            shape = tuple(map(self.size, AXES))
            self.mesh = init_device_mesh(device.type, shape, mesh_dim_names=AXES)

    def size(self, axis: str) -> int:
        return int(getattr(self.sizes, axis))

    def coordinate(self, axis: str) -> int:
        return int(self.mesh.get_local_rank(axis)) if self.mesh else 0

    @property
    def dp_rank(self) -> int:
        return self.coordinate("dp") * self.sizes.fsdp + self.coordinate("fsdp")

    @property
    def reports_dp_rank(self) -> bool:
        return self.coordinate("tp") == 0 and self.coordinate("pp") == self.sizes.pp - 1

    def is_first(self, axes: Iterable[str]) -> bool:
        return not any(map(self.coordinate, axes))

    def rank_at(self, axis: str, coordinate: int) -> int:
        """Of the process that differs from this one only along `axis`."""
        stride = math.prod(map(self.size, AXES[AXES.index(axis) + 1 :]))
        return int(distributed.get_rank()) + (coordinate - self.coordinate(axis)) * stride

    def largest(self, count: int) -> int:
        if not self.mesh:
            return count
        tensor = torch.tensor(count, device=self.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return int(tensor)
