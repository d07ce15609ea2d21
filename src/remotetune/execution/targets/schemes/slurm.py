"""The `slurm://` target: sbatch on a login node, which is this machine or is reached by SSH."""

import collections
import math
import re
import sys
from collections.abc import Callable, Iterator

from remotetune.accelerators import Accelerator, catalogue
from remotetune.errors import TargetError, UnreachableError, suggestion
from remotetune.execution.host.agent.main import Agent
from remotetune.execution.host.node.torch_builds import GPUS_ELSEWHERE
from remotetune.execution.host.system.hardware import gpu_families
from remotetune.execution.host.system.slurm_commands import SPARE_SECONDS, run
from remotetune.execution.jobs.protocol import EnvVars, Spec
from remotetune.execution.jobs.warning import warn
from remotetune.execution.packaging.env_vars import machine_settings
from remotetune.execution.targets.base import CPU_ONLY, Placement
from remotetune.execution.targets.hosted import QUEUED_AT_ONCE, HostedTarget, lacking
from remotetune.execution.targets.schemes.ssh import ssh_advice, ssh_command
from remotetune.execution.targets.shell import shell_agent
from remotetune.execution.targets.slurm_resources import Nodes, best_offers
from remotetune.execution.targets.url import TargetUrl, malformed
from remotetune.home import home

_FORM = "slurm://[user@login][/partition][?account=NAME&qos=NAME&time=HH:MM:SS]"
# The options of sbatch that a job's shape and its supervisor depend on.
_OURS = {
    *("nodes", "ntasks", "ntasks-per-node", "array", "partition", "clusters", "job-name"),
    *("chdir", "output", "error", "input", "open-mode", "export", "export-file", "get-user-env"),
    *("requeue", "no-requeue", "wrap", "wait", "parsable", "test-only"),
}
_LOGIN_SETTINGS = "SLURM_CONF* SLURM_JWT SBATCH_* MODULE* LMOD_*"


