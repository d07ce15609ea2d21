"""Finds this machine's accelerators without loading a framework."""

import functools
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from remotetune.accelerators import Kind

PCI_DEVICES = Path("/sys/bus/pci/devices")

_GOOGLE = "0x1ae0"
_TPU_FAMILIES = {
    "0x0027": ("v2", "v3"),
    "0x005e": ("v4",),
    "0x0062": ("v5p",),
    "0x0063": ("v5e",),
    "0x006f": ("v6e",),
    "0x0076": ("7x",),
}


@dataclass(frozen=True)
class Chip:
    id: str
    name: str
    kind: Kind
    families: tuple[str, ...]


def find_chips(visible: str | None = None) -> list[Chip]:
    """`visible` replaces this process's own CUDA_VISIBLE_DEVICES."""
    return _gpus(os.environ.get("CUDA_VISIBLE_DEVICES") if visible is None else visible) + _tpus()


def gpu_families(name: str) -> tuple[str, ...]:
    """The catalogue's names that a GPU may go by: "A100-SXM4-80GB" is a100 and a100-80gb."""
    words = re.split(r"[ _-]", name.lower())
    large = {"80gb", "80g"} & set(words)
    return (*words, *(f"{word}-80gb" for word in words if large))


def driver_version() -> int | None:
    """The major version of NVIDIA's driver."""
    found = re.match(r"(\d+)\.", _query("driver_version"))
    return int(found[1]) if found else None


def _query(fields: str) -> str:
    try:
        return _listing(program, fields) if (program := shutil.which("nvidia-smi")) else ""
    except (OSError, subprocess.SubprocessError):
        return ""


@functools.cache
def _listing(program: str, fields: str) -> str:
    """Asked once, since the driver can take longer to answer than a warm call takes in all."""
    query = [program, f"--query-gpu={fields}", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout


def _gpus(visible: str | None) -> list[Chip]:
    rows = re.findall(r"^(\d+), (\S+), (.+)$", _query("index,uuid,name"), re.MULTILINE)
    if visible is not None:
        allowed = [part.strip() for part in visible.split(",")]
        uuids = tuple(part for part in allowed if part.startswith("GPU-"))
        rows = [row for row in rows if row[0] in allowed or row[1].startswith(uuids)]
    return [Chip(uuid, name, "gpu", gpu_families(name)) for _, uuid, name in rows]


def _tpus() -> list[Chip]:
    chips = []
    for vendor in sorted(PCI_DEVICES.glob("*/vendor")):
        if vendor.read_text().strip() == _GOOGLE:
            families = _TPU_FAMILIES.get(vendor.with_name("device").read_text().strip())
            if families:
                name = f"TPU {'/'.join(families)}"
                chips.append(Chip(vendor.parent.name, name, "tpu", families))
    return chips
