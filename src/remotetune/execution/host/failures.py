"""Works out which rank brought an attempt down, and how to say so."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from remotetune.execution.protocol import Cause, Report

_RETRY = "\n  To start again by itself after such a loss, give the job more retries."


@dataclass(frozen=True)
class RankEnd:
    """What is known of one rank: its report if it wrote one, its exit status if it exited."""

    rank: int
    report: Report | None
    status: int | None

    @property
    def failed(self) -> bool:
        return self.report.cause is not None if self.report else self.status is not None


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str
    rank: int = 0


def diagnose(ends: Sequence[RankEnd], *, memory_killed: bool) -> Failure:
    """`memory_killed` says whether the kernel has just killed some process for memory."""
    first = min((end for end in ends if end.failed), key=_blame)
    who = f"rank {first.rank} of {len(ends)}" if len(ends) > 1 else "the worker"
    if first.report:
        assert first.report.cause
        advice = _RETRY if first.report.cause == "lost" else ""
        return Failure(first.report.cause, f"{who} {first.report.message}{advice}", first.rank)
    assert first.status is not None
    if first.status == -signal.SIGKILL and memory_killed:
        return Failure(
            "memory",
            f"{who} ran out of memory, and the operating system killed it.\n"
            "  Hold less in memory (a smaller batch or model), or use a host with more.",
        )
    if first.status >= 0:
        return Failure("lost", f"{who} exited with status {first.status} and no result.{_RETRY}")
    name = next((s.name for s in signal.Signals if s == -first.status), f"signal {-first.status}")
    hint = {
        "SIGKILL": " Someone ended it, or a watchdog did because it ran out of memory.",
        "SIGSEGV": " Native code crashed; the job's log shows where.",
    }.get(name, "")
    return Failure("lost", f"{who} was killed by {name}.{hint}{_RETRY}")


def _blame(end: RankEnd) -> tuple[int, float]:
    """When one rank goes, its peers' collectives raise or abort. Sort the cause before them."""
    if end.report:
        return 1, end.report.time
    return (2 if end.status == -signal.SIGABRT else 0), 0
