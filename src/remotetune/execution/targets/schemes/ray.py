"""The `ray://` target, through the Jobs API."""

import collections
import contextlib
import json
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import cast

from remotetune.accelerators import Accelerator, Kind
from remotetune.errors import DisconnectedError, TargetError
from remotetune.execution.host.agent.main import Agent
from remotetune.execution.host.supervisor.allocators.ray import Request
from remotetune.execution.host.system.hardware import gpu_families
from remotetune.execution.jobs import secret_split
from remotetune.execution.jobs.failures import Failure
from remotetune.execution.jobs.protocol import EnvVars, JobState, JobStatus, Spec
from remotetune.execution.jobs.warning import warn
from remotetune.execution.targets import connection
from remotetune.execution.targets.base import CPU_ONLY, Placement
from remotetune.execution.targets.hosted import QUEUED_AT_ONCE, HostedTarget, lacking
from remotetune.execution.targets.ray_api import HEAD, Mailbox, RayApi
from remotetune.execution.targets.url import TargetUrl, malformed
from remotetune.execution.transport import rpc

_FORM = "ray://host:port[?cpus=N&tls=1&home=FOLDER]"
_TYPE = "accelerator_type:"
# Ray's own way to ask for a type of node without using the node up.
_FRACTION = 0.001
_RAY_TPU_NAMES = {"v5e": "v5litepod", "7x": "v7x"}


@dataclass(frozen=True)
class _Nodes:
    """A live node, or with no address a group that the autoscaler can add to."""

    address: str | None
    # sys.maxsize for a group that has no limit.
    count: int
    resources: dict[str, float]

    @property
    def types(self) -> set[str]:
        return {name for name in self.resources if name.startswith(_TYPE)}


class RayTarget(HostedTarget):
    poll_seconds = 0.25

    def __init__(self, url: str) -> None:
        address = TargetUrl.parse(url, form=_FORM, options=["cpus", "tls", "home"])
        machine = re.fullmatch(r"([\w.-]+|\[[\w:.]+\])(:\d{1,5})?", address.machines)
        cpus = address.options.get("cpus", "1")
        if not machine or not cpus.isdecimal():
            raise malformed(url, _FORM)
        tls = address.options.get("tls", "0").lower() not in ("0", "false", "no")
        port = machine[2] or ("" if tls else ":8265")
        self.name = url
        self._api = RayApi(f"http{'s' * tls}://{machine[1]}{port}/{address.path}".rstrip("/"))
        self._cpus = int(cpus)
        self._home = address.options.get("home", "")
        self._asked_ray = time.monotonic()

    @property
    def _head(self) -> Agent:
        return self._connection(HEAD).agent

    def hosts(self) -> Mapping[str, Agent]:
        workers = [g.address for g in self._capacity() if g.address and HEAD not in g.resources]
        agents = {node: self._connection(f"node:{node}").agent for node in workers}
        return {"head": self._head} | agents

    def place(self, wanted: Accelerator | None, hosts: int | None, spot: bool = False) -> Placement:
        hosts, groups, able = hosts or 1, self._capacity(), 0
        base = {"CPU": float(self._cpus)}
        for bundle in _choices(wanted, groups):
            if (able := _nodes_with(base | bundle, groups)) >= hosts:
                break
        else:
            if wanted and wanted.kind != "cpu":
                needs = f"  It needs {hosts} such node(s)."
                raise lacking(wanted, "the Ray cluster", _describe(groups), needs)
            raise TargetError(
                f"The job asks for {hosts} node(s) with {self._cpus} CPU(s) each, and the Ray "
                f"cluster has {able}.\n  Ask for fewer, or add nodes."
            )
        if wanted and bundle and not any(name.startswith(_TYPE) for name in bundle):
            chip = wanted.kind.upper()
            warn(f"The Ray cluster does not say which {chip}s it has, so the job takes any.")
        request = Request(base | bundle, _slice_head(wanted), self._home)
        if not bundle:
            return Placement("cpu", hosts, QUEUED_AT_ONCE, imposed=CPU_ONLY, request=request)
        kind: Kind = "gpu" if "GPU" in bundle else "tpu"
        return Placement(kind, hosts, QUEUED_AT_ONCE, request=request)

    def state(self, location: str) -> JobState:
        state = super().state(location)
        # Until its supervisor runs, only Ray knows whether it ever will.
        unstarted = state == JobState(JobStatus.QUEUED)
        if unstarted and not 0 < time.monotonic() - self._asked_ray < 2:
            with self._reaching():
                job = self._api.job(_job_name(location))
            self._asked_ray = time.monotonic()
            if job.has_ended:
                detail = job.message or "Ray no longer knows it."
                return self._head.give_up(
                    location, Failure("lost", f"Ray did not run it: {detail}")
                )
        return state

    def _hand_over(self, location: str, env_vars: EnvVars) -> bool:
        """Ray stores each request for a moment, so none may hold the environment variables."""
        pad, encrypted = secret_split.split(env_vars)
        self._head.leave_pad(location, pad)
        return self._head.hand_over(location, encrypted)

    def _launch(self, location: str, spec: Spec, placement: Placement, env_vars: EnvVars) -> None:
        python = self._head.call(os.getenv, "REMOTETUNE_RAY_PYTHON")  # The bridge sets it.
        arguments = (str(python), json.dumps(vars(placement.request)))
        words, env = self._entrypoint(location, env_vars, Request.__module__, *arguments)
        command = f"exec {shlex.join(words)}"
        with self._reaching():
            self._api.submit(_job_name(location), command, HEAD, {"env_vars": env})

    def _capacity(self) -> list[_Nodes]:
        def ask(request: bytes) -> bytes:
            return self._connection(HEAD).use(lambda shell: cast(Mailbox, shell).ask(request))

        return [_Nodes(*group) for group in rpc.proxy(ask).capacity()]

    def _connection(self, node: str) -> connection.Connection:
        key, mailbox = (self._api.url, node, self._home), lambda: Mailbox(self._api, node)
        return connection.shared(key, self.name, mailbox, self._home, _advice)

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except rpc.Dropped as error:
            message = f"Cannot use {self.name}: {error}\n  {_advice(str(error))}"
            raise DisconnectedError(message) from None


