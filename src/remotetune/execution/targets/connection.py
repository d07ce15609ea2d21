"""One connection to each host's agent for the whole process, made anew when it drops."""

import atexit
import math
import os
import threading
import time
from collections.abc import Callable, Hashable
from typing import Protocol

from remotetune.errors import DisconnectedError, UnreachableError
from remotetune.execution.host.agent.main import Agent
from remotetune.execution.targets.reconnect import is_refusal
from remotetune.execution.transport import bootstrap, rpc

# The pauses before each try at a host that answered a moment ago.
_PAUSES = (0, 0, 1, 3)
# After this long, it is for the caller to say so, and to decide whether to wait.
_RETRY_SECONDS = 10


class Shell(rpc.Channel, Protocol):
    def close(self) -> None: ...


OpenShell = Callable[[], Shell]
# Turns the reason for a failure into what the user can do.
Advice = Callable[[str], str]


class Connection:
    def __init__(self, name: str, open_shell: OpenShell, home: str, advice: Advice) -> None:
        self._name = name
        self._open_shell = open_shell
        self._home = home
        self._advice = advice
        self._lock = threading.RLock()
        self._shell: Shell | None = None
        self._has_answered = False
        self.agent: Agent = rpc.proxy(self._ask)

    def use(self, action: Callable[[Shell], bytes]) -> bytes:
        """Run `action`, which has to be safe to repeat, on a shell where the agent runs."""
        with self._lock:
            deadline = math.inf
            for pause in _PAUSES if self._shell else _PAUSES[:1]:
                time.sleep(pause)
                try:
                    if not self._shell:
                        self._shell = self._open_shell()
                        bootstrap.start(self._shell, Agent.__module__, home=self._home)
                        self._has_answered = True
                    return action(self._shell)
                except rpc.Dropped as error:
                    detail = str(error)
                    self.close()
                    deadline = min(deadline, time.monotonic() + _RETRY_SECONDS)
                    if time.monotonic() > deadline or is_refusal(detail):
                        break
                except BaseException:  # After Ctrl-C, half a message may be on its way.
                    self.close()
                    raise
        indented = detail.replace("\n", "\n  ")
        kind = DisconnectedError if self._has_answered else UnreachableError
        raise kind(f"Cannot use {self._name}:\n  {indented}\n  {self._advice(detail)}".rstrip())

    def close(self) -> None:
        shell, self._shell = self._shell, None
        if shell:
            shell.close()

    def _ask(self, request: bytes) -> bytes:
        return self.use(lambda shell: shell.exchange(rpc.frame(request)))


_connections: dict[Hashable, Connection] = {}
# A forked child must not use its parent's connections, nor close them.
_inherited: list[Connection] = []


def shared(key: Hashable, name: str, shell: OpenShell, home: str, advice: Advice) -> Connection:
    known = _connections.get(key)
    return known or _connections.setdefault(key, Connection(name, shell, home, advice))


@atexit.register
def _close_all() -> None:
    for connection in list(_connections.values()):
        connection.close()


def _after_fork() -> None:
    _inherited.extend(_connections.values())
    _connections.clear()


os.register_at_fork(after_in_child=_after_fork)
