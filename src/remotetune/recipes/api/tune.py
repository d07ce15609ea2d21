"""The functions that tune in this process."""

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
from remotetune.recipes.training.run import train


def sft(config: ConfigSource = None, /, **settings: Any) -> TuningResult:
    """Supervised fine-tuning, in this process. Takes what `run_tuning` takes.

    The options of `@remote` have no effect.
    """
    return tune("sft", config, settings)


def dpo(config: ConfigSource = None, /, **settings: Any) -> TuningResult:
    """Tune a model to prefer each row's chosen answer, in this process. Takes what `sft` takes."""
    return tune("dpo", config, settings)


def classify(config: ConfigSource = None, /, **settings: Any) -> TuningResult:
    """Tune a model to give each text its label, in this process. Takes what `sft` takes."""
    return tune("classify", config, settings)


def grpo(config: ConfigSource = None, /, **settings: Any) -> TuningResult:
    """Tune a model to earn the `rewards`, in this process. Takes what `sft` takes."""
    return tune("grpo", config, settings)


def kto(config: ConfigSource = None, /, **settings: Any) -> TuningResult:
    """Tune a model on answers labelled good or bad, in this process. Takes what `sft` takes."""
    return tune("kto", config, settings)


def tune(task: TaskName, source: ConfigSource, settings: Mapping[str, Any]) -> TuningResult:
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
        folder.check_no_job_is_pending()
        return train(run, earlier_output.for_recipe(run, folder))
