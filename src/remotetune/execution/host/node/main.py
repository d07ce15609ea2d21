"""Manages one rank on its host, as the supervisor directs: packages, chips and the worker.

When its link to the supervisor closes, it ends everything that it has started.
"""

import contextlib
import dataclasses
import os
import platform
import shutil
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

from remotetune.errors import TargetError
from remotetune.execution.host.node import workdir_cleanup, worker_process
from remotetune.execution.host.node.device_locks import DeviceLocks
from remotetune.execution.host.node.script_outputs import WrittenFiles
from remotetune.execution.host.node.worker_process import WorkerProcess
from remotetune.execution.host.system import process_tree, rendezvous, warm_pool
from remotetune.execution.jobs import messages, outputs, protocol
from remotetune.execution.jobs.failures import RankEnd
from remotetune.execution.jobs.protocol import AttemptFolder, EnvVars, Report, Spec, WorkerRequest
from remotetune.execution.storage import atomic, digests, locks
from remotetune.execution.storage.file_service import FileService
from remotetune.execution.transport import interpreter, rpc
from remotetune.full_disk import retry_if_disk_full
from remotetune.installation import PACKAGE

if TYPE_CHECKING:
    from remotetune.execution.host.node.installer import Installer

GRACE_SECONDS = 10
# How long a worker may stay after its function has ended, with nothing to save or send.
EXIT_SECONDS = 60


@dataclass(frozen=True)
class RankDir:
    """Where a rank works. If `shared`, that is the job's own folder, and nothing is copied."""

    host: str
    folder: str
    shared: bool


def main() -> None:
    serve(Path(sys.argv[1]), sys.stdin.buffer, sys.stdout.buffer)


def serve(home: Path, requests: IO[bytes], replies: IO[bytes]) -> None:
    node = Node(home)
    with reaping(node):
        rpc.serve_streams(node, requests, replies)


@contextlib.contextmanager
def reaping(node: "Node") -> Iterator[None]:
    process_tree.adopt_orphans()
    # A scheduler's or a shutdown's signal is meant for the function.
    signal.signal(signal.SIGTERM, lambda *_: node.shut_down())
    try:
        yield
    finally:
        process_tree.end(GRACE_SECONDS)


