"""Machines with no scheduler, each reached by a command that opens a shell."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from remotetune.accelerators import Accelerator
from remotetune.errors import TargetError
from remotetune.execution.host.agent.main import Agent
from remotetune.execution.jobs.protocol import Claim, EnvVars, Spec
from remotetune.execution.targets import connection
from remotetune.execution.targets.base import CPU_ONLY, Placement
from remotetune.execution.targets.connection import Advice
from remotetune.execution.targets.hosted import TRY_SIMULATE, HostedTarget, matching_chips
from remotetune.execution.transport import rpc


class ShellTarget(HostedTarget):
    """A target whose hosts are each reached by a command that opens a shell.

    Args:
        name: The URL that this target was made from. `attach` makes it again from that.
        shells: For each host, a command that runs `sh` there and passes standard input and output
            through unchanged, such as `["docker", "exec", "-i", "trainer", "sh"]`. Several hosts
            run each job together.
        home: The folder for remotetune's files on the hosts, if not the default.
    """

    def __init__(self, name: str, shells: Mapping[str, Sequence[str]], *, home: str = "") -> None:
        if not shells:
            raise TargetError(f"The target {name} has no host.\n  Give ShellTarget their shells.")
        self.name = name
        self._shells = {host: tuple(command) for host, command in shells.items()}
        self._home = home

    @property
    def _head(self) -> Agent:
        return self._agent(next(iter(self._shells)))

    def hosts(self) -> Mapping[str, Agent]:
        return {host: self._agent(host) for host in self._shells}

    def place(self, wanted: Accelerator | None, hosts: int | None, spot: bool = False) -> Placement:
        count = hosts or len(self._shells)
        if count > len(self._shells):
            raise TargetError(
                f"The job asks for {count} hosts, and {self.name} names {len(self._shells)}.\n"
                f"  List them all in the target, with commas between.\n{TRY_SIMULATE}"
            )
        facts = {host: self._agent(host).facts() for host in list(self._shells)[:count]}
        cores = min(fact.cores for fact in facts.values())
        if wanted and wanted.kind == "cpu":
            return Placement("cpu", count, cores, imposed=CPU_ONLY)
        if wanted:
            each = wanted.chips_per_host
            found = [matching_chips(fact.chips, wanted, host) for host, fact in facts.items()]
            # A TPU host runs one process, whatever it uses.
            claim = Claim(wanted.family, each if wanted.kind == "gpu" else None)
            at_once = min(map(len, found)) // each if claim.count else 1
            return Placement(wanted.kind, count, at_once, claim=claim)
        kinds = {host: fact.chips[0].kind if fact.chips else "cpu" for host, fact in facts.items()}
        if len(set(kinds.values())) > 1:
            listed = ", ".join(f"{host} has a {kind.upper()}" for host, kind in kinds.items())
            raise TargetError(
                f"The hosts of a job have to be alike, and {listed}.\n"
                "  Name other hosts, or pass accelerator='cpu'."
            )
        [kind] = set(kinds.values())
        if kind == "cpu":
            return Placement(kind, count, cores)
        return Placement(kind, count, 1, claim=Claim())

    def checks(self) -> Iterator[tuple[str, Callable[[], str]]]:
        for host in self._shells:
            yield f"{host}: logout", functools.partial(self._check_logout, host)
        for host in list(self._shells)[1:]:
            yield f"{host}: multi-host", functools.partial(self._check_joining, host)

    def _check_logout(self, host: str) -> str:
        has_scope = bool(self._agent(host).scope_prefix())
        return "jobs outlast it in a systemd scope" if has_scope else "no sign that it ends jobs"

    def _check_joining(self, host: str) -> str:
        trial = os.urandom(8).hex()
        try:
            self._agent(host).join(self._head.listen(trial), b"", None)
        finally:
            self._head.stop_listening(trial)
        return "reaches the first host"

    def _launch(self, location: str, spec: Spec, placement: Placement, env_vars: EnvVars) -> None:
        keys = {host: os.urandom(32) for host in list(self._shells)[1 : spec.hosts]}
        addresses = self._head.listen(location) if keys else []
        for host, key in keys.items():
            self._agent(host).join(addresses, key, env_vars)
        self._head.launch(location, env_vars, list(keys.values()))

    def _agent(self, host: str) -> Agent:
        return shell_agent(host, self._shells[host], self._home, self._advice)

    def _advice(self, detail: str) -> str:
        return ""


def shell_agent(
    host: str, command: Sequence[str], home: str, advice: Advice, env: dict[str, str] | None = None
) -> Agent:
    key = (tuple(command), home, frozenset((env or {}).items()))
    return connection.shared(key, host, lambda: rpc.Pipes(command, env), home, advice).agent
