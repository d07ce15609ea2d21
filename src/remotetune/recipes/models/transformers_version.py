"""Explains the failures to load a model that come from the installed version of transformers."""

import traceback
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from remotetune.errors import ModelError


def check_cause(error: Exception, name: str, config: Mapping[str, Any]) -> None:
    """Raise if that version is why loading `name`, with this config.json, gave `error`."""
    installed = f"transformers {metadata.version('transformers')}"
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    if "transformers.integrations.hub_kernels" in modules and modules[-1].startswith("kernels."):
        raise ModelError(
            f"{installed} fails with the package kernels {metadata.version('kernels')}: {error}\n"
            "  A newer transformers may have left it behind. Run: pip uninstall kernels"
        ) from error

    from transformers import CONFIG_MAPPING

    kind = config.get("model_type")
    has_own_code = "AutoConfig" in (config.get("auto_map") or {})
    if isinstance(kind, str) and kind not in CONFIG_MAPPING and not has_own_code:
        raise ModelError(
            f"{name} has the model_type {kind!r}, which {installed} does not know.\n"
            "  Upgrade it: pip install --upgrade transformers. The jax extra holds transformers "
            "back, so use an environment with only the torch extra. For a job on a host, pass "
            f"requirements=['transformers>{metadata.version('transformers')}']."
        ) from error