class SlurmTarget(HostedTarget):
    poll_seconds = 0.2

    def __init__(self, url: str) -> None:
        address = TargetUrl.parse(url, form=_FORM)
        self.name = url
        self._login = address.machines
        self._ssh = ssh_command(self._login, url, _FORM) if self._login else None
        self._partition = address.path
        self._options = {name.replace("_", "-"): value for name, value in address.options.items()}
        self._home = self._options.pop("home", "")
        for name in self._options:
            if not re.fullmatch(r"[a-z][a-z-]*", name):
                raise malformed(url, _FORM)
            if name in _OURS:
                raise TargetError(
                    f"{url} sets {name}, which remotetune sets itself.\n"
                    f"  Give the number of nodes as hosts=, and write the target as {_FORM}"
                )

    @property
    def _head(self) -> Agent:
        if self._ssh:
            return shell_agent(self._login, self._ssh, self._home, ssh_advice)
        # sbatch hands its environment to the job, which is to see only what was captured.
        own = {"REMOTETUNE_PYTHON": sys.executable, "REMOTETUNE_HOME": str(home())}
        env = machine_settings(_LOGIN_SETTINGS) | own
        return shell_agent("this login node", ["sh"], self._home, lambda detail: "", env)

    def place(self, wanted: Accelerator | None, hosts: int | None, spot: bool = False) -> Placement:
        hosts = hosts or 1
        everywhere = self._nodes()
        where, nodes = self._chosen(everywhere)
        if hosts > (total := sum(group.count for group in nodes)):
            raise TargetError(
                f"The job asks for {hosts} hosts, and {where} has {total}.\n  Pass fewer hosts."
            )
        if wanted and wanted.kind == "cpu":
            gpus: dict[str, str] | None = {}
        elif self._names_gpus() and not (wanted and wanted.kind == "tpu"):
            gpus = {"gres": ""}
        elif wanted is None:  # Without a GPU on every node, asking for one could mean a wait.
            gpus = {"gres": "gpu:1"} if all(group.gpus for group in nodes) else {}
            if not gpus and any(group.gpus for group in nodes):
                warn(
                    f"Only some nodes of {where} have GPUs, so the job takes none. Name the "
                    "accelerator, or pass accelerator='cpu'."
                )
        elif (gpus := _gpu_options(wanted, hosts, nodes)) is None:
            has = {f"{kind or 'gpu'}:{n}" for group in nodes for kind, n in group.gpus.items()}
            elsewhere = {
                f"  The partition {group.partition} has it: add /{group.partition} to the target."
                for group in everywhere
                if group not in nodes and _gpu_options(wanted, hosts, [group])
            }
            raise lacking(wanted, where, ", ".join(sorted(has)), *sorted(elsewhere))
        elif "constraint" not in gpus and gpus["gres"].count(":") == 1:
            warn(f"Slurm does not say which GPUs {where} has, so the job takes any.")
        shape = {"nodes": str(hosts), "ntasks-per-node": "1", "partition": self._partition}
        ours = {name: value for name, value in (shape | (gpus or {})).items() if value}
        self._sbatch_options(ours, timeout=None)
        if not gpus:
            return Placement("cpu", hosts, QUEUED_AT_ONCE, imposed=CPU_ONLY, request=ours)
        kind, each = _gpus_asked(ours | self._options if self._names_gpus() else ours, hosts)
        able = [group for group in nodes if group.has(kind, each, ours.get("constraint"))]
        names = {name for group in able for name in ([kind] if kind else group.gpu_names)}
        defaults = {GPUS_ELSEWHERE: ",".join(sorted(names))}
        request = ours | self._share(ours, each, able)
        return Placement("gpu", hosts, QUEUED_AT_ONCE, defaults, request=request)

    def check_keep_warm(self, retries: int) -> None:
        if retries:
            raise TargetError(
                "On Slurm, keep_warm does not go with retries: Slurm would requeue the "
                "allocation's first job, and not the one that it had come to run.\n"
                "  Leave one of the two out."
            )

    def checks(self) -> Iterator[tuple[str, Callable[[], str]]]:
        yield "Slurm", lambda: self._ask_slurm("scontrol", "ping").strip()

    def _launch(self, location: str, spec: Spec, placement: Placement, env_vars: EnvVars) -> None:
        seconds = spec.timeout and spec.timeout + spec.keep_warm
        self._head.submit(location, env_vars, self._sbatch_options(placement.request, seconds))

    def _ask_slurm(self, *command: str, script: str = "") -> str:
        return self._head.call(run, *command, script=script)

    def _names_gpus(self) -> bool:
        """Whether the target's own options ask for the GPUs."""
        as_gres = re.search(r"(^|,)(gres[:/])?gpu\b", self._options.get("gres", ""))
        return bool(as_gres) or any(name.startswith("gpus") for name in self._options)

    def _share(self, request: dict[str, str], gpus: int, nodes: list[Nodes]) -> dict[str, str]:
        """The largest share of a node for these GPUs that Slurm would take."""
        if not nodes:
            return {}
        offers = best_offers(gpus, nodes, self._options, self._ask_slurm)
        for offer in offers:
            try:
                self._sbatch_options(request | offer, timeout=None)
            except UnreachableError:
                raise
            except TargetError:
                continue
            return offer
        if offers:
            asked = " and ".join(f"{name}={value}" for name, value in offers[-1].items())
            warn(
                f"Slurm refuses even {asked}, so the job gets the cluster's defaults. To choose, "
                "put cpus-per-task and mem in the target."
            )
        return {}

    def _sbatch_options(self, request: dict[str, str], timeout: float | None) -> list[str]:
        """Slurm is asked now whether it would take them, and not after the install."""
        limit = {"time": str(math.ceil((timeout + SPARE_SECONDS) / 60))} if timeout else {}
        chosen = request | limit | self._options
        for name, joint in (("gres", ","), ("constraint", "&")):  # These add to ours.
            ours, theirs = request.get(name), self._options.get(name)
            if ours and theirs:
                either = "|" in theirs and not theirs.startswith("[")
                chosen[name] = joint.join([ours, f"({theirs})" if either else theirs])
        options = [f"--{name}={value}" if value else f"--{name}" for name, value in chosen.items()]
        try:
            self._ask_slurm("sbatch", "--test-only", *options, script="#!/bin/sh\n")
        except UnreachableError:
            raise
        except TargetError as error:
            # Slurm queues a job for a partition or nodes that are down for now.
            if not re.search(r"not available \(|Immediate execution impossible", str(error)):
                raise TargetError(
                    f"sbatch {' '.join(options)} is refused. {error}\n"
                    f"  Options go in the target: {_FORM}"
                ) from None
        return options

    def _nodes(self) -> list[Nodes]:
        options = ("--noheader", "--all", "--exact", "--format=%P|%D|%G|%f|%c|%m")
        groups = []
        for row in self._ask_slurm("sinfo", *options).splitlines():
            name, count, gres, features, cpus, megabytes = row.split("|")
            listed = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)", gres)
            gpus = {kind: int(number) for kind, number in listed}
            hardware = gpus, features.replace("(null)", "").split(","), int(cpus), int(megabytes)
            groups.append(Nodes(name.rstrip("*"), name.endswith("*"), int(count), *hardware))
        return groups

    def _chosen(self, groups: list[Nodes]) -> tuple[str, list[Nodes]]:
        known = list(dict.fromkeys(group.partition for group in groups))
        default = [group.partition for group in groups if group.is_default]
        names = self._partition.split(",") if self._partition else default[:1] or known
        for name in names:
            if name not in known:
                raise TargetError(
                    f"The cluster has no partition {name!r}.{suggestion(name, known)}\n"
                    f"  Choose from: {', '.join(known)}"
                )
        return f"the partition {','.join(names)}", [g for g in groups if g.partition in names]


