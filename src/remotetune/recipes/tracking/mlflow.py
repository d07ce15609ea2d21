"""MLflow, through its client, which leaves the caller's own active run alone."""

import os
import re
import time
from collections.abc import Sequence
from typing import Any

from remotetune.env_vars import user_env_vars
from remotetune.recipes.config.sections import MlflowConfig
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.output.directory import MERGED
from remotetune.recipes.output.metrics import Metrics
from remotetune.recipes.output.result import TuningResult
from remotetune.recipes.tracking.base import TrackedRun, numbers

_ID_TAG = "remotetune.run_id"
_SECONDS_FOR_THE_FIRST_HOST = 20
_FILE_STORE = re.compile(r"(sqlite:///|file:(?://)?|(?!databricks))([^:]+)")


def why_off(settings: MlflowConfig) -> str | None:
    return None if _uri(settings) else "neither mlflow.tracking_uri nor MLFLOW_TRACKING_URI is set"


def for_job(config: TuningConfig, *, is_here: bool) -> MlflowConfig:
    """A job has a working folder of its own, where a store in a relative path would be lost."""
    uri = _uri(config.mlflow) if "mlflow" in config.track else None
    if not uri or not (found := _FILE_STORE.fullmatch(uri)):
        return config.mlflow
    if not is_here:
        remedy = "Name a server to see it here."
        notice(f"Warning: MLflow's {uri} is a path on the job's host. {remedy}")
        return config.mlflow
    absolute = f"{found[1] or ''}{os.path.abspath(found[2])}"
    return config.mlflow.model_copy(update={"tracking_uri": absolute})


def _uri(settings: MlflowConfig) -> str | None:
    return settings.tracking_uri or user_env_vars().get("MLFLOW_TRACKING_URI")


class HostMonitor:
    """Logs one host's system metrics to the run that the first host has started."""

    def __init__(self, run: TrackedRun, rank: int) -> None:
        self._run = run
        self._rank = rank
        self._settings = run.config.mlflow
        named = self._settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._experiment = named or "remotetune"
        self._client: Any = None
        self._monitor: Any = None

    def open(self) -> int:
        self._connect()
        for _ in range(_SECONDS_FOR_THE_FIRST_HOST):
            if found := self._find():
                self._watch(found.info.run_id)
                return -1
            time.sleep(1)
        raise LookupError("the first host has not started the run")

    def log(self, lines: Sequence[Metrics]) -> None:
        """The first host does."""

    def close(self, result: TuningResult | None) -> None:
        if self._monitor:
            self._monitor.finish()

    def _connect(self) -> None:
        # The client's own seven retries take minutes, and ours go on for the whole run.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        # It would print a run's address to standard output, which is for results.
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        import mlflow

        self._client = mlflow.MlflowClient(_uri(self._settings))

    def _find(self) -> Any:
        if not (experiment := self._client.get_experiment_by_name(self._experiment)):
            return None
        tagged = f"tags.`{_ID_TAG}` = '{self._run.id}'"
        return next(iter(self._client.search_runs([experiment.experiment_id], tagged)), None)

    def _watch(self, run_id: str) -> None:
        from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

        if self._monitor:  # It gives up when the server is down.
            self._monitor.finish()
        self._monitor = SystemMetricsMonitor(
            run_id,
            resume_logging=True,
            node_id=f"host-{self._rank}",
            tracking_uri=_uri(self._settings),
        )
        # Its own first report comes after ten seconds.
        self._monitor.collect_metrics()
        self._monitor.publish_metrics(self._monitor.aggregate_metrics())
        self._monitor.start()


class Mlflow(HostMonitor):
    def __init__(self, run: TrackedRun) -> None:
        super().__init__(run, 0)
        self._id = ""

    def open(self) -> int:
        from mlflow.entities import Param

        self._connect()
        client, run = self._client, self._run
        if found := self._find():
            client.update_run(found.info.run_id, "RUNNING")
        else:
            known = client.get_experiment_by_name(self._experiment)
            experiment = known.experiment_id if known else self._create_experiment()
            found = client.create_run(experiment, tags={_ID_TAG: run.id}, run_name=run.name)
        self._id = found.info.run_id
        if not found.data.params:  # They cannot be changed, and a resume may be on other hardware.
            params = [Param(key, str(value)[:500]) for key, value in run.parameters.items()]
            client.log_batch(self._id, params=params)
        if self._settings.system_metrics:
            self._watch(self._id)
        logged = (client.get_metric_history(self._id, k) for k in ("learning_rate", "eval_loss"))
        return max((metric.step for history in logged for metric in history), default=-1)

    def log(self, lines: Sequence[Metrics]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(key, value, now, line["step"])
            for line in lines
            for key, value in numbers(line).items()
        ]
        self._client.log_batch(self._id, metrics=metrics)

    def close(self, result: TuningResult | None) -> None:
        super().close(result)
        try:
            if result:
                last = result.history[-1]
                summary = {k: v for k, v in result.metrics.items() if k not in last}
                self.log([summary | {"step": last["step"]}])
            if result and self._settings.register_as:
                self._register(self._settings.register_as, result)
        finally:
            self._client.set_terminated(self._id, "FINISHED" if result else "FAILED")

    def _create_experiment(self) -> Any:
        # With no server, artifacts would go to the working folder, which a job does not keep.
        uri = _uri(self._settings) or ""
        database = os.path.abspath(uri.removeprefix("sqlite:///"))
        beside = os.path.join(os.path.dirname(database), "mlruns")
        place = beside if uri.startswith("sqlite:///") else None
        return self._client.create_experiment(self._experiment, place)

    def _register(self, name: str, result: TuningResult) -> None:
        from mlflow.exceptions import MlflowException

        merged = result.output / MERGED
        weights = merged if merged.is_dir() else result.adapter
        self._client.log_artifacts(self._id, str(weights), "model")
        try:
            self._client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
                raise
        source = f"{self._client.get_run(self._id).info.artifact_uri}/model"
        version = self._client.create_model_version(name, source, self._id, await_creation_for=0)
        notice(f"Registered in MLflow as {name}, version {version.version}.")
