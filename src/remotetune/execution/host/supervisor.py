"""Sees one job through on the host: attempts, the time limit, cancellation and the final state.

It runs apart from the caller, so none of this depends on the caller staying alive.
"""

import contextlib
import math
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import IO

from remotetune.execution import content, protocol
from remotetune.execution.host import distributed
from remotetune.execution.host.failures import Failure, RankEnd, diagnose
from remotetune.execution.host.processes import Workers, memory_kills
from remotetune.execution.logs import Piece, Stream
from remotetune.execution.protocol import AttemptFolder, JobStatus, Report, Spec, State, Variables

GRACE_SECONDS = 10
# How long a worker may take to exit after its function has ended.
_EXIT_SECONDS = 60
# A killed rank's peers can notice its death before we do.
_SETTLE_SECONDS = 0.25


def main() -> None:
    folder = Path(sys.argv[1])
    variables = Variables.from_json(sys.stdin.buffer.read())
    with (folder / protocol.LOG).open("ab", buffering=0) as log:
        _Supervisor(folder, variables, log).run().save(folder / protocol.STATE)


class _Supervisor:
    def __init__(self, folder: Path, variables: Variables, log: IO[bytes]) -> None:
        self._folder = folder
        self._variables = variables
        self._log = log
        self._spec = Spec.from_json((folder / protocol.SPEC).read_bytes())
        self._deadline = time.monotonic() + (self._spec.timeout or math.inf)
        self._files = content.everything(Path(self._spec.bundle)) if self._spec.bundle else {}
        self._shutting_down = False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_shutting_down", True))

    def run(self) -> State:
        State(JobStatus.RUNNING).save(self._folder / protocol.STATE)
        attempts = self._spec.retries + 1
        for number in range(attempts):
            attempt = AttemptFolder(self._folder, number)
            failure = self._interruption() or self._attempt(attempt)
            with contextlib.suppress(OSError):  # A leftover file is no reason to lose a result.
                self._tidy(attempt)
            if failure is None:
                attempt.result(0).rename(self._folder / protocol.VALUE)
                return State(JobStatus.SUCCEEDED)
            if failure.cause != "lost" or self._shutting_down or number + 1 == attempts:
                break
            reason = failure.message.partition("\n")[0]
            self._say(f"{reason} Starting attempt {number + 2} of {attempts}.")
        assert failure
        self._say(failure.message.rstrip(), "verdict")
        if failure.cause == "exception":
            attempt.result(failure.rank).rename(self._folder / protocol.EXCEPTION)
        status = JobStatus.CANCELLED if failure.cause == "cancelled" else JobStatus.FAILED
        prefix = f"on attempt {number + 1} of {attempts}, " if number else ""
        return State(status, failure.cause, prefix + failure.message)

    def _attempt(self, attempt: AttemptFolder) -> Failure | None:
        workers = Workers(self._log)
        ranks = distributed.rank_variables(self._spec.hosts, gang=self._spec.gang)
        for rank, settings in enumerate(ranks):
            content.copy(self._files, attempt.work(rank), writable=True)
            variables = Variables(self._variables.plain | settings, self._variables.secret)
            workers.start(attempt, variables)
        failure = self._watch(attempt, workers)
        # A lone worker that has reported is on its way out, and may be flushing a tracker.
        if failure and (self._spec.hosts > 1 or not attempt.report(0).exists()):
            workers.terminate()
            workers.wait(GRACE_SECONDS)
        elif not workers.wait(_EXIT_SECONDS, unless=self._interruption):
            self._say("the function has ended, and a thread or process of its own is cut short.")
        workers.finish(GRACE_SECONDS)
        return failure

    def _watch(self, attempt: AttemptFolder, workers: Workers) -> Failure | None:
        kills, counted_at = [memory_kills()] * 3, time.monotonic()
        while not (interruption := self._interruption()):
            workers.pump(0.02)
            ends = _ends(attempt, workers)
            if any(end.failed for end in ends):
                if self._spec.hosts > 1:
                    time.sleep(_SETTLE_SECONDS)
                return diagnose(_ends(attempt, workers), memory_killed=memory_kills() > kills[0])
            if all(end.report for end in ends):
                return None
            # Only a kill in the last seconds can explain ours; freeing a large process takes a few.
            if time.monotonic() > counted_at + 10:
                kills, counted_at = [*kills[1:], memory_kills()], time.monotonic()
        return interruption

    def _interruption(self) -> Failure | None:
        if (self._folder / protocol.CANCEL).exists():
            return Failure("cancelled", "it was cancelled.")
        if time.monotonic() > self._deadline:
            return Failure(
                "timeout",
                f"it ran past its timeout of {self._spec.timeout:g} s and was stopped.\n"
                "  Raise timeout, or leave it out.",
            )
        if self._shutting_down:
            return Failure("lost", "its supervisor received SIGTERM, as at a shutdown.")
        return None

    def _tidy(self, attempt: AttemptFolder) -> None:
        """Remove the copies of the project and of fetched data, but nothing the function wrote."""
        for fetched in attempt.path.glob("data-*"):
            shutil.rmtree(fetched, ignore_errors=True)
        for rank in range(self._spec.hosts):
            work = attempt.work(rank)
            for folder, _, names in os.walk(work, topdown=False):
                for path in (Path(folder, name) for name in names):
                    ours = path.relative_to(work).as_posix() in self._files
                    if path.suffix == ".pyc" or (ours and content.untouched(path)):
                        path.unlink()
                if not os.listdir(folder):
                    os.rmdir(folder)
            if work.exists():
                self._say(
                    f"files that the job wrote in its working folder are kept in {work}. "
                    "Write to context().output_dir to get them with download()."
                )

    def _say(self, message: str, stream: Stream = "stderr") -> None:
        self._log.write(Piece(None, stream, f"remotetune: {message}\n").encode())


def _ends(attempt: AttemptFolder, workers: Workers) -> list[RankEnd]:
    ends = []
    for rank, process in enumerate(workers.processes):
        # In this order: a worker that has exited has written its report, if it ever will.
        status, path = process.poll(), attempt.report(rank)
        ends.append(
            RankEnd(rank, Report.from_json(path.read_bytes()) if path.exists() else None, status)
        )
    return ends
