"""An allocator whose nodes all run on the supervisor's machine, and the base of the others."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from remotetune.execution.host.node.main import GRACE_SECONDS, Node, serve
from remotetune.execution.host.system.rendezvous import LOOPBACK
from remotetune.execution.jobs.failures import Failure
from remotetune.execution.jobs.protocol import EnvVars, Spec
from remotetune.execution.transport import interpreter, rpc
from remotetune.execution.transport.fork import Forked

# Says what the job waits for, and raises `Halt` if it is to wait no more.
Wait = Callable[[str], None]


@dataclass(frozen=True)
class AllocatedNode:
    node: Node
    # Where the other hosts reach it.
    address: str
    # Whether it got the environment variables from the caller, since its link is not encrypted.
    has_env_vars: bool = False


class NodeAllocator:
    _pipes: Sequence[rpc.Pipes] = ()

    def allocate(self, home: Path, spec: Spec, wait: Wait) -> list[AllocatedNode]:
        """A node for each rank of one attempt."""
        return [AllocatedNode(self._start_node(home), LOOPBACK) for _ in range(spec.hosts)]

    def release(self) -> None:
        """The attempt is over."""
        for pipes in self._pipes:
            pipes.close(timeout=2 * GRACE_SECONDS)
        self._pipes = ()

    def launcher(self) -> list[str]:
        """The prefix that runs a command on the supervisor's host, if the agent is on another."""
        return []

    def admit(self, folder: Path, spec: Spec, env_vars: EnvVars) -> bool:
        """Whether the nodes that are warm from the last job can serve this one."""
        return True

    def eviction(self, signalled: bool) -> Failure | None:
        """Why a scheduler is taking the hosts away, the supervisor's too, if it is.

        `signalled` says whether the supervisor has received SIGTERM.
        """
        return None

    def requeue(self) -> bool:
        """After an eviction, ask to be started anew."""
        return False

    def close(self) -> None:
        """No attempt follows."""

    def dequeue(self) -> None:
        """The final state is stored, so a scheduler should not start the job again."""

    def _start_node(self, home: Path, launcher: Sequence[str] = ()) -> Node:
        if launcher or threading.active_count() > 1:
            pipes = rpc.Pipes([*launcher, *interpreter.python_command(Node.__module__, home)])
        else:
            child = functools.partial(serve, home)
            pipes = rpc.Pipes(functools.partial(Forked, child, f"{Node.__module__} {home}"))
        self._pipes = [*self._pipes, pipes]
        node: Node = rpc.proxy(rpc.over(pipes))
        return node
