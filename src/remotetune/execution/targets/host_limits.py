"""What the plan asks of a target whose hosts have a fixed disk and a cloud account of their own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from remotetune.accelerators import Accelerator
from remotetune.execution.targets.base import Placement


@dataclass(frozen=True)
class Needs:
    accelerator: Accelerator | None
    disk_bytes: int
    # For each URL that the job opens, whether it writes there.
    urls: Mapping[str, bool]


@dataclass(frozen=True)
class Objection:
    # The cause, and on a second line the remedy.
    message: str
    is_certain: bool


@runtime_checkable
class LimitedHosts(Protocol):
    def stated_auto(self) -> Accelerator | None:
        """What `auto` means, if the target's own name says."""

    def objections(self, needs: Needs, placement: Placement | None) -> Iterator[Objection]:
        """Without a placement this contacts nothing, and goes by what is usual there."""
