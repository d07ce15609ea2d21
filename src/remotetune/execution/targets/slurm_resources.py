"""The CPUs and memory that go with a job's GPUs. Unasked, Slurm gives a task one processor."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

# For each GPU. More would seldom be used, and could lengthen the wait.
_MAX_CPUS, _MAX_MEGABYTES = 8, 64 * 1024
# sinfo counts the memory that a node keeps for its system too.
_FOR_JOBS = 0.9
# The options and environment variables of sbatch, and the cluster's settings, that decide each.
_CPU_OPTIONS = {"cpus-per-task", "cpus-per-gpu", "mincpus", "exclusive"}
_MEMORY_OPTIONS = {"mem", "mem-per-cpu", "mem-per-gpu"}
_SETS_CPUS = r"SBATCH_(CPUS_PER_GPU|EXCLUSIVE)|DefCpuPerGPU|OverSubscribe=EXCLUSIVE|select/linear"
_SETS_MEMORY = r"SBATCH_MEM_PER_|DefMemPerGPU"
_VARIABLE_NAMES = r"env | sed -n 's/^\(SBATCH_[A-Z_]*\)=.*/\1/p'"


@dataclass(frozen=True)
class Nodes:
    """Identical nodes of one partition."""

    partition: str
    is_default: bool
    count: int
    # By GRES type, which is empty where the cluster gives none.
    gpus: dict[str, int]
    features: list[str]
    cpus: int
    megabytes: int

    @property
    def gpu_names(self) -> list[str]:
        """All that may name their model."""
        return list(filter(None, [*self.gpus, *self.features]))

    def has(self, kind: str, count: int, feature: str | None) -> bool:
        number = self.gpus.get(kind, 0) if kind else sum(self.gpus.values())
        return number >= count and feature in (None, *self.features)


def best_offers(
    gpus: int, nodes: Sequence[Nodes], options: Mapping[str, str], ask: Callable[..., str]
) -> list[dict[str, str]]:
    """Options for sbatch, the best first. Each fits on all of `nodes`, but a QOS may allow less."""
    partitions = sorted({node.partition for node in nodes})
    shown = [ask("scontrol", "--oneliner", "show", "partition", name) for name in partitions]
    config = ask("scontrol", "show", "config")
    settings = "\n".join([*shown, config, ask("sh", script=_VARIABLE_NAMES)])
    cpus = min(
        _MAX_CPUS * gpus,
        *(max(1, node.cpus * gpus // sum(node.gpus.values())) for node in nodes),
        *_numbers("MaxCPUsPerNode", settings),
    )
    if options.keys() & _CPU_OPTIONS or re.search(_SETS_CPUS, settings):
        cpus = 0
    megabytes = min(
        _MAX_MEGABYTES * gpus,
        *(int(_FOR_JOBS * node.megabytes * gpus / sum(node.gpus.values())) for node in nodes),
        *_numbers("MaxMemPerNode", settings),
        # Above this, Slurm would add CPUs.
        *(most * cpus for most in _numbers("MaxMemPerCPU", settings)),
    )
    if options.keys() & _MEMORY_OPTIONS or re.search(_SETS_MEMORY, settings):
        megabytes = 0

    def offer(cpus: int, megabytes: int) -> dict[str, str]:
        is_short = any(_gives_less(megabytes, cpus, each, config) for each in shown)
        chosen = {"cpus-per-task": str(cpus)} if cpus > 1 else {}
        return chosen | ({"mem": f"{megabytes}M"} if is_short else {})

    amounts = [(cpus, megabytes), (cpus // 2, megabytes // 2), (cpus // 4, megabytes // 4)]
    return [found for pair in amounts if (found := offer(*pair))]


def _gives_less(megabytes: int, cpus: int, partition: str, config: str) -> bool:
    """Than that, unasked. A cluster with no default gives a job all of a node's memory."""
    for text in (partition, config):
        if per_node := _numbers("DefMemPerNode", text):
            return per_node[0] < megabytes
        if per_cpu := _numbers("DefMemPerCPU", text):  # Whoever chose the CPUs chose this too.
            return 0 < per_cpu[0] * cpus < megabytes
    return False


def _numbers(name: str, text: str) -> list[int]:
    return [int(found) for found in re.findall(rf"\b{name} *= *([1-9]\d*)", text)]
