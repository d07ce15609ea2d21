"""The test cluster's names and node pools, in the form that GKE gives them."""

PROJECT, ZONE, CLUSTER = "rig-project", "us-central1-a", "rig"
BUCKETS = [f"{PROJECT}-kn-{CLUSTER}-jobs", f"{PROJECT}-kn-{CLUSTER}-builds", "team-bucket", "runs"]
NAMESPACES = ["default", "team"]
CONTROL, POD_HOSTS = "gke", ["pod1", "pod2"]
STORAGE_PORT = 9023
# Where `kinetic build-image` would have put its images.
REPOSITORY = "registry.invalid/rig"
# The one that most tests name. It has remotetune's requirements, so that few pods install any.
IMAGE = f"{REPOSITORY}/core:1"

LABEL = "cloud.google.com/gke-"


def _tpu(machine, accelerator, topology, *, nodes, spot=False):
    placement = (
        {"placementPolicy": {"type": "COMPACT", "tpuTopology": topology}} if nodes > 1 else {}
    )
    labels = {f"{LABEL}tpu-accelerator": accelerator, f"{LABEL}tpu-topology": topology}
    described = {"config": {"machineType": machine} | ({"spot": True} if spot else {})} | placement
    return (
        described,
        labels | ({f"{LABEL}spot": "true"} if spot else {}),
        {"google.com/tpu": "4"},
        nodes,
    )


def _gpu(machine, accelerator, count, *, nodes):
    gpus = [{"acceleratorType": accelerator, "acceleratorCount": str(count)}]
    described = {"config": {"machineType": machine, "accelerators": gpus}}
    return described, {f"{LABEL}accelerator": accelerator}, {"nvidia.com/gpu": str(count)}, nodes


# For each: what gcloud says of it, its nodes' labels and chips, and how many are up.
POOLS = {
    "default-pool": ({"config": {"machineType": "e2-standard-4"}}, {}, {}, 2),
    "v5e": _tpu("ct5lp-hightpu-4t", "tpu-v5-lite-podslice", "2x2", nodes=1),
    "v5e-spot": _tpu("ct5lp-hightpu-4t", "tpu-v5-lite-podslice", "2x2", nodes=1, spot=True),
    "v4": _tpu("ct4p-hightpu-4t", "tpu-v4-podslice", "2x2x2", nodes=2),
    "v6e": _tpu("ct6e-standard-4t", "tpu-v6e-slice", "2x4", nodes=2),
    "l4": _gpu("g2-standard-96", "nvidia-l4", 8, nodes=1),
    "h100": _gpu("a3-highgpu-1g", "nvidia-h100-80gb", 1, nodes=0),
}
