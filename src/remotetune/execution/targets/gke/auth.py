"""Reaches a cluster and its bucket with the user's own Google login, and changes nothing in it."""

import functools
import os
import subprocess
import tempfile
from collections.abc import Mapping
from typing import Any

import requests

from remotetune.errors import UnreachableError
from remotetune.execution.host.gke.bucket import Bucket
from remotetune.execution.host.gke.kubernetes_api import Api
from remotetune.execution.targets.gke.kinetic_imports import WHICH_CLI, keeping_logging

# After this long, it is for the caller to say so, and to decide whether to wait.
_RETRY_SECONDS = 15


@functools.cache
def bucket(name: str, project: str) -> Bucket:
    return Bucket(name, project, _RETRY_SECONDS)


@functools.cache
def api(project: str, zone: str, cluster: str) -> Api:
    """Kinetic's own way would make this the user's current context, and may prompt for a login."""
    entry = f"gke_{project}_{zone}_{cluster}"
    where = (f"--location={zone}", f"--project={project}")
    fetch = ["container", "clusters", "get-credentials", cluster, *where]
    if not (settings := _load(os.environ.get("KUBECONFIG") or "~/.kube/config", entry)):
        with tempfile.TemporaryDirectory() as scratch:
            gcloud(*fetch, env_vars={"KUBECONFIG": f"{scratch}/config"})
            settings = _load(f"{scratch}/config", entry)
    advice = (
        "Log in with `gcloud auth login`, with gke-gcloud-auth-plugin installed. If the cluster "
        f"was made anew, run `gcloud {' '.join(fetch)}`."
    )
    if not settings or not (settings.api_key or settings.cert_file):
        raise UnreachableError(f"There is no login for the cluster {cluster}.\n  {advice}")
    session = requests.Session()
    session.verify = settings.verify_ssl and (settings.ssl_ca_cert or True)
    session.cert = settings.cert_file and (settings.cert_file, settings.key_file)
    session.proxies = {"https": settings.proxy} if settings.proxy else {}

    def headers() -> dict[str, str]:
        return {each["key"]: each["value"] for each in settings.auth_settings().values()}

    return Api(f"the cluster {cluster}", session, settings.host, headers, advice)


def gcloud(*arguments: str, env_vars: Mapping[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            ["gcloud", *arguments, "--quiet"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env={**os.environ, **(env_vars or {})},
            timeout=60,
        )
    except FileNotFoundError:
        raise UnreachableError(
            "gcloud is not installed.\n  Install Google Cloud's CLI, and run `gcloud auth login`."
        ) from None
    except subprocess.TimeoutExpired:
        raise UnreachableError("gcloud does not answer.\n  Check the network.") from None
    if done.returncode:
        raise UnreachableError(
            f"`gcloud {' '.join(arguments)}` failed:\n  {done.stderr.strip()[-1000:]}\n"
            "  Check the project, zone and cluster, and `gcloud auth list`. `kinetic up` makes a "
            f"cluster.\n{WHICH_CLI}"
        )
    return done.stdout


def _load(files: str, entry: str) -> Any:
    """The settings of the context that leads to this cluster, the current one if it does."""
    import yaml
    from kubernetes import client, config

    try:
        contexts, current = config.list_kube_config_contexts(files)
        for context in (current, *contexts):
            if context["context"].get("cluster") == entry:
                settings = client.Configuration()
                with keeping_logging():  # It logs a failed login on the root logger.
                    config.load_kube_config(files, context["name"], settings, persist_config=False)
                return settings
    except (config.ConfigException, yaml.YAMLError, OSError):
        pass  # gcloud can write a whole one.
    return None


# A forked child must not use its parent's connections.
os.register_at_fork(after_in_child=bucket.cache_clear)
os.register_at_fork(after_in_child=api.cache_clear)
