"""How a job gets the folders and the code that its settings name."""

from collections.abc import Collection
from pathlib import Path

from remotetune.execution.packaging.data import Data
from remotetune.execution.packaging.project import Bundle, project_of, without_project
from remotetune.execution.targets.base import Target
from remotetune.recipes.config import functions
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.files.hub import local_folder
from remotetune.recipes.scoring.functions import UserCode


def folder(name: str | None, target: Target) -> Data | Path | None:
    """A folder of weights is read in place where it can be. A hub's name needs nothing."""
    if not (found := name and local_folder(name)):
        return None
    return Path(found) if target.is_local else Data(found)


def project(code: UserCode) -> Bundle:
    """That of the user's first function, as for `@remote`."""
    return project_of(code.own[0]) if code.own else without_project()


def packages_for(on_host: Collection[str]) -> list[str]:
    """For a job that reads these data files itself."""
    # Without it, pyarrow refuses a file that has times in nanoseconds, in any column.
    return ["pandas"] if on_host else []


def as_stored(config: TuningConfig) -> TuningConfig:
    """With names for its functions. `env` reaches the worker by the target's own channel."""
    names = {key: tuple(map(functions.as_text, getattr(config, key))) for key in functions.SETTINGS}
    return config.model_copy(update={**names, "env": {}})
