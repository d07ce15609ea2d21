"""The three ways to tune, in this process."""

from collections.abc import Mapping
from typing import Any

from remotetune.errors import ConfigError
from remotetune.recipes.config.loading import ConfigSource, resolve
from remotetune.recipes.config.sections import TaskName
from remotetune.recipes.messages.library_logs import quiet
from remotetune.recipes.output import sync
from remotetune.recipes.output.directory import OutputFolder
from remotetune.recipes.output.result import TuningResult
from remotetune.recipes.planning.inputs import Inputs
from remotetune.recipes.planning.run_spec import RunSpec
from remotetune.recipes.training import earlier_output
from remotetune.recipes.training.trainer import train


def sft(config: ConfigSource = None, /, **settings: Any) -> TuningResult:
    """Tune a model on a data file's answers. Takes what `run_tuning` takes."""
    return _tune("sft", config, settings)


def dpo(config: ConfigSource = None, /, **settings: Any) -> TuningResult:
    """Tune a model to prefer each row's chosen answer. Takes what `run_tuning` takes."""
    return _tune("dpo", config, settings)


def classify(config: ConfigSource = None, /, **settings: Any) -> TuningResult:
    """Tune a model to give each text its label. Takes what `run_tuning` takes."""
    return _tune("classify", config, settings)


def _tune(task: TaskName, source: ConfigSource, settings: Mapping[str, Any]) -> TuningResult:
    config = resolve(source, settings, task=task)
    if config.task != task:
        raise ConfigError(
            f"The settings have task={config.task!r}, and this is recipes.{task}().\n"
            f"  Call recipes.{config.task}(), or leave task out."
        )
    with quiet(config.verbose):
        folder = OutputFolder.of(config)
        sources = Inputs.of(config, inherits=lambda: sync.inherits(folder))
        run = RunSpec.check(config, sources)
        folder.check_no_job_is_awaited()
        return train(run, earlier_output.for_recipe(run, folder))
