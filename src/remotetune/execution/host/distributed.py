"""Settings with which `jax.distributed` and `torch.distributed` start without arguments."""

import contextlib
import functools
import inspect
import os
import socket
import sys
from types import ModuleType
from typing import Any

_LOOPBACK = "127.0.0.1"


def rank_variables(hosts: int, *, gang: bool) -> list[dict[str, str]]:
    """The variables of each rank of a gang on this machine, on ports that are free now."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(2)]
        for unused in sockets:
            unused.bind((_LOOPBACK, 0))
        torch_port, jax_port = (unused.getsockname()[1] for unused in sockets)
    for_jax = {
        "JAX_COORDINATOR_ADDRESS": f"{_LOOPBACK}:{jax_port}",
        "JAX_COORDINATOR_BIND_ADDRESS": f"{_LOOPBACK}:{jax_port}",
        # JAX's service takes SIGTERM for itself, and `context().stopping` would never be set.
        "JAX_ENABLE_PREEMPTION_SERVICE": "0",
    }
    for_torch = {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(torch_port),
        "WORLD_SIZE": str(hosts),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    return [for_jax | for_torch | {"RANK": str(rank)} if gang else for_jax for rank in range(hosts)]


def prepare_jax(rank: int, hosts: int) -> None:
    """JAX reads no variable for the rank, so give `initialize` defaults once JAX is imported."""
    from wrapt.importer import register_post_import_hook

    def set_defaults(module: ModuleType) -> None:
        original = module.initialize

        @functools.wraps(original)
        def initialize(*args: Any, **kwargs: Any) -> None:
            defaults = {
                "coordinator_address": os.environ["JAX_COORDINATOR_ADDRESS"],
                "num_processes": hosts,
                "process_id": rank,
                "cluster_detection_method": "deactivate",
            }
            original(**(defaults | inspect.signature(original).bind(*args, **kwargs).arguments))

        vars(module)["initialize"] = initialize

    register_post_import_hook(set_defaults, "jax.distributed")
