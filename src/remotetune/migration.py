"""Where the names in stored results and exceptions are now. Those are pickles.

Public classes and functions are stored under their public names, which do not move. A module whose
private names can be stored gets a row here when it moves. That includes private exceptions, which
are stored as the context of a public one.
"""

import importlib
from types import ModuleType

_MOVED = {
    "execution.data": "",
    "execution.definitions": ".execution.serialization.definitions",
    "execution.function": "",
    "execution.host.context": ".execution.host.system.context",
    "execution.host.gke.api": ".execution.host.gke.kubernetes_api",
    "execution.job": "",
    "execution.options": ".execution.jobs.options",
    "execution.protocol": ".execution.jobs.protocol",
    "execution.records": ".execution.jobs.records",
    "execution.wire": ".execution.transport.rpc",
    "preflight": "",
    "recipes.blocks": ".recipes",
    "recipes.config": "",
    "recipes.data.messages": ".recipes.data.schemas.cell_values",
    "recipes.evaluate": ".recipes",
    "recipes.merge": ".recipes",
    "recipes.planning.report": "",
    "recipes.predict": ".recipes",
    "recipes.push": ".recipes",
    "recipes.sample": ".recipes",
    "recipes.sections": ".recipes.config.sections",
    "recipes.training.result": "",
    "recipes.training.stopping": ".recipes.distributed.preemption",
    "recipes.tune": ".recipes",
    "tuning": ".tuning.run_tuning",
}


def current_module(stored: str) -> str:
    package, _, inner = stored.partition(".")
    return package + _MOVED[inner] if package == "remotetune" and inner in _MOVED else stored


def import_module(stored: str) -> ModuleType:
    """cloudpickle imports each submodule whose name a stored function happens to mention."""
    try:
        return importlib.import_module(current_module(stored))
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("remotetune."):
            raise
        return importlib.import_module("remotetune")
