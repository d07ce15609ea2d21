"""Stands in for Google's login: gcloud, its plugin for kubectl, and a service account's key."""

import base64
import json
from pathlib import Path

from ..services import run
from .control import kubeconfig
from .layout import CLUSTER, POOLS, PROJECT, ZONE

EXEC_VERSION = "client.authentication.k8s.io/v1beta1"


def install(root, folder, access, google):
    """Returns the caller's variables. CLUSTER_USER chooses whom the plugin logs in."""
    certificate = base64.b64encode(Path(access["ca"]).read_bytes()).decode()
    cluster = {"server": access["url"], "certificate-authority-data": certificate}
    user = {"exec": {"apiVersion": EXEC_VERSION, "command": "gke-gcloud-auth-plugin"}}
    account = {
        "type": "service_account",
        "project_id": PROJECT,
        "client_email": f"tester@{PROJECT}.invalid",
        "private_key": run("openssl", "genrsa", "2048"),
        "token_uri": f"{google}/token",
    }
    limits = [{"resourceType": "cpu"}, {"resourceType": "memory"}]
    described = {
        "autoscaling": {"enableNodeAutoprovisioning": True, "resourceLimits": limits},
        "nodePools": [{"name": name, **pool} for name, (pool, *_) in POOLS.items()],
    }
    files = {
        "kubeconfig": kubeconfig(f"gke_{PROJECT}_{ZONE}_{CLUSTER}", cluster, user),
        "account.json": account,
        "cluster.json": described,
    }
    for name, token in access["tokens"].items():
        files[f"{name}.token"] = {
            "apiVersion": EXEC_VERSION,
            "kind": "ExecCredential",
            "status": {"token": token},
        }
    for name, held in files.items():
        (folder / name).write_text(json.dumps(held))

    which = f"{CLUSTER} --location={ZONE} --project={PROJECT}"
    programs = {
        "gke-gcloud-auth-plugin": f'exec cat "{folder}/${{CLUSTER_USER:-tester}}.token"',
        "gcloud": f"""case "$*" in
    "container clusters describe {which} --format=json"*) exec cat {folder}/cluster.json ;;
    "container clusters get-credentials {which}"*) exec cp {folder}/kubeconfig "$KUBECONFIG" ;;
esac
echo "ERROR: (gcloud) ResponseError: code=404, message=Not found." >&2
exit 1""",
    }
    for name, script in programs.items():
        (root / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (root / "bin" / name).chmod(0o755)
    return {
        "KUBECONFIG": str(folder / "kubeconfig"),
        "GOOGLE_APPLICATION_CREDENTIALS": str(folder / "account.json"),
        "NO_GCE_CHECK": "true",
    }
