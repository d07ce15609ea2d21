"""Fails a job whose framework cannot use its accelerator. Left alone, it would take the CPU."""

import functools
import os
import pkgutil
import platform
import sys
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType

from remotetune.execution.host.system.hardware import find_chips
from remotetune.execution.host.system.import_hooks import when_imported
from remotetune.execution.jobs.protocol import Spec

# Set on the hosts of a cluster whose chips are only declared, as a test's are.
STAND_INS = "REMOTETUNE_CHIPS_ARE_STAND_INS"
_ON_THE_CPU = "To run on the CPU, pass accelerator='cpu'."


class Unusable(BaseException):
    """No Exception, so that code which tries a device and falls back cannot hide it."""


def prepare(spec: Spec) -> None:
    """For each call. JAX is told by an environment variable, which child processes get too."""
    if spec.needs == "cpu":
        return
    if os.environ.get(STAND_INS):
        os.environ["JAX_PLATFORMS"] = "cpu"
        return
    if not os.environ.get("JAX_PLATFORMS"):
        gpu = "rocm" if any("rocm" in name for name in _jax_plugins()) else "cuda"
        # JAX needs the CPU too, for callbacks. A platform that is named has to start.
        os.environ["JAX_PLATFORMS"] = f"{'tpu' if spec.needs == 'tpu' else gpu},cpu"
    _watch(spec.needs, spec.family)


@functools.cache
def _watch(kind: str, family: str) -> None:
    """Once, since the calls of a warm worker have the same accelerator."""
    _check_size(family)
    when_imported("torch", _torch_on_a_gpu if kind == "gpu" else _torch_on_a_tpu)
    when_imported("jax._src.xla_bridge", functools.partial(_jax, kind))


def _check_size(family: str) -> None:
    """Ray and Slurm may know both sizes of the A100 by one name."""
    if family.endswith("-80gb"):
        for chip in find_chips():
            if family.removesuffix("-80gb") in chip.families and family not in chip.families:
                raise Unusable(
                    f"asked for {family}, and was given {chip.name} on {platform.node()}.\n"
                    f"  Use nodes that have the larger one, or ask for {family[:-5]}."
                )


def _torch_on_a_gpu(torch: ModuleType) -> None:
    """Asking now would start CUDA, which the function may yet configure, or fork before."""
    has_jax = bool(_jax_plugins())  # Then torch may be there only to read the data.
    is_cpu_build = not (torch.version.cuda or torch.version.hip)
    cause, remedy = (
        (f"torch {torch.__version__} is built for the CPU alone", "Install a CUDA build of torch")
        if is_cpu_build
        else (
            f"torch {torch.__version__} cannot start it",
            "Check CUDA_VISIBLE_DEVICES, and the driver with nvidia-smi. For a driver older than "
            "this build needs, pass env={'UV_TORCH_BACKEND': 'cu126'} or install such a build",
        )
    )
    failure = f"has a GPU on {platform.node()}, and {cause}.\n  {remedy}. {_ON_THE_CPU}"
    if is_cpu_build and not has_jax:
        raise Unusable(failure)
    ask, pid = torch.cuda.is_available, os.getpid()
    if has_jax:
        _forbid_training(torch, failure, unless=ask)

    @functools.wraps(ask)
    def is_available() -> bool:
        is_excused = os.getpid() != pid or (has_jax and "jax" in sys.modules)
        if not (answer := ask()) and not is_excused:
            raise Unusable(failure)
        return bool(answer)

    torch.cuda.is_available = is_available


def _torch_on_a_tpu(torch: ModuleType) -> None:
    failure = (
        f"has a TPU on {platform.node()}, which torch cannot use.\n"
        f"  Train with JAX, or add torch_xla to the requirements and import it. {_ON_THE_CPU}"
    )
    if not any(map(find_spec, ("libtpu", "torch_xla"))):
        raise Unusable(failure)
    _forbid_training(torch, failure, unless=lambda: "torch_xla" in sys.modules)


def _forbid_training(torch: ModuleType, failure: str, unless: Callable[[], bool]) -> None:
    """Beside JAX, torch may read the data on the CPU."""
    real = torch.autograd.backward

    @functools.wraps(real)
    def backward(*args: object, **kwargs: object) -> object:
        if not unless():
            raise Unusable(failure)
        torch.autograd.backward = real
        return real(*args, **kwargs)

    torch.autograd.backward = backward


def _jax(kind: str, bridge: ModuleType) -> None:
    """JAX passes over `cuda` where it sees no device file, and advises the CPU for other faults."""
    start, asked = bridge.backends, os.environ["JAX_PLATFORMS"]

    @functools.wraps(start)
    def backends() -> object:
        try:
            started = start()
            problem = "it sees none" if started.keys() == {"cpu"} and asked != "cpu" else ""
        except RuntimeError as error:
            problem = str(error).partition(" (set JAX_PLATFORMS")[0].rstrip(".")
        if problem:
            extra = "jax[tpu]" if kind == "tpu" else "jax[cuda12] or jax[cuda13]"
            raise Unusable(
                f"has a {kind.upper()} on {platform.node()}, and JAX cannot use it: {problem}.\n"
                f"  Install {extra}, and check the driver. {_ON_THE_CPU}"
            )
        return started

    vars(bridge)["backends"] = backends


def _jax_plugins() -> list[str]:
    spec = find_spec("jax_plugins")
    places = spec.submodule_search_locations if spec else None
    return [found.name for found in pkgutil.iter_modules(places or [])]
