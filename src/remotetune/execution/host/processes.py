"""Starts workers, copies their output to the log, and ends them with all that they started."""

import codecs
import contextlib
import ctypes
import os
import re
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

import psutil

from remotetune.execution import protocol
from remotetune.execution.logs import Piece, Stream
from remotetune.execution.protocol import AttemptFolder, Variables
from remotetune.execution.secrets import Masker

VMSTAT = Path("/proc/vmstat")

_PR_SET_CHILD_SUBREAPER = 36


class Workers:
    """The processes of one attempt."""

    def __init__(self, log: IO[bytes]) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self._log = log
        self._selector = selectors.DefaultSelector()
        # Without a reaper to fall back on, a worker's children are known only while it lives.
        self._descendants: set[psutil.Process] = set()
        if sys.platform == "linux":
            # Orphans become our children, so even a daemon that the function starts is found.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def start(self, folder: AttemptFolder, variables: Variables) -> None:
        rank = len(self.processes)
        libraries = {name: value for name, value in os.environ.items() if name == "PYTHONPATH"}
        process = subprocess.Popen(
            protocol.python_command(
                "remotetune.execution.host.worker", folder.job, folder.number, rank
            ),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env=libraries | variables.plain | _WORKER_SETTINGS,
            start_new_session=True,
        )
        self.processes.append(process)
        assert process.stdin and process.stdout and process.stderr
        with contextlib.suppress(BrokenPipeError):  # Its exit status will say what happened.
            process.stdin.write(Variables({}, variables.secret).to_json() + b"\n")
        self._selector.register(
            process.stdout, selectors.EVENT_READ, _Pipe(rank, "stdout", variables)
        )
        self._selector.register(
            process.stderr, selectors.EVENT_READ, _Pipe(rank, "stderr", variables)
        )

    def pump(self, seconds: float) -> bool:
        """Wait up to `seconds` for output, log it, and say whether there was any."""
        if not self._selector.get_map():
            time.sleep(min(seconds, 0.002))
            return False
        ready = self._selector.select(seconds)
        for key, _ in ready:
            raw = os.read(key.fd, 2**16)
            self._log.write(key.data.encode(raw))
            if not raw:
                self._selector.unregister(key.fileobj)
        return bool(ready)

    def terminate(self) -> None:
        self._descendants.update(psutil.Process().children(recursive=True))
        for process in self.processes:
            process.terminate()

    def wait(self, seconds: float, unless: Callable[[], object] = lambda: False) -> bool:
        """Whether all workers exit within `seconds`."""
        deadline = time.monotonic() + seconds
        while any(process.poll() is None for process in self.processes):
            if time.monotonic() > deadline or unless():
                return False
            self.pump(0.02)
        return True

    def finish(self, grace: float) -> None:
        """Kill the workers. What they started gets SIGTERM, and `grace` seconds before SIGKILL."""
        for process in self.processes:
            process.kill()
            process.wait()
        for sent in (signal.SIGTERM, signal.SIGKILL):
            left = self._descendants.union(psutil.Process().children(recursive=True))
            for descendant in left:
                with contextlib.suppress(psutil.Error):
                    descendant.send_signal(sent)
            psutil.wait_procs(left, timeout=grace)
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        while self.pump(0):
            pass
        self._selector.close()


# Output shows at once, and a crash in native code leaves a traceback.
_WORKER_SETTINGS = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "PYTHONIOENCODING": "utf-8"}


class _Pipe:
    def __init__(self, rank: int, stream: Stream, variables: Variables) -> None:
        self._rank = rank
        self._stream: Stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._masker = Masker(variables.secret.values())

    def encode(self, raw: bytes) -> bytes:
        """The log's line for what was read. Nothing read means that the pipe has closed."""
        text = self._masker.feed(self._decoder.decode(raw, final=not raw), final=not raw)
        return Piece(self._rank, self._stream, text).encode() if text else b""


def memory_kills() -> int:
    """How many processes Linux has killed for lack of memory, in containers too."""
    with contextlib.suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)$", VMSTAT.read_text(), re.MULTILINE):
            return int(count[1])
    return 0
