"""Reads a pod's status, and says what became of a job's pods."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from remotetune.execution.host.gke.kubernetes_api import Json
from remotetune.execution.jobs import failures
from remotetune.execution.jobs.failures import Failure

CONTAINER = "kinetic-worker"
# The exit status of a pod that wants to be replaced. One that exits with 0 would end a Job.
REPLACE_ME = 75
_KILLED, _TERMINATED = 137, 143
EVICTIONS = "reason=Evicted"
# Not "DiskPressure", with which a node that others have filled turns a new pod away.
_FULL_DISK = r"low on resource: (ephemeral-storage|inodes)|ephemeral (local )?storage (usage|limit)"
UNEXPLAINED = failures.lost("a pod of it was lost, as at a preemption.")


@dataclass(frozen=True)
class ContainerState:
    """Why a container waits, or how it ended."""

    reason: str
    message: str
    exit_code: int

    @classmethod
    def of(cls, state: Json) -> Self:
        return cls(state.get("reason", ""), state.get("message", ""), state.get("exitCode", 0))


@dataclass(frozen=True)
class Pod:
    uid: str
    rank: int
    address: str | None
    # When a node took it on.
    started: str | None
    is_scheduled: bool
    is_running: bool
    is_over: bool
    # Whether it is being deleted, and what Kubernetes says if that was not the workload's wish.
    is_leaving: bool
    disruption: str
    unschedulable: str
    restarts: int
    # The container's state while it waits, and when it last ended.
    waiting: ContainerState
    ended: ContainerState | None

    @classmethod
    def of(cls, manifest: Json, workload: str, hosts: int) -> Self:
        metadata, status = manifest["metadata"], manifest.get("status", {})
        conditions = {each["type"]: each for each in status.get("conditions") or []}
        containers = {each["name"]: each for each in status.get("containerStatuses") or []}
        container = containers.get(CONTAINER, {})
        state, before = container.get("state", {}), container.get("lastState", {})
        ended = state.get("terminated") or before.get("terminated")
        disrupted = conditions.get("DisruptionTarget", {})
        # A LeaderWorkerSet's pods are WORKLOAD-0, WORKLOAD-0-1, WORKLOAD-0-2 and so on.
        rank = metadata["name"].removeprefix(f"{workload}-0").lstrip("-") if hosts > 1 else ""
        return cls(
            uid=metadata["uid"],
            rank=int(rank or 0),
            address=status.get("podIP"),
            started=status.get("startTime"),
            is_scheduled=bool(manifest["spec"].get("nodeName")),
            is_running="running" in state,
            is_over=status.get("phase") in ("Succeeded", "Failed"),
            is_leaving="deletionTimestamp" in metadata,
            disruption=status.get("message")
            or disrupted.get("message", "") * (disrupted.get("status") == "True"),
            unschedulable=conditions.get("PodScheduled", {}).get("message", ""),
            restarts=container.get("restartCount", 0),
            waiting=ContainerState.of(state.get("waiting", {})),
            ended=ContainerState.of(ended) if ended else None,
        )

    @property
    def crash(self) -> str | None:
        """The last output of a container that failed by itself, before it could tell the bucket."""
        if not self.ended or self.ended.exit_code in (0, REPLACE_ME, _KILLED, _TERMINATED):
            return None
        return self.ended.message.strip() or f"exit status {self.ended.exit_code}"


def seconds_since(moment: str) -> float:
    return time.time() - datetime.fromisoformat(moment).timestamp()


def _out_of_room(pods: Sequence[Pod], evictions: Sequence[Json], hosts: int) -> Failure | None:
    """For memory, the kernel kills the whole container, unless the kubelet evicts the pod first."""
    for pod in pods:
        if pod.ended and pod.ended.reason == "OOMKilled" and pod.ended.exit_code == _KILLED:
            return failures.out_of_memory(_who(pod, hosts))
    messages = [pod.disruption for pod in pods] + [event.get("message", "") for event in evictions]
    if any("low on resource: memory" in text for text in messages):
        return failures.out_of_memory("its node", "Kubernetes evicted the pod")
    if full := next((text for text in messages if re.search(_FULL_DISK, text)), None):
        return Failure(
            "lost",
            f"its node ran out of disk, and Kubernetes evicted the pod: {full.strip()}\n"
            "  Write less there, or give the pool larger disks with `gcloud container node-pools "
            "update POOL --disk-size=GB`.",
            final=True,
        )
    return None


def loss(pods: Sequence[Pod], evictions: Sequence[Json], hosts: int) -> Failure | None:
    """What shows of a lost pod. Its peers' deletion, which follows, is not the cause."""
    if failure := _out_of_room(pods, evictions, hosts):
        return failure
    for pod in pods:
        if pod.disruption:
            return failures.lost(f"{_who(pod, hosts)} was preempted or evicted: {pod.disruption}")
    for pod in pods:
        if pod.ended and pod.ended.exit_code not in (0, REPLACE_ME):
            how = f"failed: {pod.crash}" if pod.crash else "was killed."
            return failures.lost(f"{_who(pod, hosts)} {how}")
    return None


def _who(pod: Pod, hosts: int) -> str:
    return f"the pod of rank {pod.rank} of {hosts}" if hosts > 1 else "its pod"
