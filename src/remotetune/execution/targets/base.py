"""What every target offers. Pickling, logs, retries and time-outs are written above this."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, Protocol

from remotetune.accelerators import Accelerator, Kind
from remotetune.execution.host.agent.main import Agent
from remotetune.execution.host.agent.prune import Force, Pruned
from remotetune.execution.jobs.protocol import Claim, EnvVars, JobState, Spec
from remotetune.execution.storage.digests import Files
from remotetune.execution.storage.file_service import Entry

CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


@dataclass(frozen=True)
class Placement:
    """How a target provides an accelerator."""

    # Which builds of JAX and torch the job needs.
    kind: Kind
    hosts: int
    # How many such jobs `map` starts side by side.
    jobs_at_once: int
    # Environment variables that the user's own may override, and those that they may not.
    defaults: dict[str, str] = field(default_factory=dict)
    imposed: dict[str, str] = field(default_factory=dict)
    # Scripts take RANK as an order to start a process group, so one host has none unless asked.
    gang: bool = False
    claim: Claim | None = None
    container: bool = False
    # What the target will ask its scheduler for.
    request: Any = None


class Target(Protocol):
    """A place where jobs run. Creating one contacts nothing. Its methods are not public."""

    name: str
    # Whether jobs see this machine's files and packages.
    is_local: bool
    poll_seconds: float

    def place(self, wanted: Accelerator | None, hosts: int | None, spot: bool = False) -> Placement:
        """Raise `TargetError` unless the target has this. None asks for whatever it has."""

    def check_keep_warm(self, retries: int) -> None:
        """Raise `TargetError` unless such a job's workers can wait for the next."""

    def stage(self, files: Files) -> str:
        """Put files on the target, once per content, and return their digest."""

    def create(self, spec: Spec, call: IO[bytes]) -> str:
        """Put a job on the target, and return the `location` that the other methods take."""

    def launch(self, location: str, spec: Spec, placement: Placement, env_vars: EnvVars) -> None:
        """Start it."""

    def discard(self, location: str) -> None:
        """Take back a job whose launch broke off."""

    def state(self, location: str) -> JobState: ...

    def exists(self, location: str) -> bool:
        """False once the job has been pruned."""

    def stop(self, location: str) -> None:
        """Ask the job to end, without waiting for it."""

    def send(self, location: str, line: bytes) -> None:
        """Add a line to the job's inbox. One that is sent again arrives once."""

    def open(self, path: str) -> IO[bytes]:
        """Read a file below a job's location."""

    def read_whole(self, paths: list[str]) -> list[bytes]:
        """Read several small ones in one round trip."""

    def checksums(self, sizes: dict[str, int]) -> dict[str, str]:
        """For each such file, the hash of that many of its first bytes."""

    def outputs(self, location: str) -> Mapping[str, Entry]: ...

    def mark_downloaded(self, location: str, files: Mapping[str, Entry]) -> None: ...

    def mark_fetched(self, location: str) -> None:
        """Note that a caller has had the job's value."""

    def hosts(self) -> Mapping[str, Agent]:
        """The machines that hold files of ours, for `doctor` to check."""

    def prune(self, seconds: float, *, force: Force, dry_run: bool) -> Iterator[Pruned]:
        """Remove what has not been used for that long, and say what went from each place."""

    def checks(self) -> Iterator[tuple[str, Callable[[], str]]]:
        """For `doctor`, beyond what it asks of every host: each returns a finding, or raises."""
