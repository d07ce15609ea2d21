"""`Job`: the caller's handle on a function that runs somewhere else."""

import filecmp
import functools
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from remotetune import errors
from remotetune.execution import content, exceptions, pickling, protocol, records, targets
from remotetune.execution.logs import LogReader
from remotetune.execution.protocol import JobStatus, State
from remotetune.variables import user_variables

T = TypeVar("T", covariant=True)

POLL_SECONDS = 0.02

_ERRORS: dict[protocol.Cause | None, type[errors.JobError]] = {
    "lost": errors.WorkerLostError,
    "memory": errors.WorkerMemoryError,
    "timeout": errors.JobTimeoutError,
    "cancelled": errors.JobCancelledError,
}


class Job(Generic[T]):
    """A submitted call. It outlives this process; `attach(job.id)` finds it again."""

    def __init__(self, record: records.Record, secrets: Mapping[str, str] | None = None) -> None:
        self._record = record
        self._secrets = secrets or {}
        self._target = targets.named(record.target)

    def __repr__(self) -> str:
        return f"<Job {self.id}: {self.function} on {self.target}, {self.status()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self._record,)  # Without the secrets.

    @property
    def id(self) -> str:
        return self._record.id

    @property
    def function(self) -> str:
        """The name of the function that the job runs."""
        return self._record.function

    @property
    def target(self) -> str:
        return self._record.target

    def status(self) -> JobStatus:
        return JobStatus(self._state().status)

    def result(self, timeout: float | None = None) -> T:
        """Wait for the function's value, or raise its exception.

        After `timeout` seconds this raises `JobNotFinishedError`, and the job goes on.
        """
        started = time.monotonic()
        while not (status := self.status()).finished:
            if timeout is not None and time.monotonic() - started >= timeout:
                raise errors.JobNotFinishedError(
                    f"Job {self.id} is still {status} after {timeout:g} s.\n"
                    "  Call result() again to keep waiting, or cancel() to end it."
                )
            time.sleep(POLL_SECONDS)
        if status is not JobStatus.SUCCEEDED:
            raise self._failure()
        if self._record.deliver_to:
            self.download(self._record.deliver_to)
        try:
            return cast(T, self._load(protocol.VALUE))
        except Exception as error:
            raise errors.SerializationError(
                f"Job {self.id} succeeded on Python {self._record.python}, but its value cannot "
                f"be loaded here, on Python {protocol.python_version()}: {error!r}\n"
                f"  The value is kept. Call attach({self.id!r}).result() from the same Python "
                "version, with the job's packages and project importable."
            ) from error

    def logs(self, follow: bool = False) -> Iterator[str]:
        """The lines printed so far; with `follow`, all of them until the job ends."""
        reader = log_reader(self)
        while True:
            final = not follow or self.status().finished
            yield from (line for _, line in reader.lines(final=final))
            if final:
                return
            time.sleep(POLL_SECONDS)

    def cancel(self) -> None:
        """End the job and every process that it started. A finished job stays as it is."""
        cancel_all([self])

    def download(
        self, folder: str | os.PathLike[str] | None = None, *, overwrite: bool = False
    ) -> Path:
        """Copy the job's `context().output_dir` into `folder`, and return `folder`.

        The default is a tuning job's own `output`, and otherwise `outputs/<id>`.
        """
        folder = Path(folder or self._record.deliver_to or Path("outputs", self.id)).expanduser()
        files = content.everything(self._target.output(self._record.location))
        new = {name: path for name, path in files.items() if not _same(path, folder / name)}
        clashes = [name for name in new if _would_lose(new[name], folder / name)]
        remedy = (
            f"  The job's output is kept: `remotetune download {self.id} FOLDER` copies it "
            "elsewhere."
        )
        if clashes and not overwrite:
            raise errors.OutputError(
                f"{folder} already holds a different {', '.join(clashes[:3])}.\n{remedy}\n"
                "  To replace the files, pass overwrite=True or --overwrite."
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Oldest first, so that a file which marks the work as complete also arrives last.
            for name in sorted(new, key=lambda name: new[name].stat().st_mtime_ns):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with new[name].open("rb") as source, protocol.replacing(folder / name) as copy:
                    shutil.copyfileobj(source, copy)
        except OSError as error:
            raise errors.OutputError(f"Cannot write to {folder}: {error}\n{remedy}") from None
        return folder

    def _state(self) -> State:
        return self._target.state(self._record.location)

    def _load(self, name: str) -> object:
        with self._target.open(self._record.location, name) as file:
            secrets = functools.cache(lambda: {**user_variables(), **self._secrets})
            return pickling.load(file, secrets=secrets)

    def _failure(self) -> BaseException:
        state = self._state()
        if state.cause != "exception":
            return _ERRORS.get(state.cause, errors.JobError)(f"Job {self.id}: {state.message}")
        try:
            error = self._load(protocol.EXCEPTION)
        except Exception:
            error = None
        if not isinstance(error, Exception):
            return errors.RemoteError(f"Job {self.id}: {state.message}")
        error.add_note(f"Job {self.id}: {state.message.splitlines()[0]}")
        return exceptions.without_columns(error)


def attach(job_id: str) -> Job[Any]:
    """The job with this id, from any later process."""
    return Job(records.load(job_id))


def jobs() -> list[Job[Any]]:
    """Every known job, oldest first."""
    return [Job(record) for record in records.load_all()]


def log_reader(job: Job[Any], label: str = "") -> LogReader:
    record = job._record
    return LogReader(lambda: job._target.open(record.location, protocol.LOG), record.hosts, label)


def cancel_all(running: list[Job[Any]]) -> None:
    """Ask all of them to stop before waiting for any."""
    for job in running:
        if not job.status().finished:
            job._target.stop(job._record.location)
    while not all(job.status().finished for job in running):
        time.sleep(POLL_SECONDS)


def _would_lose(source: Path, copy: Path) -> bool:
    """A copy that is only the start of the source, like a log fetched earlier, may be replaced."""
    if not copy.is_file():
        return copy.exists()
    with source.open("rb") as new, copy.open("rb") as old:
        return any(block != new.read(len(block)) for block in iter(lambda: old.read(2**20), b""))


def _same(source: Path, copy: Path) -> bool:
    return copy.is_file() and filecmp.cmp(source, copy, shallow=False)
