"""etcd, kube-apiserver, the scheduler and the controller manager, on a host of their own."""

import base64
import json
import os
import sys
from pathlib import Path

import requests

from ..services import run
from .client import Client
from .layout import LABEL, NAMESPACES, POD_HOSTS, POOLS

# Each user's groups. A visitor may read pods and accounts, and nothing else.
USERS = {"admin": "system:masters", "tester": "owners", "visitor": "visitors"}
LWS = "leaderworkerset.x-k8s.io"


def start(host, folder):
    """Returns the server's address, its certificate and each user's token."""
    host.mount(Path(sys.prefix, "kube"), "/kube", read_only=True)
    host.boot()
    tokens = {user: os.urandom(16).hex() for user in USERS}
    host.write("k/tokens.csv", "".join(f"{tokens[u]},{u},{u},{USERS[u]}\n" for u in USERS))
    # GKE's disks are encrypted too, and the search for secrets reads this one.
    key = {"name": "rig", "secret": base64.b64encode(os.urandom(32)).decode()}
    encrypted = [{"resources": ["secrets"], "providers": [{"secretbox": {"keys": [key]}}]}]
    kind = {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration"}
    host.write("k/encryption.json", json.dumps(kind | {"resources": encrypted}))
    run("openssl", "genrsa", "-out", host.folder / "k/accounts.key", "2048")

    host.start("etcd", "/kube/bin/etcd", "--data-dir=/k/etcd", "--unsafe-no-fsync")
    server = host.start(
        "apiserver",
        *"""/kube/bin/kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=/k
        --token-auth-file=/k/tokens.csv --authorization-mode=RBAC --endpoint-reconciler-type=none
        --service-account-issuer=rig --service-account-key-file=/k/accounts.key
        --service-account-signing-key-file=/k/accounts.key --service-cluster-ip-range=10.96.0.0/24
        --disable-admission-plugins=TaintNodesByCondition
        --encryption-provider-config=/k/encryption.json""".split(),  # noqa: SIM905
        f"--advertise-address={host.address}",
    )
    access = {"url": f"https://{host.address}:6443", "ca": str(host.folder / "k/apiserver.crt")}
    (folder / "access.json").write_text(json.dumps(access | {"tokens": tokens}))
    client = Client(folder)
    server.wait_until(
        lambda: _answers(client, "/readyz") and _answers(client, "/api/v1/namespaces/default")
    )
    _populate(client)
    # The garbage collector looks for new kinds only twice a minute.
    server.wait_until(lambda: _answers(client, f"/apis/{LWS}/v1/leaderworkersets"))

    cluster = {"server": access["url"], "certificate-authority": "/k/apiserver.crt"}
    host.write("k/kubeconfig", json.dumps(kubeconfig("rig", cluster, {"token": tokens["admin"]})))
    common = ["--kubeconfig=/k/kubeconfig", "--leader-elect=false", "--secure-port=0"]
    host.start("scheduler", "/kube/bin/kube-scheduler", *common)
    # No node sends a heartbeat, so that controller would evict every pod.
    controllers = "--controllers=*,-node-lifecycle-controller"
    manager = host.start(
        "manager", "/kube/bin/kube-controller-manager", *common, controllers, "--kube-api-qps=200"
    )
    manager.wait_until(
        lambda: _answers(client, "/api/v1/namespaces/default/serviceaccounts/default")
    )
    return access | {"tokens": tokens}


def kubeconfig(name, cluster, user):
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
    }


def _answers(client, path):
    try:
        return client.send("GET", path).ok
    except (requests.RequestException, OSError):
        return False


def _populate(client):
    rbac = "/apis/rbac.authorization.k8s.io/v1"
    reading = {
        "apiGroups": [""],
        "resources": ["pods", "serviceaccounts"],
        "verbs": ["get", "list"],
    }
    client.create(f"{rbac}/clusterroles", "visitor", rules=[reading])
    for group, role in (("owners", "cluster-admin"), ("visitors", "visitor")):
        subjects, reference = (
            [{"kind": "Group", "name": group}],
            {"kind": "ClusterRole", "name": role},
        )
        client.create(f"{rbac}/clusterrolebindings", group, subjects=subjects, roleRef=reference)
    for namespace in NAMESPACES:
        if namespace != "default":
            client.create("/api/v1/namespaces", namespace)
        client.create(f"/api/v1/namespaces/{namespace}/serviceaccounts", "kinetic")

    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    client.create(
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        {
            "name": f"leaderworkersets.{LWS}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        },
        spec={
            "group": LWS,
            "scope": "Namespaced",
            "names": {"plural": "leaderworkersets", "kind": "LeaderWorkerSet"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": anything}],
        },
    )
    for pool, (_, labels, chips, count) in POOLS.items():
        for number in range(count):
            own = {f"{LABEL}nodepool": pool, "rig/host": POD_HOSTS[number % len(POD_HOSTS)]}
            room = {"cpu": "8", "memory": "32Gi", "pods": "100", **chips}
            client.create(
                "/api/v1/nodes",
                {"name": f"{pool}-{number}", "labels": labels | own},
                spec={
                    "taints": [
                        {"key": key, "value": "present", "effect": "NoSchedule"} for key in chips
                    ]
                },
                status={
                    "capacity": room,
                    "allocatable": room,
                    "conditions": [{"type": "Ready", "status": "True"}],
                },
            )
