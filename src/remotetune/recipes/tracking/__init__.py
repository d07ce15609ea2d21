"""Sends a run's metrics to trackers. None of them can stop the run or hold it up."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

from remotetune.env_vars import local_rank_and_size, user_env_vars
from remotetune.errors import missing_extra
from remotetune.recipes.config.tuning_config import TrackerName, TuningConfig
from remotetune.recipes.distributed.process_group import ProcessGroup
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.output.checkpoint import TrainState
from remotetune.recipes.output.directory import OutputFolder
from remotetune.recipes.output.metrics import Metrics
from remotetune.recipes.output.result import TuningResult
from remotetune.recipes.tracking import mlflow, tensorboard, wandb
from remotetune.recipes.tracking.background import BackgroundTracker
from remotetune.recipes.tracking.base import TrackedRun, Tracker

# What says where to track and is no credential. A job gets these without being asked.
ADDRESSES: dict[TrackerName, tuple[str, ...]] = {
    "wandb": tuple(f"WANDB_{key}" for key in ("MODE", "PROJECT", "ENTITY", "BASE_URL", "NAME")),
    "mlflow": ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"),
    "tensorboard": (),
}
CREDENTIALS: dict[TrackerName, tuple[str, ...]] = {
    "wandb": ("WANDB_API_KEY",),
    "mlflow": ("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"),
    "tensorboard": (),
}


def check_installed(names: Iterable[TrackerName]) -> None:
    # With no key wandb is off, and so is not needed.
    needed = [name for name in dict.fromkeys(names) if not (name == "wandb" and wandb.why_off())]
    if missing := [name for name in needed if not find_spec(name)]:
        raise missing_extra(",".join(missing), f"Tracking with {' and '.join(missing)}")


class Trackers(AbstractContextManager["Trackers"]):
    def __init__(
        self,
        config: TuningConfig,
        settings: Mapping[str, Any],
        state: TrainState,
        folder: OutputFolder,
        group: ProcessGroup,
    ) -> None:
        """`settings` is what config.json holds."""
        place = folder.location if folder.bucket else config.output or folder.location
        title = os.path.basename(place.rstrip("/"))
        run = TrackedRun(state.run_id, title, folder.path, config, settings, state.step)
        self._result: TuningResult | None = None
        self._backgrounds = []
        before = [{"step": 0, **state.scores_before}] if state.scores_before else []
        for name in dict.fromkeys(config.track):
            for variable, value in user_env_vars().items():  # The clients do not read .env.
                if variable.startswith(f"{name.upper()}_") and value:
                    os.environ.setdefault(variable, value)
            if tracker := _create(name, run, group):
                self._backgrounds.append(BackgroundTracker(name, tracker, before + state.history))

    def __exit__(self, *_: object) -> None:
        for background in self._backgrounds:
            background.end(self._result)
        for background in self._backgrounds:
            background.wait()

    def log(self, line: Metrics) -> None:
        for background in self._backgrounds:
            background.add(line)

    def finish(self, result: TuningResult) -> None:
        """Without this, the tracked run ends as failed."""
        self._result = result


def _create(name: TrackerName, run: TrackedRun, group: ProcessGroup) -> Tracker | None:
    reasons = {"wandb": wandb.why_off(), "mlflow": mlflow.why_off(run.config.mlflow)}
    if reason := reasons.get(name):
        notice(f"{name} is off: {reason}.")
        return None
    if name == "mlflow" and group.is_main:
        return mlflow.Mlflow(run)
    if name == "mlflow" and run.config.mlflow.system_metrics and local_rank_and_size()[0] == 0:
        return mlflow.HostMonitor(run, group.rank // local_rank_and_size()[1])
    if not group.is_main:
        return None
    return wandb.Wandb(run) if name == "wandb" else tensorboard.TensorBoard(run)
