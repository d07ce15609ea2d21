"""A Ray cluster of two nodes that claim accelerators, on a Python that lacks remotetune."""

import json
import os
import secrets
import sys
import time
import urllib.request
from pathlib import Path

from .hosts import TESTER

HOSTS = ("ray1", "ray2")
ENVIRONMENT = Path(sys.prefix, "ray")
DASHBOARD_PORT = 8265
VARIABLES = {
    "PATH": "/ray/bin:/usr/bin:/bin",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    # At its usual low priority, a worker would wait for every other test.
    "RAY_worker_niceness": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}
# Each node claims two GPUs, and is also a host of one TPU slice whose first is not the head.
RESOURCES = {"accelerator_type:H100": 1, "TPU": 4, "accelerator_type:TPU-V4": 1}


def start(hosts, token_file):
    """Returns the nodes' services, for `wait`."""
    if not (ENVIRONMENT / "bin/ray").exists():
        sys.exit(f"Ray is not installed. Run: tests/clusters/install.sh {sys.prefix}")
    head, worker = (hosts[name] for name in HOSTS)
    # Ray wants the same token on every node and in every request.
    token_file.touch(0o600)
    token_file.write_text(secrets.token_hex(32))
    for host in (head, worker):
        file = host.write("home/tester/.ray/auth_token", token_file.read_text(), 0o600)
        for path in (file, file.parent):
            os.chown(path, TESTER, TESTER)
    dashboard = [f"--dashboard-host={head.address}", f"--dashboard-port={DASHBOARD_PORT}"]
    return [
        _start_node(head, 1, "--head", "--port=6379", *dashboard),
        _start_node(worker, 0, f"--address={head.address}:6379"),
    ]


def _start_node(host, tpu_worker, *options):
    # Ray asks Google's metadata server for whichever of these is missing.
    host.variables |= {
        "TPU_ACCELERATOR_TYPE": "v4-16",
        "TPU_NAME": "slice",
        "TPU_WORKER_ID": str(tpu_worker),
        "TPU_TOPOLOGY": "2x2x2",
    }
    # On a node that also has GPUs, Ray does not derive these from the variables.
    labels = f"ray.io/tpu-slice-name=slice,ray.io/tpu-worker-id={tpu_worker}"
    resources = RESOURCES | ({} if tpu_worker else {"TPU-v4-16-head": 1})
    # Without this file Ray probes the clouds' metadata addresses, even with usage stats off.
    host.write("home/tester/ray_bootstrap_config.yaml", "{}\n")
    host.variables |= VARIABLES
    host.mount(ENVIRONMENT, "/ray", read_only=True)
    host.boot()
    return host.start_as_tester(
        "ray",
        *("ray", "start", "--block", f"--node-ip-address={host.address}", *options),
        *("--num-cpus=4", "--num-gpus=2", f"--resources={json.dumps(resources)}"),
        *("--object-store-memory=200000000", f"--labels={labels}", "--include-log-monitor=false"),
    )


def wait(hosts, nodes, token_file):
    """Returns the dashboard's address once it takes jobs and reads logs on both nodes."""
    dashboard = f"{hosts['ray1'].address}:{DASHBOARD_PORT}"
    for node in nodes:
        node.wait_for_line("Ray runtime started")
    for name, node in zip(HOSTS, nodes, strict=True):
        # A node's agent, which serves its logs and starts its jobs, comes up after the node.
        url = f"http://{dashboard}/api/v0/logs?node_ip={hosts[name].address}"
        node.wait_until(lambda url=url: _answers(url, token_file.read_text()))
    return dashboard


def _answers(url, token):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=5):
            return True
    except OSError:
        time.sleep(0.2)
        return False
