"""Runs a function in a new process for each of this host's devices, and supervises those.

The caller's own script is not run again, so this works from a notebook and needs no main guard.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from remotetune.cores import usable_cores
from remotetune.env_vars import rank_and_world_size
from remotetune.errors import RemoteTuneError, TrainingError, WorkerLostError
from remotetune.recipes.distributed.preemption import Stopped, handling_sigterm

T = TypeVar("T")

_POLL_SECONDS = 0.02
# How gloo and NCCL say that another process has gone. Its exit is the cause, and is told first.
_PEER_IS_GONE = ("by peer", "broken pipe", "remote process exited")
_SECONDS_FOR_THE_CAUSE = 3
_SECONDS_TO_EXIT = 10
_TO_RESUME = "Make the same call with this run's output. It goes on from its last checkpoint."


def on_each_device(work: Callable[[Path | None], T], count: int) -> T:
    """The main rank's result, or the first error. `work` gets the rendezvous file, if any."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        processes = [stack.enter_context(_started(folder, n, count)) for n in range(count)]
        call = cloudpickle.dumps(work)
        for process in processes:
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):  # Its exit status will say what happened.
                process.stdin.write(call)
                process.stdin.flush()
        is_signalled = threading.Event()

        def forward(number: int, _: object) -> None:
            is_signalled.set()
            for process in processes:
                process.send_signal(number)

        stack.enter_context(handling_sigterm(forward))
        try:
            result: T = _wait(folder, processes)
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
        for process in processes:  # Another host may still be reading its last message.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_EXIT)
        return result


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


def _wait(folder: Path, processes: Sequence[subprocess.Popen[bytes]]) -> Any:
    results: dict[int, Any] = {}
    while len(results) < len(processes):
        time.sleep(_POLL_SECONDS)
        for index, process in enumerate(processes):
            status, path = process.poll(), folder / f"outcome-{index}.pkl"
            if index in results or (status is None and not path.exists()):
                continue
            if not path.exists():
                raise _lost(index, process.returncode)
            results[index] = cloudpickle.loads(path.read_bytes())
            if isinstance(results[index], BaseException):
                raise results[index]
    return results[0]


def _lost(index: int, status: int) -> WorkerLostError:
    how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
    hint = " The host may have run out of memory." * (status == -signal.SIGKILL)
    return WorkerLostError(f"The process of device {index} {how}.{hint}\n  {_TO_RESUME}")


def main() -> None:
    folder, index = Path(sys.argv[1]), int(sys.argv[2])
    # Ctrl-C reaches the caller too, which ends us.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    work = cloudpickle.load(sys.stdin.buffer)
    threading.Thread(target=_die_with_caller, daemon=True).start()
    is_one_host = os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]
    try:
        outcome = work(folder / "rendezvous" if is_one_host else None)
    except (RemoteTuneError, Stopped) as error:
        outcome = error
    except Exception as error:  # Another library's error may not survive pickling.
        outcome = TrainingError(f"The process of device {index} failed.\n{traceback.format_exc()}")
        if any(sign in str(error).lower() for sign in _PEER_IS_GONE):
            time.sleep(_SECONDS_FOR_THE_CAUSE)
    (partial := folder / f"partial-{index}").write_bytes(cloudpickle.dumps(outcome))
    partial.replace(folder / f"outcome-{index}.pkl")


def _die_with_caller() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
