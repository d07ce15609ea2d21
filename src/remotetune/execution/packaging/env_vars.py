"""Chooses the environment variables that a worker sees."""

import functools
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase, translate

import uv

from remotetune.env_vars import user_env_vars
from remotetune.execution.jobs.options import Options
from remotetune.execution.jobs.protocol import EnvVars
from remotetune.execution.jobs.secrets import looks_secret
from remotetune.execution.jobs.warning import warn

# What describes this machine rather than the user's accounts or experiment.
_MACHINE = """
    PATH HOME USER LOGNAME SHELL TERM TMPDIR TZ LANG LANGUAGE LC_* XDG_* NO_COLOR
    LD_LIBRARY_PATH LD_PRELOAD DYLD_* VIRTUAL_ENV CONDA_PREFIX PYTHONHOME PYTHONUSERBASE
    PYTHONPYCACHEPREFIX PYTHONDONTWRITEBYTECODE
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY SSL_CERT_* *_CA_BUNDLE GRPC_DEFAULT_SSL_*
    HF_HOME HF_ENDPOINT HF_HUB_* HF_XET_* HF_*_CACHE HF_*_OFFLINE TORCH_HOME TRITON_CACHE_DIR
    TORCHINDUCTOR_CACHE_DIR UV_* PIP_* REMOTETUNE_HOME
    CUDA_* NVIDIA_* NCCL_* HIP_* ROCM_* TPU_* LIBTPU_* PJRT_* JAX_* XLA_* PYTORCH_* NO_GCE_CHECK
    VBAR_CONTROL_SERVICE_URL CHIPS_PER_HOST_BOUNDS HOST_BOUNDS MEGASCALE_*
    GLOO_* TORCH_NCCL_* FI_* UCX_* OMP_* MKL_* OPENBLAS_*
"""


def machine_settings(also: str = "") -> dict[str, str]:
    """The part of this environment that a job started from this machine inherits."""
    pattern = re.compile("|".join(map(translate, f"{_MACHINE} {also}".split())))
    return _own_uv() | {
        name: value
        for name, value in sorted(os.environ.items())
        if pattern.match(name.upper())
        # The name alone decides: a proxy's address is needed even if it holds a password.
        and not looks_secret(name, "some value")
    }


@functools.cache
def _own_uv() -> dict[str, str]:
    try:
        return {"REMOTETUNE_UV": uv.find_uv_bin()}
    except FileNotFoundError:  # Only a job with requirements needs it, and may find it on the PATH.
        return {"REMOTETUNE_UV": "uv"}


def for_worker(options: Options, *, defaults: dict[str, str], imposed: dict[str, str]) -> EnvVars:
    """The user's variables, over the target's defaults and under those that it imposes."""
    chosen = {**_capture(options.capture_env_vars), **options.env}
    # A literal variable is declared not to be secret, whatever its name.
    secret = {
        name: value
        for name, value in chosen.items()
        if looks_secret("" if name in options.env else name, value)
    }
    plain = {name: value for name, value in (defaults | chosen).items() if name not in secret}
    return EnvVars(plain | imposed, secret)


def _capture(patterns: Iterable[str]) -> dict[str, str]:
    available = user_env_vars()
    captured = {}
    for pattern in patterns:
        found = {name: value for name, value in available.items() if fnmatchcase(name, pattern)}
        if not found and not pattern.endswith("*"):
            warn(
                f"capture_env_vars names {pattern}, which is set neither in the environment nor "
                "in a .env file. The job runs without it.",
            )
        captured.update(found)
    return captured
