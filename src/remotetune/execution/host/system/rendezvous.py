"""Settings with which `jax.distributed` and `torch.distributed` start without arguments."""

import contextlib
import functools
import inspect
import os
import socket
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from remotetune.execution.host.system.context import context
from remotetune.execution.host.system.import_hooks import when_imported

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Rendezvous:
    """Where rank 0 waits for the others."""

    address: str
    torch_port: int
    jax_port: int


def reserve_ports(host: str) -> Rendezvous:
    """Ports that are free now on this machine, which the other ranks know as `host`."""
    family, address = _resolve(host)
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket(family)) for _ in range(2)]
        for unused in sockets:
            unused.bind((address, 0))
        return Rendezvous(address, *(unused.getsockname()[1] for unused in sockets))


def rank_env_vars(rdzv: Rendezvous, rank: int, hosts: int, *, gang: bool) -> dict[str, str]:
    host = f"[{rdzv.address}]" if ":" in rdzv.address else rdzv.address
    for_jax = {
        "JAX_COORDINATOR_ADDRESS": f"{host}:{rdzv.jax_port}",
        "JAX_COORDINATOR_BIND_ADDRESS": f"{host}:{rdzv.jax_port}",
        # JAX's service takes SIGTERM for itself, and `context().stopping` would never be set.
        "JAX_ENABLE_PREEMPTION_SERVICE": "0",
        # gRPC would ask a web proxy for the coordinator.
        "no_grpc_proxy": ",".join(filter(None, [rdzv.address, os.getenv("no_proxy")])),
    }
    for_torch = {
        "MASTER_ADDR": rdzv.address,
        "MASTER_PORT": str(rdzv.torch_port),
        "WORLD_SIZE": str(hosts),
        "RANK": str(rank),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
    }
    return for_jax | for_torch if gang else for_jax


def prepare_gloo(host: str) -> None:
    """Gloo goes by the host's name, which many systems resolve to a loopback address."""
    import psutil

    _, address = _resolve(host)
    for interface, assigned in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in assigned):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, str(address[0])


def prepare_jax(rank: int, hosts: int) -> None:
    """JAX reads the rank from no environment variable, so give `initialize` defaults."""

    def set_defaults(module: ModuleType) -> None:
        original = module.initialize
        started_by: str | None = None

        @functools.wraps(original)
        def initialize(*args: Any, **kwargs: Any) -> None:
            nonlocal started_by
            # Warm workers are still connected, and JAX cannot start again once it has devices.
            if started_by not in (None, context().job_id) and module.is_initialized():
                return
            defaults = {
                "coordinator_address": os.environ["JAX_COORDINATOR_ADDRESS"],
                "num_processes": hosts,
                "process_id": rank,
                "cluster_detection_method": "deactivate",
            }
            original(**(defaults | inspect.signature(original).bind(*args, **kwargs).arguments))
            started_by = context().job_id

        vars(module)["initialize"] = initialize

    when_imported("jax.distributed", set_defaults)
