"""Fine-tune language models with one call.

The names in `__all__`, in the `__all__` of `recipes` and `targets`, and in `errors` are public.
Every other module is private. Names load on first use, which keeps the import quick.
"""

from typing import TYPE_CHECKING

from remotetune.lazy_names import loader
from remotetune.version import __version__ as __version__

if TYPE_CHECKING:
    from remotetune import errors, recipes, targets
    from remotetune.errors import RemoteTuneError
    from remotetune.execution.client.function import RemoteFunction, remote
    from remotetune.execution.client.job import Job, attach, jobs
    from remotetune.execution.host.system.context import Context, context
    from remotetune.execution.jobs.protocol import JobStatus
    from remotetune.execution.packaging.data import Data
    from remotetune.recipes.config.tuning_config import TuningConfig
    from remotetune.recipes.output.result import Sample, TuningResult
    from remotetune.recipes.planning.plan import Plan
    from remotetune.recipes.reporting.comparison import Comparison, compare
    from remotetune.tuning.preflight import plan
    from remotetune.tuning.remote_recipes import evaluate, export, merge, predict, sample
    from remotetune.tuning.run_tuning import run_tuning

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
    "evaluate",
    "export",
    "jobs",
    "merge",
    "plan",
    "predict",
    "recipes",
    "remote",
    "run_tuning",
    "sample",
    "targets",
]

_HOMES = {
    "Comparison": "recipes.reporting.comparison",
    "Context": "execution.host.system.context",
    "Data": "execution.packaging.data",
    "Job": "execution.client.job",
    "JobStatus": "execution.jobs.protocol",
    "Plan": "recipes.planning.plan",
    "RemoteFunction": "execution.client.function",
    "RemoteTuneError": "errors",
    "Sample": "recipes.output.result",
    "TuningConfig": "recipes.config.tuning_config",
    "TuningResult": "recipes.output.result",
    "attach": "execution.client.job",
    "compare": "recipes.reporting.comparison",
    "context": "execution.host.system.context",
    "jobs": "execution.client.job",
    "plan": "tuning.preflight",
    "remote": "execution.client.function",
    "run_tuning": "tuning.run_tuning",
    **dict.fromkeys(("evaluate", "export", "merge", "predict", "sample"), "tuning.remote_recipes"),
}


if not TYPE_CHECKING:  # A visible __getattr__ would make type checkers accept any misspelt name.
    __getattr__ = loader(__name__, _HOMES, __all__)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
