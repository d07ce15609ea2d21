"""What the caller, the supervisor and the workers say to each other, and in which files."""

import contextlib
import dataclasses
import enum
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, Self

from remotetune.errors import RemoteTuneError

FORMAT_VERSION = 1

# The files of a job's folder on the host.
SPEC = "spec.json"
CALL = "call.pkl"
STATE = "state.json"
LOG = "log.jsonl"
VALUE = "value.pkl"
EXCEPTION = "exception.pkl"
CANCEL = "cancel"
OUTPUT = "output"

# Set while a worker imports the modules that a call needs.
LOADING_VARIABLE = "REMOTETUNE_LOADING_CALL"


class JobStatus(enum.StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self not in (JobStatus.QUEUED, JobStatus.RUNNING)


@dataclass(frozen=True)
class Message:
    """A dataclass that is stored as JSON, with the format's version."""

    def to_json(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}).encode()

    @classmethod
    def from_json(cls, raw: bytes) -> Self:
        fields = json.loads(raw)
        version = fields.pop("format_version")
        if version > FORMAT_VERSION:
            raise RemoteTuneError(
                f"This job is stored in format {version}, and this remotetune reads formats up to "
                f"{FORMAT_VERSION}.\n  Upgrade remotetune."
            )
        return cls(**fields)

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(self.to_json())


@dataclass(frozen=True)
class Spec(Message):
    """How to run a job. It holds no variable's value."""

    job_id: str
    python: str
    hosts: int
    # Whether the ranks get torch.distributed's variables.
    gang: bool
    retries: int
    timeout: float | None
    # Where the project's snapshot is staged on the host, and where the caller keeps the original.
    bundle: str | None
    project: str | None
    # Relative paths are inside the project.
    cwd: str
    sys_path: list[str]


@dataclass(frozen=True)
class Variables(Message):
    """The worker's environment. It travels through pipes and is never stored."""

    plain: dict[str, str]
    secret: dict[str, str]


Cause = Literal["exception", "error", "lost", "memory", "timeout", "cancelled"]


@dataclass(frozen=True)
class State(Message):
    """Where a job stands. `cause` and `message` say why it ended without a value."""

    status: str
    cause: Cause | None = None
    message: str = ""


@dataclass(frozen=True)
class Report(Message):
    """How the function ended on one rank. `cause` is None if it returned."""

    time: float
    cause: Cause | None = None
    message: str = ""


@dataclass(frozen=True)
class AttemptFolder:
    """The files of one attempt, apart from those of every other."""

    job: Path
    number: int

    @property
    def path(self) -> Path:
        return self.job / f"attempt-{self.number}"

    def report(self, rank: int) -> Path:
        return self.path / f"report-{rank}.json"

    def result(self, rank: int) -> Path:
        return self.path / f"result-{rank}.pkl"

    def work(self, rank: int) -> Path:
        return self.path / f"work-{rank}"


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def python_command(module: str, *arguments: object) -> list[str]:
    """A command that calls `main` in one of our modules, from the copy that is running now."""
    root = str(Path(__file__).parents[2])
    # -P keeps the working folder off the path, where a user's json.py would shadow the real one.
    code = (
        "import sys; sys.path.insert(0, sys.argv.pop(1)); import remotetune; del sys.path[0]; "
        f"from {module} import main; main()"
    )
    return [sys.executable, "-P", "-u", "-c", code, root, *map(str, arguments)]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[Any]]:
    """Write beside `path` and rename, so that no reader sees half a file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
