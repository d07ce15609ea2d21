"""Says what a job's pods wait for, from their status and from Kubernetes' events."""

import re
from collections.abc import Sequence

from remotetune.execution.host.gke.kubernetes_api import Json
from remotetune.execution.host.gke.pod_status import Pod
from remotetune.execution.host.gke.workload import Workload

PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")


def reason(workload: Workload, pods: Sequence[Pod]) -> str | None:
    """None if every pod runs."""
    current = [pod for pod in pods if not (pod.is_over or pod.is_leaving)]
    if waiting := [pod for pod in current if not pod.is_running]:
        pod = min(waiting, key=lambda pod: (pod.is_scheduled, pod.rank))
        if pod.is_scheduled:
            return _on_its_node(pod)
        return _for_a_node(pod, workload.events(f"involvedObject.uid={pod.uid}"))
    if len(current) >= workload.hosts:
        return None
    if any(pod.is_leaving and not pod.is_over for pod in pods):
        return "its old pods to be removed"
    if refused := workload.events("reason=FailedCreate"):
        text = _short(refused[-1]["message"])
        what = "quota in its namespace" if "quota" in text else "permission to create its pod"
        return f"{what} ({text})"
    return "Kubernetes to create its pod"


def _on_its_node(pod: Pod) -> str:
    why, text = pod.waiting.reason, _short(pod.waiting.message)
    if why in PULL_FAILURES:
        return f"its image, which cannot be pulled ({text or why})"
    if pod.crash:
        last_line = _short(pod.crash.splitlines()[-1])
        return f"its container, which has failed, to start again ({last_line})"
    if pod.ended:
        return "its container to start again"
    if text:
        return f"its container, which cannot be made ({text})"
    return "its image to be pulled and started"


def _for_a_node(pod: Pod, events: Sequence[Json]) -> str:
    """The autoscaler's events say more than the scheduler, which sees only today's nodes."""
    text = {event.get("reason"): _short(event.get("message", "")) for event in events}
    reasons = [event.get("reason") for event in events]
    decisions = [each for each in reasons if each in ("TriggeredScaleUp", "NotTriggerScaleUp")]
    # After a failure it backs off and tries again, so that stays the cause until a node comes.
    if failed := text.get("FailedScaleUp"):
        return f"{'quota' if 'quota' in failed.lower() else 'capacity in the zone'} ({failed})"
    if decisions[-1:] == ["TriggeredScaleUp"]:
        return "a node to start"
    declined = text.get("NotTriggerScaleUp", "")
    if "backoff" in declined:
        return f"quota, or capacity in the zone ({declined})"
    is_busy = "Insufficient" in pod.unschedulable or "anti-affinity" in pod.unschedulable
    # The event speaks of every pool, so with ours full and busy, the limit is another's trouble.
    limit = re.search(r"max cluster (.+?) limit reached", declined)
    if limit and not (is_busy and "max node group size" in declined):
        return (
            f"room under the cluster's limit on {limit[1]}, which Kinetic sets to 1,000 vCPUs and "
            "64,000 GB: `gcloud container clusters update CLUSTER --enable-autoprovisioning "
            "--max-cpu N --max-memory N` raises it"
        )
    if "max" in declined or is_busy:
        return f"another job to free a node ({_scheduler_says(pod)})"
    if declined:
        return (
            "a node pool, since none has its accelerator: `kinetic pool add` of Kinetic's commit "
            "b6242f3 makes one"
        )
    if "selector" in pod.unschedulable:
        return "a node with its accelerator: none is up, so a node pool has to start one"
    return f"a node ({_scheduler_says(pod)})" if pod.unschedulable else "a node"


def _scheduler_says(pod: Pod) -> str:
    return _short(pod.unschedulable.split(". ")[0])


def _short(text: str) -> str:
    return " ".join(text.split())[:400].rstrip(".")
