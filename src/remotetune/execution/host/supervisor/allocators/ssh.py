"""A multi-host job on machines that have no scheduler, and need no keys for each other.

While a job is being submitted, the first host listens on a port and the others connect. The
connections then pass to the supervisor and the nodes, so the job goes on without the caller.
Each has a key that both ends got from the caller. Messages are signed with it, and not encrypted.
"""

import contextlib
import hmac
import ipaddress
import itertools
import os
import pickle
import platform
import selectors
import socket
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from remotetune.errors import TargetError
from remotetune.execution.host.node.main import Node, reaping
from remotetune.execution.host.supervisor.allocators.base import AllocatedNode, NodeAllocator, Wait
from remotetune.execution.host.system.rendezvous import LOOPBACK
from remotetune.execution.jobs.failures import Failure, Halt
from remotetune.execution.jobs.protocol import EnvVars, Spec
from remotetune.execution.transport import rpc

_JOIN_SECONDS = 10
_SIGNATURE_BYTES = 32

# A socket's descriptor, and its key.
Connection = tuple[int, bytes]


class Listener:
    """The first host's port, by default on the addresses by which the others may know it."""

    def __init__(self, names: Sequence[str] = (), port: int = 0) -> None:
        self._sockets = []
        for name in dict.fromkeys(names or _own_addresses()):
            with contextlib.suppress(OSError):
                family = socket.AF_INET6 if ":" in name else socket.AF_INET
                server = socket.create_server((name, port), family=family, backlog=1024)
                self._sockets.append(server)
        self.addresses: list[tuple[str, int]] = [s.getsockname()[:2] for s in self._sockets]

    def accept(self, keys: Sequence[bytes], seconds: float = _JOIN_SECONDS) -> list[socket.socket]:
        """The connection for each key. Any other is dropped, and the port is closed."""
        expected = {_greeting(key): index for index, key in enumerate(keys)}
        joined: dict[int, socket.socket] = {}
        deadline = time.monotonic() + seconds
        with selectors.DefaultSelector() as selector, contextlib.closing(self):
            for listening in self._sockets:
                selector.register(listening, selectors.EVENT_READ, listening)
            while expected and time.monotonic() < deadline:
                for ready in (key.data for key, _ in selector.select(0.1)):
                    with contextlib.suppress(OSError):
                        if ready in self._sockets:
                            accepted = ready.accept()[0]
                            selector.register(accepted, selectors.EVENT_READ, accepted)
                            continue
                        selector.unregister(ready)
                        if (index := expected.pop(ready.recv(_SIGNATURE_BYTES), None)) is not None:
                            joined[index] = ready
        if expected:
            raise TargetError(f"{len(expected)} of the job's hosts did not join it.\n  Call again.")
        return [joined[index] for index in range(len(keys))]

    def close(self) -> None:
        for listening in self._sockets:
            listening.close()


def _own_addresses() -> list[str]:
    names = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    with contextlib.suppress(OSError):
        names += [str(entry[4][0]) for entry in socket.getaddrinfo(platform.node(), None)]
    return sorted(names, key=lambda name: ipaddress.ip_address(name).is_loopback) or [LOOPBACK]


def connect(addresses: Sequence[tuple[str, int]], key: bytes) -> socket.socket:
    problems = []
    for address in addresses:
        try:
            connection = socket.create_connection(address, _JOIN_SECONDS)
            connection.settimeout(None)
            connection.sendall(_greeting(key))
            return connection
        except OSError as error:
            problems.append(f"{address[0]} port {address[1]}: {error.strerror or error}")
    raise TargetError(
        f"{platform.node()} cannot connect to the first host ({'; '.join(problems)}).\n"
        "  The hosts of a job have to reach each other on any TCP port, as JAX and torch need "
        "too. Open the firewall between them."
    )


def _greeting(key: bytes) -> bytes:
    return hmac.digest(key, b"greeting", "sha256")


class _Link:
    """One end of a connection. A message that is forged, repeated or out of turn breaks it."""

    def __init__(self, descriptor: int, key: bytes) -> None:
        connection = socket.socket(fileno=descriptor)
        connection.set_inheritable(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A host that vanishes is given up after a minute.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (("KEEPIDLE", 10), ("KEEPINTVL", 5), ("USER_TIMEOUT", 60_000)):
            if option := getattr(socket, f"TCP_{name}", None):
                connection.setsockopt(socket.IPPROTO_TCP, option, value)
        self.socket = connection
        self._incoming = connection.makefile("rb")
        self._key = key
        self._turns = itertools.count()

    def send(self, message: bytes) -> None:
        self.socket.sendall(rpc.frame(self._signature(message) + message))

    def receive(self) -> bytes:
        signed = rpc.read_frame(self._incoming)
        signature, message = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._signature(message)):
            raise ConnectionError("a message was not signed with the job's key")
        return message

    def _signature(self, message: bytes) -> bytes:
        return hmac.digest(self._key, next(self._turns).to_bytes(8) + message, "sha256")


class SshAllocator(NodeAllocator):
    """Rank 0 beside the supervisor, and the others over their connections, for all attempts."""

    def __init__(
        self,
        connections: Sequence[Connection],
        on_drop: Callable[[], object] = lambda: None,
        env_vars: EnvVars | None = None,
    ) -> None:
        """`env_vars` are those that the other hosts got from the caller."""
        self._env_vars = env_vars
        self._on_drop = on_drop
        self._links = [_Link(*connection) for connection in connections]
        self._nodes: list[AllocatedNode] = []
        self._broken = False

    def allocate(self, home: Path, spec: Spec, wait: Wait) -> list[AllocatedNode]:
        if self._broken:
            message = "contact with one of its hosts is lost, and only the caller can log in there."
            raise Halt(Failure("lost", f"{message}\n  Submit it again.", final=True))
        if not self._nodes:
            own = AllocatedNode(self._start_node(home), self._links[0].socket.getsockname()[0])
            self._nodes = [own, *map(self._node, self._links)]
        return self._nodes

    def admit(self, folder: Path, spec: Spec, env_vars: EnvVars) -> bool:
        """Others would have to cross the connections, which are not encrypted."""
        return env_vars == self._env_vars

    def release(self) -> None:
        """Nodes keep their chips between attempts."""

    def close(self) -> None:
        for link in self._links:
            with contextlib.suppress(OSError):
                link.socket.shutdown(socket.SHUT_RDWR)
        super().release()

    def _node(self, link: _Link) -> AllocatedNode:
        def ask(request: bytes) -> bytes:
            try:
                link.send(request)
                return link.receive()
            except (OSError, EOFError) as error:
                self._broken = True
                self._on_drop()
                raise rpc.Dropped(str(error) or "it closed the connection") from None

        address = link.socket.getpeername()[0]
        return AllocatedNode(rpc.proxy(rpc.one_at_a_time(ask)), address, has_env_vars=True)


def main() -> None:
    """A node on one of the other hosts."""
    descriptor, key, env_vars = pickle.load(sys.stdin.buffer)
    serve(Node(Path(sys.argv[1]), env_vars), descriptor, key)


def serve(peer: Node, descriptor: int, key: bytes) -> None:
    """Do as the supervisor says, until the connection closes."""
    link = _Link(descriptor, key)
    with reaping(peer):
        rpc.serve(peer, link.receive, link.send)
