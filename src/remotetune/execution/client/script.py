"""Runs an unchanged Python script as a job."""

import dataclasses
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from remotetune.errors import ConfigError
from remotetune.execution.client.job import Job
from remotetune.execution.client.launch import Launcher
from remotetune.execution.host.system.context import context
from remotetune.execution.jobs.options import Options
from remotetune.execution.packaging.data import Data
from remotetune.execution.packaging.project import project_around


def submit(
    script: str, arguments: Sequence[str], options: Options, data: Sequence[str] = ()
) -> Job[None]:
    path = Path(os.path.expanduser(script)).resolve()
    if not path.is_file():
        remedy = "Name the script alone" if script.startswith("python") else "Check the path"
        raise ConfigError(f"There is no script {script}.\n  {remedy}.")
    if path.suffix == ".ipynb":
        raise ConfigError(
            f"{script} is a notebook.\n  Export it first: jupyter nbconvert --to script {script}"
        )
    try:
        compile(path.read_bytes(), script, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, OSError) as error:
        raise ConfigError(f"{script} cannot be run as Python: {error}.") from None
    project = project_around(path.parent, [Data(place) for place in data])
    assert project.root
    name = path.relative_to(project.root).as_posix()
    project = dataclasses.replace(project, files={**project.files, name: path}, script=name)
    launcher = Launcher(run_script, options, project=project, script=name)
    return launcher.start((name, project.cwd, list(arguments)), {})


def run_script(name: str, cwd: str, arguments: list[str]) -> None:
    """`name` and `cwd` are relative to the project."""
    root = Path.cwd().joinpath(*[os.pardir] * len(Path(cwd).parts)).resolve()
    script = root / name
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ended:
        # A script that saves at SIGTERM and then exits has not finished, and may be retried.
        if ended.code not in (None, 0) or context()._stop.event.is_set():
            raise
