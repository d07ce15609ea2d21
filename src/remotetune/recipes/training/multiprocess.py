"""Runs a function in a new process for each of this host's devices, and supervises those.

The caller's own script is not run again, so this works from a notebook and needs no main guard.
"""

import contextlib
import itertools
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from remotetune.cores import usable_cores
from remotetune.env_vars import rank_and_world_size
from remotetune.errors import RemoteTuneError, TrainingError, WorkerLostError
from remotetune.recipes.distributed.preemption import Stopped, handling_sigterm

T = TypeVar("T")

_POLL_SECONDS = 0.01
# How gloo and NCCL say that another process has gone. Its exit is the cause, and is told first.
_PEER_IS_GONE = ("by peer", "broken pipe", "remote process exited")
_SECONDS_FOR_THE_CAUSE = 3
_SECONDS_TO_EXIT = 10
_TO_RESUME = "Make the same call with this run's output. It goes on from its last checkpoint."


def on_each_device(work: Callable[[Path | None], T], count: int) -> T:
    """The main rank's result, or the first error. `work` gets the rendezvous file, if any."""
    with contextlib.closing(Processes(count)) as processes:
        return processes.run(work, is_last=True)


class Processes:
    """They all do each piece of work that they are given, one after another."""

    def __init__(self, count: int) -> None:
        self._calls, self._is_closed = 0, False
        # Of the latest call, by process.
        self._outcomes: dict[int, Any] = {}
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._each = [
                stack.enter_context(_started(self._folder, n, count)) for n in range(count)
            ]
            self._stack = stack.pop_all()

    def send(self, work: Callable[[Path | None], object], *, is_last: bool = False) -> None:
        if self._is_closed:
            raise WorkerLostError(
                "The devices' processes have ended, after an earlier error.\n"
                "  Make the Trainer again, and go on with load_state."
            )
        call = cloudpickle.dumps((work, is_last))
        self._calls, self._outcomes = self._calls + 1, {}
        for process in self._each:
            assert process.stdin
            pipe = Connection(os.dup(process.stdin.fileno()))
            with pipe, contextlib.suppress(BrokenPipeError):  # Its exit status will say why.
                pipe.send_bytes(call)

    def run(self, work: Callable[[Path | None], T], *, is_last: bool = False) -> T:
        self.send(work, is_last=is_last)
        is_signalled = threading.Event()

        def forward(number: int, _: object) -> None:
            is_signalled.set()
            for process in self._each:
                process.send_signal(number)

        try:
            with handling_sigterm(forward):
                result: T = self._wait()
        except Stopped:
            # A caller that has had no signal, such as a notebook, lives on.
            if not is_signalled.is_set():
                raise WorkerLostError(
                    f"A device's process was stopped by SIGTERM.\n  {_TO_RESUME}"
                ) from None
            raise
        except WorkerLostError:
            if is_signalled.is_set():  # Before the first step there is nothing to save.
                raise Stopped from None
            raise
        for process in self._each * is_last:  # Another host may still be reading its last message.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_EXIT)
        return result

    def are_in_step(self) -> bool:
        """After an error: whether all have left the call, so that none waits for another."""
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        with contextlib.suppress(WorkerLostError):
            while not self._is_closed and time.monotonic() < deadline:
                if self._collect():
                    return True
        return False

    def _wait(self) -> Any:
        while True:
            is_over = self._collect()
            for outcome in self._outcomes.values():
                if isinstance(outcome, BaseException):
                    raise outcome
            if is_over:
                return self._outcomes[0]

    def _collect(self) -> bool:
        """Whether every outcome is there. An error comes before the exits that it has caused."""
        time.sleep(_POLL_SECONDS)
        for index, process in enumerate(self._each):
            status, path = process.poll(), self._folder / f"{self._calls}.{index}"
            if path.exists():
                self._outcomes[index] = cloudpickle.loads(path.read_bytes())
                path.unlink()
                if isinstance(self._outcomes[index], BaseException):
                    break
            elif status is not None and index not in self._outcomes:
                raise _lost(index, status)
        return len(self._outcomes) == len(self._each)

    def close(self) -> None:
        self._is_closed = True
        self._stack.close()


@contextlib.contextmanager
def _started(folder: Path, index: int, count: int) -> Iterator[subprocess.Popen[bytes]]:
    host, hosts = rank_and_world_size()
    cores = int(os.environ.get("OMP_NUM_THREADS", "0").partition(",")[0]) or usable_cores()
    own = {
        "RANK": host * count + index,
        "WORLD_SIZE": hosts * count,
        "LOCAL_RANK": index,
        "LOCAL_WORLD_SIZE": count,
        "OMP_NUM_THREADS": max(1, cores // count),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    environ = {**os.environ, **{name: str(value) for name, value in own.items()}}
    if hosts == 1 and sys.platform == "linux":
        environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    code = f"from {__name__} import main; main()"
    command = [sys.executable, "-P", "-c", code, str(folder), str(index)]
    with subprocess.Popen(command, env=environ, stdin=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def _lost(index: int, status: int) -> WorkerLostError:
    how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
    hint = " The host may have run out of memory." * (status == -signal.SIGKILL)
    return WorkerLostError(f"The process of device {index} {how}.{hint}\n  {_TO_RESUME}")


def main() -> None:
    folder, index = Path(sys.argv[1]), int(sys.argv[2])
    # Ctrl-C reaches the caller too, which ends us.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    calls = queue.SimpleQueue[bytes]()
    threading.Thread(target=_listen, args=[calls], daemon=True).start()
    is_one_host = os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]
    for number in itertools.count(1):
        work, is_last = cloudpickle.loads(calls.get())
        outcome = _outcome(work, folder / "rendezvous" if is_one_host else None, index)
        (partial := folder / f"partial-{index}").write_bytes(cloudpickle.dumps(outcome))
        partial.replace(folder / f"{number}.{index}")
        if is_last:
            return


def _outcome(work: Callable[[Path | None], object], rendezvous: Path | None, index: int) -> object:
    try:
        return work(rendezvous)
    except (RemoteTuneError, Stopped) as error:
        return error
    except Exception as error:  # Another library's error may not survive pickling.
        if any(sign in str(error).lower() for sign in _PEER_IS_GONE):
            time.sleep(_SECONDS_FOR_THE_CAUSE)
        return TrainingError(f"The process of device {index} failed.\n{traceback.format_exc()}")


def _listen(calls: "queue.SimpleQueue[bytes]") -> None:
    """The process dies with its caller."""
    with contextlib.suppress(EOFError, OSError), Connection(os.dup(sys.stdin.fileno())) as pipe:
        while True:
            calls.put(pipe.recv_bytes())
    os._exit(1)