def _gpu_options(wanted: Accelerator, hosts: int, nodes: list[Nodes]) -> dict[str, str] | None:
    """Clusters name a GPU's model in its GRES type, or in a feature of its node, or nowhere."""
    each, offers = wanted.chips_per_host, collections.Counter[tuple[str, str]]()
    for group in nodes:
        feature = next((f for f in group.features if wanted.family in gpu_families(f)), "")
        names_another = not feature and any(map(_names_a_gpu, group.features))
        for kind, number in group.gpus.items():
            is_slice = re.search(r"\dg\.\d+gb", kind)  # A MIG instance, and not the whole GPU.
            if number >= each and wanted.kind == "gpu" and not is_slice:
                if wanted.family in gpu_families(kind):
                    offers[f"gpu:{kind}:{each}", ""] += group.count
                elif feature or not (kind or names_another):
                    offers[f"gpu:{each}", feature] += group.count
    for (gres, feature), count in offers.most_common(1):
        if count >= hosts:
            return {"gres": gres, "constraint": feature} if feature else {"gres": gres}
    return None


def _gpus_asked(options: dict[str, str], hosts: int) -> tuple[str, int]:
    """The GRES type, if one is named, and the number on each node."""
    gres = re.search(r"(?:^|,)(?:gres[:/])?gpu\b([^,]*)", options.get("gres", ""))
    each = options.get("gpus-per-node") or options.get("gpus-per-task") or (gres and gres[1])
    parts = (each or options.get("gpus", "")).partition(",")[0].strip(":").split(":")
    count = int(parts.pop()) if parts[-1].isdecimal() else 1
    return "".join(parts), max(1, count if each else count // hosts)


def _names_a_gpu(feature: str) -> bool:
    return any(gpu.family in gpu_families(feature) for gpu in catalogue() if gpu.kind == "gpu")


make = SlurmTarget
