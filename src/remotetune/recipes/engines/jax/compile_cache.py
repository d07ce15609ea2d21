"""Keeps what XLA has compiled on the host, for later runs."""

import hashlib
import os
import platform
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from remotetune.home import home

_MAX_BYTES = 2 * 2**30


def enable() -> None:
    """A cache that the user has named stays as it is set."""
    if jax.config.jax_compilation_cache_dir:
        return
    folder = home() / "cache" / "xla" / _processor()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError:  # The run is only slower without it.
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    for name, value in {
        "jax_compilation_cache_max_size": _MAX_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX looks for a cache only once, at its first compilation.


def _processor() -> str:
    """Hosts may share a home, and code compiled for one processor may not run on another."""
    described = Path("/proc/cpuinfo")
    lines = described.read_text().splitlines() if described.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()}-{hashlib.sha256(features.encode()).hexdigest()[:12]}"
