"""One try at a job: gets each host ready, runs the workers, and collects what they leave."""

import contextlib
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from remotetune.execution.host.node.main import EXIT_SECONDS, GRACE_SECONDS, Node, RankDir
from remotetune.execution.host.supervisor.allocators.base import AllocatedNode, Wait
from remotetune.execution.host.supervisor.job_log import JobLog
from remotetune.execution.jobs import messages, protocol
from remotetune.execution.jobs.failures import Failure, RankEnd, diagnose
from remotetune.execution.jobs.logs import notice
from remotetune.execution.jobs.protocol import AttemptFolder, EnvVars, Spec
from remotetune.execution.storage import digests
from remotetune.execution.storage.file_service import FileService
from remotetune.execution.transport import rpc, transfer
from remotetune.full_disk import retry_if_disk_full

# How often a host's output is copied to the job's folder, where it outlasts that host.
MIRROR_SECONDS = 5
# A killed rank's peers can notice its death before we do.
_PEER_SECONDS = 0.25
_POLL_SECONDS = 0.02
# More than a heartbeat or a log moves in `EXIT_SECONDS`.
_BUSY_BYTES = 2**20

Interruption = Callable[[], Failure | None]


@dataclass(frozen=True)
class _Rank:
    number: int
    node: Node
    address: str
    dir: RankDir
    # The name of its output folder, both in its own folder and in the job's.
    output: str

    @property
    def output_path(self) -> str:
        return f"{self.dir.folder}/{self.output}"


def retire(nodes: Sequence[Node]) -> None:
    """End their waiting workers."""
    for step in ("dismiss", "retire"):
        for node in nodes:
            with contextlib.suppress(rpc.Dropped):
                getattr(node, step)()


