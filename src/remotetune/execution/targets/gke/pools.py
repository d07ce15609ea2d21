"""What a cluster's node pools provide. Most have no node until a pod asks, so gcloud is asked."""

import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import Any

from remotetune import accelerators
from remotetune.accelerators import Accelerator
from remotetune.errors import TargetError, UnreachableError
from remotetune.execution.jobs.warning import warn
from remotetune.execution.targets.gke import auth
from remotetune.execution.targets.gke.accelerators import Shape, offered
from remotetune.execution.targets.gke.cluster_url import ClusterUrl
from remotetune.execution.targets.gke.kinetic_imports import WHICH_CLI
from remotetune.execution.targets.hosted import lacking

_LOCAL_SSD_GIB = 375


@dataclass(frozen=True)
class Pool:
    name: str
    spot: bool
    # The smallest first. Empty for a pool of CPUs, or of what Kinetic does not know.
    provides: list[Shape]
    # Of the disk that holds its pods' files. 0 if the cluster does not say.
    disk_gib: int

    def __str__(self) -> str:
        largest = self.provides[-1].accelerator.name if self.provides else "no known accelerator"
        return largest + " (spot)" * self.spot


@dataclass(frozen=True)
class Pools:
    pools: list[Pool]
    # Whether the cluster makes pools with accelerators by itself.
    autocreates: bool


def read(cluster: ClusterUrl) -> Pools:
    return _read(cluster.project, cluster.zone, cluster.name)


def automatic(cluster: ClusterUrl, spot: bool) -> Accelerator:
    """What `auto` is: one GPU, else the smallest slice, else the CPU."""
    if cluster.auto:
        return accelerators.lookup(cluster.auto)
    try:
        pools = read(cluster).pools
    except UnreachableError as error:
        raise TargetError(
            f"{error}\n  Or name the accelerator, since 'auto' needs the node pools."
        ) from None
    offers = [(pool.spot != spot, pool.provides[0]) for pool in pools if pool.provides]
    offers.sort(key=lambda pair: (pair[0], pair[1].accelerator.kind, pair[1].accelerator.chips))
    return offers[0][1].accelerator if offers else accelerators.CPU


def require(cluster: ClusterUrl, shape: Shape, spot: bool) -> bool:
    """Refuse a shape that no pool provides. Returns whether the job can keep off spot nodes."""
    try:
        found = read(cluster)
        if not found.autocreates and spot not in _capacities(found, shape):
            _read.cache_clear()  # The pool may have been added since.
            found = read(cluster)
    except UnreachableError:  # Should there be no pool, the job will say so while it waits.
        return False
    capacities = _capacities(found, shape)
    name = shape.accelerator.name
    if spot in capacities or found.autocreates:
        return not spot
    if capacities and not spot:
        warn(f"The cluster has {name} only as spot nodes, so the job may be preempted.")
        return False
    has = ", ".join(dict.fromkeys(str(pool) for pool in found.pools if pool.provides))
    add = f"kinetic pool add --accelerator {shape.kinetic_name}{' --spot' * spot} {cluster.flags}"
    ways = [f"  To add a node pool{' of spot nodes' * spot}: {add}", WHICH_CLI]
    asked = dataclasses.replace(shape.accelerator, name=name + " (spot)" * spot)
    raise lacking(asked, f"the cluster {cluster.name}", has, *ways)


def _capacities(found: Pools, shape: Shape) -> set[bool]:
    return {pool.spot for pool in found.pools if shape in pool.provides}


@functools.cache
def _read(project: str, zone: str, cluster: str) -> Pools:
    where = (f"--location={zone}", f"--project={project}", "--format=json")
    described = json.loads(auth.gcloud("container", "clusters", "describe", cluster, *where))
    scaling = described.get("autoscaling", {})
    limits = {limit.get("resourceType") for limit in scaling.get("resourceLimits", [])}
    autocreates = described.get("autopilot", {}).get("enabled") or (
        scaling.get("enableNodeAutoprovisioning") and limits - {"cpu", "memory"}
    )
    return Pools([_pool(pool) for pool in described.get("nodePools", [])], bool(autocreates))


def _pool(described: dict[str, Any]) -> Pool:
    config = described.get("config", {})
    attached = config.get("accelerators", [])
    gpus = {each["acceleratorType"]: int(each["acceleratorCount"]) for each in attached}
    topology = described.get("placementPolicy", {}).get("tpuTopology")

    def provides(shape: Shape) -> bool:
        if shape.accelerator.kind == "gpu":
            return gpus.get(shape.hardware, 0) >= shape.accelerator.chips
        fits = topology == shape.accelerator.topology if topology else shape.hosts == 1
        return fits and config.get("machineType") == shape.hardware

    ssds = config.get("ephemeralStorageLocalSsdConfig") or config.get("ephemeralStorageConfig", {})
    disk = ssds.get("localSsdCount", 0) * _LOCAL_SSD_GIB or config.get("diskSizeGb", 0)
    provided = list(filter(provides, offered()))
    return Pool(described["name"], bool(config.get("spot")), provided, disk)
