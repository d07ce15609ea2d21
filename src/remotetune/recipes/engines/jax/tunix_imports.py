"""The parts of Tunix that the engine uses, without the rest.

Tunix's `__init__` imports every trainer, with Orbax and the loggers. That adds hundreds of MiB
to a run's peak memory, so it is put off until someone asks `tunix` for one of those names.
"""

import importlib.util
import sys
from typing import Any


def _defer(name: str) -> None:
    spec = None if name in sys.modules else importlib.util.find_spec(name)
    if spec is None or (loader := spec.loader) is None:
        return
    package = importlib.util.module_from_spec(spec)

    def complete(attribute: str) -> Any:
        # `inspect` and `warnings` ask every module for such names.
        if attribute.startswith("_") and attribute not in ("__all__", "__version__"):
            raise AttributeError(attribute)
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        return getattr(package, attribute)

    vars(package)["__getattr__"] = complete
    sys.modules[name] = package


_defer("tunix")

from tunix.models.gemma3 import model as gemma3  # noqa: E402
from tunix.models.gemma4 import model as gemma4  # noqa: E402
from tunix.models.qwen3 import model as qwen3  # noqa: E402

__all__ = ["gemma3", "gemma4", "qwen3"]
