"""The accelerator catalogue: what a name means in chips, hosts and memory."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from remotetune.errors import ConfigError, suggestion

GIB = 2**30

Kind = Literal["cpu", "gpu", "tpu"]


@dataclass(frozen=True)
class Accelerator:
    """One entry of the catalogue. `chips` counts all hosts; `memory_bytes` is per chip."""

    name: str
    kind: Kind
    family: str
    chips: int
    hosts: int
    memory_bytes: int | None
    topology: str | None = None
    # As a framework shows them. They share the chip's memory equally.
    devices_per_chip: int = 1

    @property
    def chips_per_host(self) -> int:
        return self.chips // self.hosts

    @property
    def devices_per_host(self) -> int:
        return self.chips_per_host * self.devices_per_chip


@dataclass(frozen=True)
class _TpuFamily:
    gib: int
    # Google's names count TensorCores, and these chips have one or two.
    cores_per_chip: int
    topologies: str
    largest_single_host: int = 4
    # v4 and v5p join their two cores into one device.
    devices_per_chip: int = 1


_CUBES = "2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8 8x8x8 8x8x16 8x16x16"
_SQUARES = "1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16"
_TPUS = {
    "v2": _TpuFamily(16, 2, "2x2 4x4 8x8 8x16 16x16", devices_per_chip=2),
    "v3": _TpuFamily(32, 2, "2x2 4x4 4x8 8x8 8x16 16x16 16x32 32x32", devices_per_chip=2),
    "v4": _TpuFamily(32, 2, _CUBES),
    "v5e": _TpuFamily(16, 1, _SQUARES, largest_single_host=8),
    "v5p": _TpuFamily(95, 2, _CUBES),
    "v6e": _TpuFamily(32, 1, _SQUARES, largest_single_host=8),
    "7x": _TpuFamily(192, 2, _CUBES, devices_per_chip=2),
}
_TPU_ALIASES = {"v5litepod": "v5e", "v7x": "7x"}
_GPU_GIB = {
    "p4": 8,
    "p100": 16,
    "t4": 16,
    "v100": 16,
    "l4": 24,
    "a10g": 24,
    "l40s": 48,
    "a100": 40,
    "a100-80gb": 80,
    "h100": 80,
    "h200": 141,
    "b200": 180,
}
_GPU_ALIASES = {"a100-40gb": "a100", "h100-80gb": "h100", "h200-141gb": "h200"}
_MAX_GPUS_PER_HOST = 16
# What Kinetic gives for a name that has only a kind, and perhaps a number of chips.
_BY_COUNT = {
    "gpu": "l4",
    **{f"gpu-{count}": f"h100x{count}" for count in (1, 2, 4, 8)},
    "gpu-16": "a100-80gbx16",
    "tpu": "v5e-4",
    **{f"tpu-{count}": f"v5e-{count}" for count in (1, 4, 64, 128, 256)},
    **{f"tpu-{count}": f"v6e-{count}" for count in (8, 16)},
    "tpu-32": "v5p-64",
}

CPU = Accelerator("cpu", "cpu", "cpu", chips=1, hosts=1, memory_bytes=None)


def catalogue() -> list[Accelerator]:
    """The CPU, every TPU slice, and one of each GPU."""
    slices = [entry for family in _TPUS for entry in _slices(family)]
    return [CPU, *slices, *(_gpus(family, 1) for family in _GPU_GIB)]


def lookup(name: str) -> Accelerator:
    """Resolve a name such as `tpu-v5litepod`, `v4-8`, `tpu-v5p-2x2x2`, `h100` or `a100x4`."""
    text = name.strip().lower().replace(":", "-")
    text = _BY_COUNT.get(text, text)
    if re.fullmatch(r"cpu(-\d+)?", text):
        return CPU
    if tpu := re.fullmatch(r"(?:tpu-?)?(\w+?)(?:-([\dx]+))?", text):
        family = _TPU_ALIASES.get(tpu[1], tpu[1])
        if family in _TPUS:
            return _slice(family, tpu[2])
    if gpu := re.fullmatch(r"(?:gpu-)?(?:nvidia-(?:tesla-)?)?(.+?)(?:x(\d+))?", text):
        family = _GPU_ALIASES.get(gpu[1], gpu[1])
        if family in _GPU_GIB:
            return _gpus(family, int(gpu[2] or 1))
    known = ["tpu-v5litepod", *(entry.name for entry in catalogue())]
    raise ConfigError(
        f"There is no accelerator named {name!r}.{suggestion(text, known)}\n"
        "  `remotetune accelerators` lists them."
    )


def _slices(family: str) -> list[Accelerator]:
    spec = _TPUS[family]
    prefix = "tpu7x" if family == "7x" else f"tpu-{family}"
    entries = []
    for topology in spec.topologies.split():
        chips = math.prod(map(int, topology.split("x")))
        hosts = 1 if chips <= spec.largest_single_host else chips // 4
        name = f"{prefix}-{chips * spec.cores_per_chip}"
        memory, devices = spec.gib * GIB, spec.devices_per_chip
        entries.append(Accelerator(name, "tpu", family, chips, hosts, memory, topology, devices))
    return entries


def _slice(family: str, size: str | None) -> Accelerator:
    entries = _slices(family)
    for entry in entries:
        is_default = size is None and entry.chips == 4
        if is_default or size in (entry.topology, entry.name.rpartition("-")[2]):
            return entry
    raise ConfigError(
        f"TPU {family} has no slice of size {size}.\n"
        f"  Choose from: {', '.join(entry.name for entry in entries)}"
    )


def _gpus(family: str, count: int) -> Accelerator:
    if not 1 <= count <= _MAX_GPUS_PER_HOST:
        raise ConfigError(
            f"A host holds 1 to {_MAX_GPUS_PER_HOST} GPUs, not {count}.\n"
            f"  For more, give the count per host and the hosts: accelerator='{family}x8', hosts=4"
        )
    name = family if count == 1 else f"{family}x{count}"
    return Accelerator(name, "gpu", family, count, 1, _GPU_GIB[family] * GIB)
