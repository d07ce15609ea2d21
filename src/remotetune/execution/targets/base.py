"""What every target offers. Pickling, logs, retries and time-outs are written above this."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from remotetune.accelerators import Accelerator
from remotetune.execution.content import Files
from remotetune.execution.protocol import Spec, State, Variables


@dataclass(frozen=True)
class Placement:
    """How a target provides an accelerator."""

    # Variables that the user's own may override, and variables that they may not.
    inherited: dict[str, str]
    imposed: dict[str, str]
    # How many such jobs fit side by side.
    jobs_at_once: int
    # Scripts take RANK as an order to start a process group, so a plain subprocess has none.
    gang: bool = False


class Target(Protocol):
    name: str

    def place(self, accelerator: Accelerator | None, hosts: int) -> Placement:
        """Raise `TargetError` unless the target has this. None asks for whatever it has."""

    def stage(self, files: Files) -> str:
        """Put files on the host, once per content, and return their folder there."""

    def start(
        self, spec: Spec, write_call: Callable[[IO[bytes]], None], variables: Variables
    ) -> str:
        """Start the job, and return the `location` that the other methods take."""

    def state(self, location: str) -> State: ...

    def stop(self, location: str) -> None:
        """Ask the job to end, without waiting for it."""

    def open(self, location: str, name: str) -> IO[bytes]:
        """Read a file of the job's folder."""

    def output(self, location: str) -> Path:
        """A folder on this machine with the job's output."""