def _job_name(location: str) -> str:
    return f"remotetune-{os.path.basename(location)}"


def _choices(accelerator: Accelerator | None, groups: list[_Nodes]) -> list[dict[str, float]]:
    """The resources beside the CPU that would do for one host, best first."""
    if accelerator is None:
        tpus = sorted({group.resources.get("TPU", 0) for group in groups} - {0})
        return [{"GPU": 1}, *({"TPU": chips} for chips in tpus), {}]
    if accelerator.kind == "cpu":
        return [{}]
    family = _RAY_TPU_NAMES.get(accelerator.family, accelerator.family)
    chips = {accelerator.kind.upper(): float(accelerator.chips_per_host)}
    offering = [group for group in groups if group.resources.keys() & chips.keys()]
    types = {name for group in offering for name in group.types}
    matching = sorted(name for name in types if family in gpu_families(name.removeprefix(_TYPE)))
    # Ray detects a GPU's model and not its memory, so it calls an A100 of either size A100.
    if (model := family.removesuffix("-80gb")) != family:
        matching += [name for name in types if name.removeprefix(_TYPE).lower() == model]
    # An autoscaler's group may leave the type to be detected when its node starts. It then starts
    # none for a request that names the type. Going without is safe only if no other type is known.
    untyped = [chips] if len(matching) == len(types) else []
    return [*(chips | {name: _FRACTION} for name in matching), *untyped]


def _nodes_with(bundle: Mapping[str, float], groups: list[_Nodes]) -> int:
    able = (g for g in groups if all(g.resources.get(name, 0) >= n for name, n in bundle.items()))
    return sum(group.count for group in able)


def _slice_head(accelerator: Accelerator | None) -> str | None:
    if not accelerator or accelerator.hosts == 1:
        return None
    family = _RAY_TPU_NAMES.get(accelerator.family, accelerator.family)
    return f"TPU-{family}-{accelerator.name.rpartition('-')[2]}-head"


def _describe(groups: list[_Nodes]) -> str:
    kinds = collections.Counter[str]()
    for group in groups:
        has = group.resources
        if chips := [f"{name}={has[name]:g}" for name in ("GPU", "TPU") if has.get(name)]:
            types = sorted(name.removeprefix(_TYPE) for name in group.types)
            kinds[" ".join([*chips, *types])] += group.count
    return "; ".join(
        f"{count if count < sys.maxsize else 'any number of'} node(s) with {kind}"
        for kind, count in kinds.items()
    )


def _advice(detail: str) -> str:
    if detail.startswith(("HTTP 401", "HTTP 403")):
        return "Put the cluster's token in RAY_AUTH_TOKEN or ~/.ray/auth_token."
    if "SSL" in detail:
        return "For a cluster without HTTPS, leave tls out. SSL_CERT_FILE names a private CA."
    return "The address is the dashboard's, usually on port 8265, and not Ray Client's on 10001."


make = RayTarget
