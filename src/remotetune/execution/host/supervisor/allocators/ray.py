"""The Ray job: a supervisor on the head, with a node in each bundle of a placement group."""

import contextlib
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from remotetune.execution.host.node.main import Node
from remotetune.execution.host.supervisor.allocators.base import AllocatedNode, NodeAllocator, Wait
from remotetune.execution.host.supervisor.main import supervise_scheduled
from remotetune.execution.host.system import warm_pool
from remotetune.execution.host.system.rendezvous import LOOPBACK
from remotetune.execution.jobs.protocol import Spec
from remotetune.execution.transport import bootstrap, rpc

# A script imports from its own folder first, so beside this module it would not find Ray.
BRIDGE = Path(__file__).parents[2] / "ray_bridge.py"
# A job that has waited this long for its nodes asks the warm workers to make room.
_DISMISS_SECONDS = 2


@dataclass(frozen=True)
class Request:
    """What each host of a job needs from Ray."""

    bundle: dict[str, float]
    # The resource that only the first host of a TPU slice has.
    slice_head: str | None
    # Where the nodes keep their files, if not in the default place.
    home: str


def main() -> None:
    supervise_scheduled(lambda python, raw: RayAllocator(python, Request(**json.loads(raw))))


class BridgedShell:
    """A channel to a shell that the bridge holds."""

    def __init__(self, call: Any) -> None:
        self._call = call

    def exchange(self, data: bytes) -> bytes:
        try:
            return bytes(self._call("exchange", data))
        except ConnectionError as error:
            raise rpc.Dropped(str(error)) from None


class RayAllocator(NodeAllocator):
    def __init__(self, python: str, request: Request) -> None:
        self._request = request
        self._bridge = rpc.Pipes([python, str(BRIDGE), "nodes"])
        self._group = rpc.proxy(rpc.over(self._bridge))

    def allocate(self, home: Path, spec: Spec, wait: Wait) -> list[AllocatedNode]:
        bundle = self._request.bundle
        needs = ", ".join(f"{name}={n:g}" if n >= 1 else name for name, n in bundle.items())
        try:
            self._group.place(bundle, spec.hosts, self._request.slice_head)
            dismiss_at = time.monotonic() + _DISMISS_SECONDS
            while not self._group.place(bundle, spec.hosts, self._request.slice_head):
                wait(f"Ray to find {spec.hosts} node(s) with {needs}")
                if time.monotonic() > dismiss_at:
                    warm_pool.dismiss(home, with_chips=False)
            return [self._node(rank, spec) for rank in range(spec.hosts)]
        except ConnectionError as error:
            raise rpc.Dropped(str(error)) from None

    def release(self) -> None:
        with contextlib.suppress(rpc.Dropped, ConnectionError):
            self._group.release()

    def close(self) -> None:
        self._bridge.close()

    def _node(self, rank: int, spec: Spec) -> AllocatedNode:
        shell = BridgedShell(lambda *words: self._group.call(rank, *words))
        bootstrap.start(shell, Node.__module__, home=self._request.home, python=spec.python)
        address = self._group.call(rank, "address") if spec.hosts > 1 else LOOPBACK
        return AllocatedNode(rpc.proxy(rpc.over(shell)), address)
