"""Usage: lws FOLDER. Stands in for the LeaderWorkerSet controller, version 0.5.

As that does, it makes a StatefulSet for the leader, and one for the workers that belongs to the
leader's pod. Kubernetes' own controllers do the rest. It has no webhook, so it sets no variable and
does not keep a group to one node pool.
"""

import copy
import sys
import time

from .client import Client, pod_path

NAME = "leaderworkerset.sigs.k8s.io/name"


def stateful_set(lws, owner, kind, role, first, count):
    group = lws["spec"]["leaderWorkerTemplate"]
    template = copy.deepcopy(group.get(f"{role}Template") or group["workerTemplate"])
    labels = {NAME: lws["metadata"]["name"], "role": role}
    template["metadata"]["labels"] |= labels
    reference = {key: owner["metadata"][key] for key in ("name", "uid")}
    reference |= kind | {"controller": True, "blockOwnerDeletion": True}
    spec = {
        "replicas": count,
        "ordinals": {"start": first},
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels},
        "template": template,
    }
    return {"metadata": {"name": reference["name"], "ownerReferences": [reference]}, "spec": spec}


def is_leaving(found):
    return "deletionTimestamp" in found["metadata"]


def has_restarted(pod):
    return any(each["restartCount"] for each in pod["status"].get("containerStatuses", []))


def reconcile(client, lws, pods, existing):
    name, namespace = lws["metadata"]["name"], lws["metadata"]["namespace"]
    group = lws["spec"]["leaderWorkerTemplate"]
    own = {p["metadata"]["name"]: p for p in pods if p["metadata"]["labels"].get(NAME) == name}
    kind = {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet"}
    wanted = [stateful_set(lws, lws, kind, "leader", 0, lws["spec"]["replicas"])]
    if (leader := own.get(f"{name}-0")) and not is_leaving(leader):
        broken = any(is_leaving(pod) or has_restarted(pod) for pod in own.values())
        if broken and group["restartPolicy"] == "RecreateGroupOnPodRestart":
            this_one = {"uid": leader["metadata"]["uid"]}
            client.send(
                "DELETE",
                pod_path(leader),
                {"propagationPolicy": "Foreground", "preconditions": this_one},
            )
        else:
            kind = {"apiVersion": "v1", "kind": "Pod"}
            wanted.append(stateful_set(lws, leader, kind, "worker", 1, group["size"] - 1))
    for manifest in wanted:
        if manifest["metadata"]["name"] not in existing:
            reply = client.send(
                "POST", f"/apis/apps/v1/namespaces/{namespace}/statefulsets", manifest
            )
            if not reply.ok and reply.status_code != 409:
                print(reply.text)


if __name__ == "__main__":
    client = Client(sys.argv[1])
    sets = client.mirror("/apis/leaderworkerset.x-k8s.io/v1/leaderworkersets")
    stateful_sets, pods = client.mirror("/apis/apps/v1/statefulsets"), client.mirror("/api/v1/pods")
    print("Ready")
    while True:
        names = {each["metadata"]["name"] for each in list(stateful_sets.values())}
        for lws in list(sets.values()):
            if is_leaving(lws):  # The real one wins the race with the garbage collector.
                print(lws["metadata"]["name"], "would never go")
            reconcile(client, lws, list(pods.values()), names)
        time.sleep(0.1)
