"""The objects that make a job in Kubernetes: Kinetic's workload, amended, and ours around it."""

import base64
import os
from dataclasses import dataclass
from typing import Any

from remotetune.execution.host.gke import entrypoint
from remotetune.execution.host.gke.kubernetes_api import Json
from remotetune.execution.host.gke.workload import Workload
from remotetune.execution.jobs.protocol import EnvVars
from remotetune.execution.targets.gke.accelerators import SPOT, Shape
from remotetune.execution.targets.gke.kinetic_imports import kinetic

ACCOUNT = "kinetic"
RBAC = "rbac.authorization.k8s.io"
# A pod exits as soon as it has sent its output. A spot node allows it 15 s, whatever this says.
_GRACE_SECONDS = 600
# With the CPU too, which JAX needs for callbacks. A missing accelerator is still an error.
_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}


@dataclass(frozen=True)
class Request:
    shape: Shape
    spot: bool
    # A pod that does not ask for spot nodes can still land on one.
    avoid_spot: bool


def lease(workload: Workload, image: str, patience: int) -> Json:
    """That of several hosts has a pod, which is never scheduled. See `submission._owner`."""
    gated = {
        "restartPolicy": "Never",
        "schedulingGates": [{"name": "remotetune/never"}],
        "containers": [{"name": "none", "image": image}],
    }
    has_pod = workload.hosts > 1
    return _object("batch/v1", "Job", workload) | {
        "spec": {
            "parallelism": int(has_pod),
            "completions": 1,
            "backoffLimit": 0,
            "activeDeadlineSeconds": patience,
            # The pod has to be gone by then.
            "ttlSecondsAfterFinished": 10 * has_pod,
            "template": {"spec": gated},
        }
    }


def secret(workload: Workload, env_vars: EnvVars) -> Json:
    """The kubelet shows it to the pods, so no account needs the right to read it."""
    data = {entrypoint.VARIABLES: env_vars.to_json(), entrypoint.KEY: os.urandom(32)}
    encoded = {name: base64.b64encode(raw).decode() for name, raw in data.items()}
    return _object("v1", "Secret", workload) | {"immutable": True, "data": encoded}


def role(workload: Workload) -> Json:
    """A pod may learn what became of its peers, and keep or end its own job."""

    def rule(group: str, plurals: list[str], verbs: list[str], *names: str) -> Json:
        return {"apiGroups": [group], "resources": plurals, "verbs": verbs, "resourceNames": names}

    rules = [
        rule("", ["pods", "events"], ["get", "list"]),
        rule(workload.group, [workload.plural], ["get"], workload.name),
        rule("batch", ["jobs"], ["get", "patch", "delete"], workload.own_name),
    ]
    return _object(f"{RBAC}/v1", "Role", workload) | {"rules": rules}


def binding(workload: Workload) -> Json:
    return _object(f"{RBAC}/v1", "RoleBinding", workload) | {
        "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": workload.own_name},
        "subjects": [{"kind": "ServiceAccount", "name": ACCOUNT, "namespace": workload.namespace}],
    }


def owned(manifest: Json, owner: Json) -> Json:
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return manifest | {"metadata": manifest["metadata"] | {"ownerReferences": [reference]}}


def from_kinetic(workload: Workload, request: Request, retries: int, settings: Json) -> Json:
    """`settings` go to Kinetic: the image, the bucket, and the hashes of its runner's files."""
    fields = request.shape.pod_fields(request.spot)
    common: dict[str, Any] = {
        "job_name": workload.name,
        "job_id": workload.job_id,
        "namespace": workload.namespace,
        "accel_config": fields | {"jax_platform": _JAX_PLATFORMS[request.shape.accelerator.kind]},
        **settings,
    }
    if workload.hosts > 1:
        create = kinetic("backend.pathways_client")._create_lws_spec
        manifest: Json = create(num_workers=workload.hosts - 1, **common)
        template = manifest["spec"]["leaderWorkerTemplate"]["workerTemplate"]
        del manifest["spec"]["leaderWorkerTemplate"]["leaderTemplate"]  # It is the same.
        if request.shape.accelerator.kind == "tpu":  # A slice is a node pool.
            exclusive = "leaderworkerset.sigs.k8s.io/exclusive-topology"
            manifest["metadata"]["annotations"] = {exclusive: "cloud.google.com/gke-nodepool"}
    else:
        from kubernetes.client import ApiClient

        job = kinetic("backend.gke_client")._create_job_spec(**common)
        manifest = ApiClient().sanitize_for_serialization(job)
        template = manifest["spec"]["template"]
        # As in a LeaderWorkerSet, a container that is killed starts again, if only to say why.
        template["spec"]["restartPolicy"] = "OnFailure"
        manifest["spec"] |= {"backoffLimit": retries + 4, "podReplacementPolicy": "Failed"}
        del manifest["spec"]["ttlSecondsAfterFinished"]  # That is left to the lease.
    _amend(template, workload, request)
    template["spec"]["tolerations"] = fields["tolerations"]  # A Job's lack their values.
    return manifest


def _amend(template: Json, workload: Workload, request: Request) -> None:
    safe_to_evict = "cluster-autoscaler.kubernetes.io/safe-to-evict"
    template["metadata"]["annotations"] = {safe_to_evict: "false"}
    spec = template["spec"]
    spec["terminationGracePeriodSeconds"] = _GRACE_SECONDS
    if request.avoid_spot:
        terms = [{"matchExpressions": [{"key": SPOT, "operator": "NotIn", "values": ["true"]}]}]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        spec["affinity"] = {"nodeAffinity": required}
    spec["volumes"] = [
        {"name": "variables", "secret": {"secretName": workload.own_name}},
        # A container's own holds 64 MB, too little for NCCL and for torch's data loaders.
        {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
    ]
    [container] = spec["containers"]
    container["volumeMounts"] = [
        {"name": "variables", "mountPath": str(entrypoint.SECRET), "readOnly": True},
        {"name": "shared-memory", "mountPath": "/dev/shm"},
    ]
    if request.shape.accelerator.kind == "cpu":  # Otherwise every such pod fits on the first node.
        container["resources"] = {"requests": {"cpu": "500m", "memory": "2Gi"}}
    container["terminationMessagePolicy"] = "FallbackToLogsOnError"
    # Kinetic tells libtpu that each host is a slice of its own. It also sets TPU_WORKER_ID from a
    # variable that its LeaderWorkerSet lacks, which keeps that from setting the slice's variables.
    wrong = ("MEGASCALE_", "TPU_WORKER_ID")
    container["env"] = [each for each in container["env"] if not each["name"].startswith(wrong)]


def _object(version: str, kind: str, workload: Workload) -> Json:
    labels = {"app": "remotetune", "job-id": workload.job_id}
    metadata = {"name": workload.own_name, "labels": labels}
    return {"apiVersion": version, "kind": kind, "metadata": metadata}