class Attempt:
    def __init__(self, folder: AttemptFolder, spec: Spec, log: JobLog) -> None:
        self._folder = folder
        self._spec = spec
        self._log = log
        self._disk = FileService(folder.job.parents[1])
        self._inbox = messages.Inbox(folder.job)
        # How many bytes of the inbox rank 0's host has, if it has a folder of its own.
        self._relayed = 0
        self._ranks: list[_Rank] = []
        self._ends = [RankEnd(rank, None, None) for rank in range(spec.hosts)]
        # Whether every worker has stayed for the next job.
        self.is_warm = False

    def prepare(self, nodes: Sequence[AllocatedNode], env_vars: EnvVars, wait: Wait) -> None:
        retry_if_disk_full(lambda: self._enter(nodes, env_vars))
        for rank in self._ranks:
            if not rank.dir.shared:
                pause = functools.partial(wait, "its files to reach every host")
                retry_if_disk_full(functools.partial(self._send_files, rank, pause))
        while not all([rank.node.install() for rank in self._ranks]):  # noqa: C419
            wait(protocol.INSTALLING)
        # All jobs take hosts in one order, so that no two hold what the other waits for.
        for rank in sorted(self._ranks, key=lambda rank: (rank.dir.host, rank.address)):
            while not rank.node.claim():
                wait(f"another job to free the accelerator of {rank.dir.host}")
                time.sleep(0.1)

    def run(self, interruption: Interruption) -> Failure | None:
        """Afterwards no worker runs, and the value or exception is in the job's folder."""
        nodes = [rank.node for rank in self._ranks]
        # Old and new workers could not join one process group.
        if self._spec.keep_warm and not all(node.is_up_to_date() for node in nodes):
            retire(nodes)
        rdzv = self._ranks[0].node.reserve_ports(self._ranks[0].address)
        keep = False
        try:
            for rank in self._ranks:
                rank.node.start(self._folder.number, rdzv, rank.address, rank.output_path)
            with self._mirroring():
                failure = self._watch(interruption)
                if not (keep := self._all_warm(failure)):
                    self._wind_down(failure, interruption)
        finally:
            self._on_each(lambda rank: self._log.write(rank.node.finish(keep)))
        self._on_each(lambda rank: retry_if_disk_full(lambda: self._collect(rank, failure)))
        self.is_warm = keep and not any(end.dropped for end in self._ends)
        # Without its host, a rank's result is as good as never made.
        lacking = self._ends if failure is None else [self._ends[failure.rank]]
        if (not failure or failure.cause == "exception") and any(end.dropped for end in lacking):
            return diagnose(self._ends)
        return failure

    def leave(self) -> None:
        """No attempt follows, so the hosts need not keep their copies."""
        self._on_each(lambda rank: rank.node.leave())

    def _enter(self, nodes: Sequence[AllocatedNode], env_vars: EnvVars) -> None:
        mark = self._folder.job / f".mark-{os.urandom(8).hex()}"
        mark.touch()
        try:
            rank_dirs = [
                each.node.enter(self._spec, n, mark.name, None if each.has_env_vars else env_vars)
                for n, each in enumerate(nodes)
            ]
        finally:
            mark.unlink()
        all_shared = all(rank_dir.shared for rank_dir in rank_dirs)
        for number, (each, rank_dir) in enumerate(zip(nodes, rank_dirs, strict=True)):
            output = protocol.OUTPUT + ("" if all_shared or number == 0 else f"-{number}")
            self._ranks.append(_Rank(number, each.node, each.address, rank_dir, output))

    def _send_files(self, rank: _Rank, pause: transfer.Pause) -> None:
        """Give a host the job's files, and the output of the attempts before."""
        for digest in self._spec.content:
            if not rank.node.holds(digest) and (folder := self._disk.folder(digest)):
                transfer.stage(digests.everything(folder), rank.node, pause)
        ours, theirs = self._folder.job, rank.dir.folder
        with (ours / protocol.CALL).open("rb") as call:
            transfer.put(call, rank.node, f"{theirs}/{protocol.CALL}", pause=pause)
        transfer.mirror(self._disk, f"{ours}/{rank.output}", rank.node, rank.output_path, pause)
        self._relay(rank)

    def _watch(self, interruption: Interruption) -> Failure | None:
        while not (failure := interruption()):
            self._on_each(self._poll)
            if any(end.failed for end in self._ends):
                if self._spec.hosts > 1:
                    time.sleep(_PEER_SECONDS)
                    self._on_each(self._poll)
                return diagnose(self._ends)
            if all(end.report for end in self._ends):
                return None
        return failure

    def _all_warm(self, failure: Failure | None) -> bool:
        """A rank that has raised may have left the collectives in any state."""
        if failure and (self._spec.hosts > 1 or failure.cause not in ("exception", "error")):
            return False
        return all(end.report and end.report.stays and not end.gone for end in self._ends)

    def _wind_down(self, failure: Failure | None, interruption: Interruption) -> None:
        if self._spec.keep_warm:
            self._on_each(lambda rank: rank.node.decline_warm())
        # A lone worker that has reported is on its way out, and may be flushing a tracker.
        if failure and (self._spec.hosts > 1 or not self._ends[0].report):
            self._on_each(lambda rank: rank.node.terminate())
            self._all_exit(GRACE_SECONDS, unless=lambda: None)
            return
        moved = self._moved()
        while not self._all_exit(EXIT_SECONDS, unless=interruption):
            # A thread that saves or uploads is waited for. One that idles would hold the chips.
            before, moved = moved, self._moved()
            if moved - before < _BUSY_BYTES or interruption():
                detail = "the function has ended, and a thread or process of its own is cut short."
                self._log.write(notice(detail))
                return

    def _moved(self) -> int:
        return sum(end.moved for end in self._ends)

    def _all_exit(self, seconds: float, unless: Interruption) -> bool:
        deadline = time.monotonic() + seconds
        while not all(end.gone for end in self._ends):
            if time.monotonic() > deadline or unless():
                return False
            self._on_each(self._poll)
        return True

    def _poll(self, rank: _Rank) -> None:
        output, self._ends[rank.number] = rank.node.poll(_POLL_SECONDS / self._spec.hosts)
        self._log.write(output)
        with contextlib.suppress(OSError):  # The next poll tries again.
            self._relay(rank)

    def _relay(self, rank: _Rank) -> None:
        """Pass on new messages, and note which were received, for an attempt on another host."""
        if rank.number or rank.dir.shared:
            return
        lines, end = [], self._relayed
        while line := self._inbox.line_at(end):
            lines.append(line)
            end += len(line)
        if end and (lines or self._inbox.position() < end):
            self._inbox.advance(rank.node.relay(lines, self._inbox.position()))
            self._relayed = end

    @contextlib.contextmanager
    def _mirroring(self) -> Iterator[None]:
        done = threading.Event()

        def repeat() -> None:
            while not done.wait(MIRROR_SECONDS):
                for rank in self._reachable():
                    # The copy at the end is the one that must not fail.
                    with contextlib.suppress(rpc.Dropped, OSError):
                        self._mirror(rank)

        thread = threading.Thread(target=repeat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _mirror(self, rank: _Rank) -> None:
        if not rank.dir.shared:
            ours = f"{self._folder.job}/{rank.output}"
            transfer.mirror(rank.node, rank.output_path, self._disk, ours)

    def _collect(self, rank: _Rank, failure: Failure | None) -> None:
        self._mirror(rank)
        raised = failure and failure.cause == "exception" and failure.rank == rank.number
        if raised or (failure is None and rank.number == 0):
            result = AttemptFolder(Path(rank.dir.folder), self._folder.number).result(rank.number)
            kept = self._folder.job / (protocol.EXCEPTION if raised else protocol.VALUE)
            if rank.dir.shared:
                result.rename(kept)
            else:
                with transfer.reader(rank.node, str(result)) as file:
                    transfer.put(file, self._disk, str(kept))

    def _reachable(self) -> list[_Rank]:
        return [rank for rank in self._ranks if not self._ends[rank.number].dropped]

    def _on_each(self, action: Callable[[_Rank], object]) -> None:
        """If a rank's host is lost, note that and go on with the others."""
        for rank in self._reachable():
            try:
                action(rank)
            except rpc.Dropped as error:
                end = self._ends[rank.number]
                self._ends[rank.number] = dataclasses.replace(end, dropped=str(error))
