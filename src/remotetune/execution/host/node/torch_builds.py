"""Chooses which build of torch a job's environment gets."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from remotetune.accelerators import Kind
from remotetune.execution.host.node.package_indexes import Indexes
from remotetune.execution.host.system import hardware

# From a target that installs on another machine than the job's: the names of the GPUs that the job
# may get. That machine's own GPUs and driver then mean nothing.
GPUS_ELSEWHERE = "REMOTETUNE_GPUS_ELSEWHERE"

_CUDA_13_DRIVER = 580
# uv's `auto` goes by the driver alone. Only cu126 has kernels for GPUs older than Turing, and it
# has none for Blackwell.
_OLD = re.compile(r"g?[pv]100s?|p4|p40|p[2456]000|m[46]0|gtx.*|10[5-8]0(ti)?|titan.*")
_BLACKWELL = re.compile(r"g?b[123]00|gb10|blackwell|(rtx)?50[5-9]0")


@dataclass(frozen=True)
class TorchBuild:
    # Tells it from the others in a shared home. A login node and a compute node agree on it.
    key: str
    # What to try first, in uv's words. None leaves it to the host's and the job's own settings.
    backend: str | None


def choose(kind: Kind, indexes: Indexes, environ: Mapping[str, str]) -> TorchBuild:
    if named := environ.get("UV_TORCH_BACKEND"):
        return TorchBuild("named_" + re.sub(r"\W", "_", named), None)
    backend, driver = _for_gpus(environ) if kind == "gpu" else ("cpu", None)
    has_cuda_13 = driver is not None and driver >= _CUDA_13_DRIVER
    # A mirror has only the usual build, which is for CUDA 13.
    usual_will_do = backend in ("cpu", "cu130") or (backend == "auto" and has_cuda_13)
    has_index = indexes.are_chosen or (indexes.are_mirrored and usual_will_do)
    key = f"auto{13 if has_cuda_13 else 12}" if backend == "auto" else backend
    return TorchBuild(key, None if has_index or sys.platform != "linux" else backend)


def _for_gpus(environ: Mapping[str, str]) -> tuple[str, int | None]:
    """The backend, and the driver's version if that is known."""
    if GPUS_ELSEWHERE in environ:
        names, driver = environ[GPUS_ELSEWHERE].split(","), None
    else:
        names = [chip.name for chip in hardware.find_chips(environ.get("CUDA_VISIBLE_DEVICES"))]
        driver = hardware.driver_version()
    words = {word for name in names for word in hardware.gpu_families(name)}
    if any(map(_OLD.fullmatch, words)):
        return "cu126", driver
    if driver:
        return "auto", driver
    # With no driver to go by, uv would take the CPU build. CUDA 12 runs on the newer drivers too.
    return "cu130" if any(map(_BLACKWELL.fullmatch, words)) else "cu126", None