class Node(FileService):
    def __init__(self, home: Path, env_vars: EnvVars | None = None) -> None:
        super().__init__(home)
        self._env_vars = env_vars or EnvVars({}, {})
        self._holding = contextlib.ExitStack()
        self._installer: Installer | None = None
        self._locks: DeviceLocks | None = None
        self._worker: WorkerProcess | None = None
        # The worker between two jobs, and the files that it has loaded code from.
        self._waiting: WorkerProcess | None = None
        self._sources: list[str] = []
        self._written: WrittenFiles | None = None
        self._shutting_down = False
        self._moved = 0

    def enter(self, spec: Spec, rank: int, mark: str, env_vars: EnvVars | None) -> RankDir:
        """`mark` names a file that the supervisor has just made in the job's folder."""
        self._spec, self._rank = spec, rank
        self._installer = self._written = None
        self._env_vars = env_vars or self._env_vars
        self._folder = self._home / "jobs" / spec.job_id
        shared = os.path.exists(self._folder / mark)
        if not shared:
            self._folder = atomic.private(self._home / "ranks", f"{spec.job_id}-{rank}")
            self._holding.close()
            self._holding.enter_context(locks.holding(self._folder / protocol.SUPERVISOR_LOG))
            spec.save(self._folder / protocol.SPEC)
        return RankDir(platform.node(), str(self._folder), shared)

    def install(self) -> bool:
        """Start on the environment, and say whether it is ready."""
        if not (packages := self._spec.packages):
            return True
        from remotetune.execution.host.node.installer import Installer  # A tenth of our start-up.

        self._installer = self._installer or Installer(
            self._home, packages, self._env_vars, os.environ, layered=self._spec.container
        )
        return self._installer.wait(0.05)

    def claim(self) -> bool:
        """Try to take the rank's chips."""
        if not self._spec.claim:
            return True
        visible = self._env_vars.plain.get("CUDA_VISIBLE_DEVICES")
        self._locks = self._locks or DeviceLocks(self._spec.claim, visible)
        if not (taken := self._locks.take()):
            warm_pool.dismiss(self._home, with_chips=True)
        return taken

    def is_warm(self) -> bool:
        """Whether a worker waits. What it prints between jobs belongs to none, and is dropped."""
        if not self._waiting or self._shutting_down:
            return False
        self._waiting.output(0)
        return self._waiting.status() is None

    def is_up_to_date(self) -> bool:
        """Whether a worker waits that has nothing loaded which has since changed."""
        if not (self._waiting and self.is_warm()):
            return False
        try:
            return all(os.stat(path).st_ctime < self._waiting.started for path in self._sources)
        except OSError:
            return False

    def dismiss(self) -> None:
        """Ask the waiting worker to exit. Several ranks may wait for each other as they do."""
        if self._waiting:
            self._waiting.dismiss(0)

    def retire(self) -> None:
        if worker := self._waiting:
            self._waiting = None
            worker.dismiss(EXIT_SECONDS)
            worker.finish(GRACE_SECONDS)

    def reserve_ports(self, address: str) -> rendezvous.Rendezvous:
        return rendezvous.reserve_ports(address)

    def start(self, number: int, rdzv: rendezvous.Rendezvous, address: str, output: str) -> None:
        spec, rank = self._spec, self._rank
        self._attempt, self._output = AttemptFolder(self._folder, number), Path(output)
        python, environ = self._interpreter()
        environ |= rendezvous.rank_env_vars(rdzv, rank, spec.hosts, gang=spec.gang)
        environ |= (self._locks.env_vars() if self._locks else {}) | worker_process.SETTINGS
        places = {digest: self._staged(digest) for digest in spec.content}
        command = interpreter.python_command("remotetune.execution.host.worker.main", python=python)
        # Python starts while the project is being copied.
        worker = self._waiting = self._waiting or WorkerProcess(command, environ)
        self._project = digests.everything(places[spec.bundle]) if spec.bundle else {}
        retry_if_disk_full(self._copy_project)
        if spec.script:
            own = Path(output, f"rank-{rank}" if rank else "")
            self._written = WrittenFiles(self._attempt.work(rank), spec.cwd, self._project, own)
            self._written.restore(other_ranks=rank == 0 and spec.hosts > 1)
        folders = {digest: str(path) for digest, path in places.items()}
        secrets = self._env_vars.secret, self._env_vars.inline
        job = str(self._folder)
        worker.start_call(
            WorkerRequest(job, number, rank, environ, *secrets, folders, output, address)
        )
        self._worker, self._waiting = worker, None

    def poll(self, seconds: float) -> tuple[bytes, RankEnd]:
        """New lines of the log, and the worker's status."""
        assert self._worker
        output = self._worker.output(seconds)
        if self._written:
            self._written.keep_up()
        # In this order: a worker that has exited has written its report, if it ever will.
        status, path = self._worker.status(), self._attempt.report(self._rank)
        report = Report.load(path) if path.exists() else None
        if report:  # They mean nothing on another host.
            self._sources, report = report.sources, dataclasses.replace(report, sources=[])
        self._moved = max(self._moved, self._worker.bytes_moved()) if report else 0
        killed = self._worker.memory_killed()
        return output, RankEnd(self._rank, report, status, killed, moved=self._moved)

    def relay(self, lines: list[bytes], position: int) -> int:
        """Add to this host's copy of the inbox, and return how far the job has read it."""
        inbox = messages.Inbox(self._folder)
        inbox.advance(position)
        for line in lines:
            inbox.append(line)
        return inbox.position()

    def terminate(self) -> None:
        if self._worker:
            self._worker.terminate()

    def decline_warm(self) -> None:
        """A worker that has offered to stay exits after all, as another rank's does."""
        if self._worker:
            self._worker.dismiss(0)

    def shut_down(self) -> None:
        self._shutting_down = True
        self.terminate()

    def is_shutting_down(self) -> bool:
        return self._shutting_down

    def finish(self, keep: bool) -> bytes:
        """End the attempt's processes unless they are to stay, and return the log's last lines."""
        if not (worker := self._worker):
            return b""
        self._worker, self._waiting = None, worker if keep else None
        output = worker.rest_of_call() if keep else worker.finish(GRACE_SECONDS)
        if self._written:
            self._written.finish()
        with contextlib.suppress(OSError):  # A leftover file is no reason to lose a result.
            workdir_cleanup.remove_copies(self._attempt, self._rank, self._project)
        note = workdir_cleanup.keep_misplaced(self._attempt, self._rank, self._spec, self._output)
        return output + note

    def leave(self) -> None:
        """Remove a folder of our own, whose result and output the supervisor has."""
        if self._folder.parent.name == "ranks" and not outputs.misplaced(self._folder):
            shutil.rmtree(self._folder, ignore_errors=True)

    def _copy_project(self) -> None:
        shutil.rmtree(self._attempt.work(self._rank), ignore_errors=True)
        digests.copy(self._project, self._attempt.work(self._rank))

    def _staged(self, digest: str) -> Path:
        if folder := self.folder(digest):
            return folder
        raise TargetError(
            "a file that was sent for it has since been overwritten by a job, or pruned.\n"
            "  Submit it again, and copy a Data file before writing to it."
        )

    def _interpreter(self) -> tuple[str, dict[str, str]]:
        """The worker's Python, and its environment variables."""
        environ = dict(os.environ)
        if not self._spec.container:  # Caches go where the jobs do, whatever named that place.
            environ["REMOTETUNE_HOME"] = str(self._home)
        if not self._installer:
            return sys.executable, environ | self._env_vars.plain
        folder = self._installer.folder
        environ.pop("PYTHONHOME", None)
        # The function's subprocesses find a shipped remotetune, and none of the host's packages.
        root = PACKAGE.parent
        shipped = self._spec.container or root.parent.name == "runtime"
        environ["PYTHONPATH"] = str(root) if shipped else ""
        environ |= self._env_vars.plain
        environ["PATH"] = f"{folder / 'bin'}{os.pathsep}{environ.get('PATH', os.defpath)}"
        return str(folder / "bin/python"), environ | {"VIRTUAL_ENV": str(folder)}
