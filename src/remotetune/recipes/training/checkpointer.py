"""Decides when a run is saved, and uploads its checkpoints while it trains on."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from remotetune.env_vars import JOB_OUTPUT
from remotetune.errors import OutputError, RewardError
from remotetune.recipes.config.lr_schedule import Schedule
from remotetune.recipes.config.sections import seconds_in
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.distributed.preemption import Stopped
from remotetune.recipes.distributed.process_group import ProcessGroup
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.output import sync
from remotetune.recipes.output.checkpoint import Checkpoint, TrainState, step_of
from remotetune.recipes.output.directory import OutputFolder

_DEFAULT_INTERVAL = "10m"
# Sampling and merging follow the last step, and a stop there should not cost more than this.
SECONDS_AT_RISK_AT_THE_END = 60.0


class Checkpointer:
    """Leaving it waits for the uploads. `Stopped` or a failed reward first saves the last step."""

    def __init__(
        self,
        folder: OutputFolder,
        state: TrainState,
        snapshot: Callable[[], Checkpoint],
        config: TuningConfig,
        group: ProcessGroup,
    ) -> None:
        """Every rank has to call `snapshot`, and the main rank gets the tensors."""
        settings = config.train
        self._folder = folder
        # A job's next call gets another folder, unless it is `run_tuning`'s, which brings this one.
        job = Path(os.environ.get(JOB_OUTPUT, "")).parent
        is_its_own = not config.output or OutputFolder.of(config).path == folder.path
        self._is_job_folder = JOB_OUTPUT in os.environ and is_its_own and job in folder.path.parents
        self._state = state
        self._snapshot = snapshot
        self._every = _DEFAULT_INTERVAL if settings.save_every is None else settings.save_every
        self._keep = settings.keep
        self._group = group
        self._saved_at = time.monotonic()
        self._lock = threading.Lock()
        # The checkpoint that is next to go to the bucket, and the one that is on its way.
        self._waiting: Path | None = None
        self._sending: Path | None = None
        self._uploader: threading.Thread | None = None

    def __enter__(self) -> Self:
        if self._folder.bucket:  # One that was passed over must not count among those kept.
            with contextlib.suppress(OutputError):
                sync.prune(self._folder, self._state.step, self._keep)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        is_stopped = isinstance(error, Stopped | RewardError)
        if is_stopped:
            self.save()
        if uploader := self._uploader:
            uploader.join()
        if is_stopped:
            self._report_stop("SIGTERM" if isinstance(error, Stopped) else "a reward")
        elif error is None and self._folder.bucket:
            # Those that were overtaken while another was on its way.
            for path in reversed(self._folder.checkpoints.newest_first()):
                self._send(path)
        if is_stopped or error is None:
            # The others keep deferring SIGTERM meanwhile. The end of one would end them all.
            self._group.broadcast(None)

    def is_due(self, schedule: Schedule, *, is_last: bool) -> bool:
        """After a step. The main rank's clock decides for all."""
        step = self._state.step
        if schedule.is_due(self._every, step):
            return True
        seconds = seconds_in(str(self._every))
        if is_last and self._every:
            seconds = min(SECONDS_AT_RISK_AT_THE_END, math.inf if seconds is None else seconds)
        if seconds is None:
            return False
        return self._group.any(self._group.is_main and time.monotonic() >= self._saved_at + seconds)

    def save(self) -> None:
        if self._group.broadcast(self._is_saved()):
            return
        checkpoint, checkpoints = self._snapshot(), self._folder.checkpoints
        if self._group.is_main and checkpoints.save(checkpoint):
            with self._lock:
                checkpoints.prune(self._keep, spared=self._sending)
                if self._folder.bucket:
                    self._waiting = checkpoints.newest_first()[0]
                    if not self._uploader:
                        self._uploader = threading.Thread(target=self._upload, daemon=True)
                        self._uploader.start()
        self._saved_at = time.monotonic()

    def _report_stop(self, cause: str) -> None:
        folder = self._folder
        newest = folder.checkpoints.newest_first()
        # Sent again only if its upload has failed.
        if self._is_saved() and (not folder.bucket or self._send(newest[0])):
            way = "The same call goes on from there."
            if self._is_job_folder and not folder.bucket:
                way = "A retry of the job goes on from there, as does a call with that output."
            notice(f"Stopped by {cause}, and saved after step {self._state.step}. {way}")

    def _is_saved(self) -> bool:
        newest = self._folder.checkpoints.newest_first()[:1]
        return [step_of(path.name) for path in newest] == [self._state.step]

    def _upload(self) -> None:
        """Where the bucket is slower than the run, the newest checkpoint overtakes the others."""
        while True:
            with self._lock:
                self._sending, self._waiting = self._waiting, None
                self._folder.checkpoints.prune(self._keep, spared=self._sending)
                if not (path := self._sending):
                    self._uploader = None
                    return
            self._send(path)
            sync.try_publishing(self._folder)

    def _send(self, path: Path) -> bool:
        try:
            sync.publish_checkpoint(self._folder, path)
            sync.prune(self._folder, self._state.step, self._keep)
        except OutputError as error:
            notice(f"Warning: {error}\n  The checkpoint is kept in {path}.")
            return False
        return True
