"""`context()`: what a function can know about the job that it runs in."""

import threading
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class StopSignal:
    event: threading.Event = field(default_factory=threading.Event)
    # A function that never looked at the event would only waste the grace period.
    watched: bool = False


@dataclass(frozen=True)
class Context:
    """What a function can know about its job. `context()` returns it.

    Attributes:
        job_id: The job's id, or None outside a job.
        rank: This host's number, from 0.
        world_size: How many hosts run the function.
        attempt: 0 at first, and one more for each retry.
    """

    __module__ = "remotetune"

    job_id: str | None
    rank: int
    world_size: int
    attempt: int
    _output_dir: Path = field(repr=False)
    _stop: StopSignal = field(default_factory=StopSignal, repr=False)

    @property
    def output_dir(self) -> Path:
        """The folder for the job's files. It survives retries, and `Job.download` fetches it."""
        self._output_dir.mkdir(parents=True, exist_ok=True)
        return self._output_dir

    @property
    def stopping(self) -> threading.Event:
        """Set at SIGTERM. A function that has read this gets a grace period to save its work."""
        self._stop.watched = True
        return self._stop.event


_current: Context | None = None


def context() -> Context:
    """The running job's context. Outside a job: rank 0 of 1, writing to `./outputs`."""
    return _current or Context(None, 0, 1, 0, Path("outputs").absolute())


def enter(job_context: Context) -> None:
    global _current
    _current = job_context
