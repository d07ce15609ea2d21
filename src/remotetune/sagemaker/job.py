"""Runs one training job, in this process."""

import contextlib
import dataclasses
import json
import shutil
import traceback
from pathlib import Path
from typing import Any

from remotetune.env_vars import rank_and_world_size
from remotetune.errors import RemoteTuneError
from remotetune.recipes import engines
from remotetune.recipes.config.loading import resolve
from remotetune.recipes.config.sections import TaskName
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.loading import fitting_task
from remotetune.recipes.files import archive
from remotetune.recipes.output import sync
from remotetune.recipes.output.directory import MERGED, OutputFolder
from remotetune.recipes.output.result import TuningResult
from remotetune.recipes.planning.inputs import Inputs, folder_holding
from remotetune.recipes.planning.run_spec import RunSpec
from remotetune.recipes.training import run as training
from remotetune.sagemaker.container import Container
from remotetune.sagemaker.hyperparameters import to_settings

METRICS_FILE = "training-metrics.json"
METRICS_VERSION = 1


def train(root: Path) -> TuningResult:
    """Whatever goes wrong is also written to the failure file, which SageMaker shows."""
    container = Container(root)
    failure = container.output / "failure"
    try:
        failure.unlink(missing_ok=True)
        container.join_instances()
        hosts = rank_and_world_size()[1]
        run = _checked_run(container, hosts)
        if (count := engines.processes_on_host(run.engine, run.config)) > 1:
            run = _checked_run(container, hosts * count)  # A batch may be given for each device.
        result = training.train(run, OutputFolder.of(run.config))
        if rank_and_world_size()[0] == 0:
            _deliver(container, run, result)
    except Exception as error:
        # SageMaker shows the first 1,024 characters, so the cause comes first.
        trace = "" if isinstance(error, RemoteTuneError) else traceback.format_exc()
        with contextlib.suppress(OSError):
            failure.parent.mkdir(parents=True, exist_ok=True)
            failure.write_text(f"{type(error).__name__}: {error}\n{trace}", "utf-8")
        raise
    return result


def _checked_run(container: Container, processes: int) -> RunSpec:
    settings = to_settings(container.config("hyperparameters.json"), processes)
    settings.setdefault("output", str(container.run))
    TuningConfig(**settings)  # A bad hyperparameter is named before anything is read.
    _add_data(container, settings.setdefault("data", {}))
    model = settings.setdefault("model", {})
    channel = container.channel("base_model")
    weights = folder_holding(channel, "config.json") if channel else None
    if channel:  # With a name too, the adapter names that as its base.
        model.setdefault("name", str(channel))
    if parent := container.channel("parent_model", "parent_model_artifact"):
        model.setdefault("adapter", str(parent))
    config = resolve(None, settings)
    # A task that the settings name overrides either default.
    is_named = config.task == resolve(None, settings, task="dpo").task
    if not is_named:
        tasks: list[TaskName] = ["dpo"] if "dpo" in settings else ["dpo", "classify", "sft"]
        task = fitting_task(config.data, tasks)
        config = config.model_copy(update={"task": task})
    sources = Inputs.of(config, inherits=lambda: sync.inherits(OutputFolder.of(config)))
    return RunSpec.check(config, dataclasses.replace(sources, model=weights))


def _add_data(container: Container, data: dict[str, Any]) -> None:
    """A relative name is looked for in the channels."""
    channels = [container.training, container.validation]

    def found(name: object, ordered: list[Path | None]) -> object:
        paths = (channel / str(name) for channel in ordered if channel)
        return next((path for path in paths if path.is_file()), name)

    for key in data.keys() & {"path", "eval"}:
        data[key] = found(data[key], channels if key == "path" else channels[::-1])
    if data.get("mix"):
        sources = (one if isinstance(one, dict) else {"path": one} for one in data["mix"])
        data["mix"] = [one | {"path": found(one["path"], channels)} for one in sources]
    elif "path" not in data:
        data["path"] = container.training_file()
    if "eval" not in data and ("path" in data or container.validation):
        data["eval"] = container.eval_file(besides=data.get("path", ""))


def _deliver(container: Container, run: RunSpec, result: TuningResult) -> None:
    merged = result.output / MERGED
    weights = merged if merged.is_dir() else result.adapter
    shutil.copytree(weights, container.model, dirs_exist_ok=True)
    metrics = {
        "format_version": METRICS_VERSION,
        "task": run.config.task,
        **result.metrics,
        "history": result.history,
    }
    container.output.mkdir(parents=True, exist_ok=True)
    for folder in (container.model, container.output):
        (folder / METRICS_FILE).write_text(json.dumps(metrics, indent=2) + "\n")
    archive.pack(container.model, container.output / "model.tar.gz")
