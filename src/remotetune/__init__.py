"""Fine-tune language models with one call.

The names in `__all__`, in the `__all__` of `recipes` and `targets`, and in `errors` are public.
Every other module is private. Names load on first use, which keeps the import quick.
"""

import importlib
from typing import TYPE_CHECKING

from remotetune.version import __version__ as __version__

if TYPE_CHECKING:
    from remotetune import errors, recipes, targets
    from remotetune.errors import RemoteTuneError
    from remotetune.execution.data import Data
    from remotetune.execution.function import RemoteFunction, remote
    from remotetune.execution.host.context import Context, context
    from remotetune.execution.job import Job, attach, jobs
    from remotetune.execution.protocol import JobStatus
    from remotetune.preflight import plan
    from remotetune.recipes.config import TuningConfig
    from remotetune.recipes.planning.report import Plan
    from remotetune.recipes.reporting.comparison import Comparison, compare
    from remotetune.recipes.training.result import Sample, TuningResult
    from remotetune.tuning import run_tuning

__all__ = [
    "Comparison",
    "Context",
    "Data",
    "Job",
    "JobStatus",
    "Plan",
    "RemoteFunction",
    "RemoteTuneError",
    "Sample",
    "TuningConfig",
    "TuningResult",
    "attach",
    "compare",
    "context",
    "errors",
    "jobs",
    "plan",
    "recipes",
    "remote",
    "run_tuning",
    "targets",
]

_HOMES = {
    "Comparison": "recipes.reporting.comparison",
    "Context": "execution.host.context",
    "Data": "execution.data",
    "Job": "execution.job",
    "JobStatus": "execution.protocol",
    "Plan": "recipes.planning.report",
    "RemoteFunction": "execution.function",
    "RemoteTuneError": "errors",
    "Sample": "recipes.training.result",
    "TuningConfig": "recipes.config",
    "TuningResult": "recipes.training.result",
    "attach": "execution.job",
    "compare": "recipes.reporting.comparison",
    "context": "execution.host.context",
    "jobs": "execution.job",
    "plan": "preflight",
    "remote": "execution.function",
    "run_tuning": "tuning",
}

if not TYPE_CHECKING:  # A visible __getattr__ would make type checkers accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        if name in __all__:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
