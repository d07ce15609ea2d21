"""Whether a node's disk holds what a job puts on it. The kubelet evicts a pod that fills it."""

import contextlib

from remotetune.accelerators import GIB
from remotetune.errors import UnreachableError
from remotetune.execution.targets.gke import pools
from remotetune.execution.targets.gke.accelerators import Shape
from remotetune.execution.targets.gke.cluster_url import ClusterUrl
from remotetune.execution.targets.host_limits import Needs, Objection

# Kinetic sets the size of its CPU nodes' disks, and leaves the others at GKE's default.
_CPU_GIB, _USUAL_GIB = 50, 100
# The system takes some, eviction begins with a tenth left, and the image and packages need room.
_SHARE, _PACKAGES_GIB = 0.85, 10


def objection(cluster: ClusterUrl, needs: Needs, placed: Shape | None) -> Objection | None:
    pool, needed = _largest(cluster, placed) if placed else None, needs.disk_bytes
    accelerator = placed.accelerator if placed else needs.accelerator
    usual = _CPU_GIB if accelerator and accelerator.kind == "cpu" else _USUAL_GIB
    size = pool.disk_gib if pool else usual
    room = _SHARE * size - _PACKAGES_GIB
    if needed <= room * GIB:
        return None
    disk = f"the node pool {pool.name} has disks" if pool else "Kinetic's nodes usually have disks"
    enough = round((needed / GIB + _PACKAGES_GIB) / _SHARE + 100, -2)
    return Objection(
        f"The job puts about {needed / GIB:,.0f} GiB on its node, and {disk} of {size} GB, with "
        f"about {room:,.0f} GiB to use.\n"
        f"  For larger ones: gcloud container node-pools update {pool.name if pool else 'POOL'} "
        f"--disk-size={enough:.0f} --cluster={cluster.name} {cluster.gcloud_flags}",
        is_certain=bool(pool),
    )


def _largest(cluster: ClusterUrl, shape: Shape) -> pools.Pool | None:
    """Of the pools that the job may land in, if the cluster says."""
    is_cpu = shape.accelerator.kind == "cpu"
    with contextlib.suppress(UnreachableError):
        found = pools.read(cluster).pools
        able = [p for p in found if (not p.provides if is_cpu else shape in p.provides)]
        return max((p for p in able if p.disk_gib), key=lambda p: p.disk_gib, default=None)
    return None
