"""One rank of a job: loads the call, runs it, and renames the result into place.

With `keep_warm` it then waits for the next job's call.
"""

import contextlib
import dataclasses
import gc
import inspect
import os
import queue
import re
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from remotetune.display.status import declare_job_log
from remotetune.env_vars import JOB_INBOX, JOB_OUTPUT, JOB_WORK
from remotetune.errors import TargetError, WorkerLostError
from remotetune.execution.host.system import context, rendezvous
from remotetune.execution.host.worker import accelerator_check
from remotetune.execution.host.worker.process_setup import ProcessSetup
from remotetune.execution.host.worker.reset import WorkerReset, flush_open_files
from remotetune.execution.jobs import protocol
from remotetune.execution.jobs.protocol import AttemptFolder, Report, Spec, WorkerRequest
from remotetune.execution.jobs.secrets import Masker
from remotetune.execution.serialization import exceptions, pickling
from remotetune.execution.storage import atomic
from remotetune.execution.transport import interpreter
from remotetune.full_disk import retry_if_disk_full

# After such an error a device may fail every later call of the process.
_DEVICE_ERROR = r"CUDA|CUBLAS|CUDNN|NCCL|(Xla|Jax)RuntimeError"


def main() -> None:
    gc.freeze()  # Neither a warm worker's collections nor the exit need look at our own modules.
    link = _NodeLink()
    reset, setup = WorkerReset(), ProcessSetup()
    # A process pool ends its children with SIGTERM.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    # A library may remember an earlier call's secrets, which no later result may store either.
    earlier: dict[str, str] = {}
    pid, is_first = os.getpid(), True
    while request := link.next_request():
        folder = AttemptFolder(Path(request.job), request.attempt)
        spec = Spec.load(folder.job / protocol.SPEC)
        # Set only now, secrets do not show in the process list's view of the environment.
        reset.set_env_vars(request.environ | request.secret)
        if is_first:
            rendezvous.prepare_jax(request.rank, spec.hosts)
        stop = context.StopSignal()
        own = request.inline | request.secret
        secrets = {name: value for name, value in earlier.items() if value not in own.values()}
        report, is_reusable = _serve(spec, folder, request, stop, secrets | own, setup)
        # Exit handlers may block in native code, where a Python signal handler never runs.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != pid:
            return
        if spec.keep_warm or spec.script:
            flush_open_files()
        if spec.keep_warm and not stop.event.is_set() and is_reusable:
            if obstacle := reset.clear([request.job, *request.content.values()]):
                print(f"remotetune: the worker is not kept warm: {obstacle}.", file=sys.stderr)
            else:
                setup.leave()
                report = dataclasses.replace(report, stays=True, sources=reset.sources())
        report.save_when_room(folder.report(request.rank))
        if not report.stays:
            return
        link.notify()
        named = {f"{name} in job {spec.job_id}": value for name, value in own.items()}
        earlier, is_first = secrets | named, False


def _serve(
    spec: Spec,
    folder: AttemptFolder,
    request: WorkerRequest,
    stop: context.StopSignal,
    secrets: dict[str, str],
    setup: ProcessSetup,
) -> tuple[Report, bool]:
    """Returns the report, and whether the process is fit for another call."""
    rank, output, work = request.rank, Path(request.output), folder.work(request.rank)
    context.enter(context.Context(spec.job_id, rank, spec.hosts, folder.number, output, stop))
    os.environ[JOB_OUTPUT] = str(output)
    os.environ[JOB_WORK] = "\n".join(map(str, folder.work_folders(rank, output)))
    os.environ[JOB_INBOX] = request.job if rank == 0 else ""
    declare_job_log()
    signal.signal(signal.SIGTERM, lambda *_: _on_sigterm(stop))
    if spec.gang:
        rendezvous.prepare_gloo(request.address)
    _enter_project(spec, work)

    pid = os.getpid()
    try:
        accelerator_check.prepare(spec)
        value = _run(spec, folder, request, setup)
        if rank == 0 and os.getpid() == pid:
            retry_if_disk_full(lambda: _store(value, folder.result(rank), secrets))
        return Report(time.time()), True
    except BaseException as error:
        if os.getpid() != pid:
            raise  # This is a child that the function forked, on its way out.
        report = _failure(error, spec, secrets, stopping=stop.event.is_set())
        if report.cause == "exception":
            raw = exceptions.pickled(error, secrets=secrets, work=work, project=spec.project)
            retry_if_disk_full(lambda: folder.result(rank).write_bytes(raw))
        is_broken = isinstance(error, accelerator_check.Unusable) or report.cause == "lost"
        return report, not (is_broken or re.search(_DEVICE_ERROR, report.message))


def _store(value: object, path: Path, secrets: dict[str, str]) -> None:
    with atomic.replacing(path) as file:
        pickling.dump(value, file, roots={"result": value}, secrets=secrets)


def _run(spec: Spec, folder: AttemptFolder, request: WorkerRequest, setup: ProcessSetup) -> Any:
    if spec.python != interpreter.python_version():
        raise TargetError(
            f"The function was sent from Python {spec.python}, and the host runs Python "
            f"{interpreter.python_version()}; a function cannot be sent between minor versions.\n"
            "  Use the same version on both."
        )

    def locate(location: str) -> Path:
        if "://" in location:
            import tempfile

            from remotetune import urls

            scratch = tempfile.mkdtemp(dir=folder.path, prefix=f"data-{request.rank}-")
            return urls.download(location, Path(scratch))
        digest, _, name = location.partition("/")
        return Path(request.content[digest], name)

    os.environ[protocol.LOADING_VARIABLE] = "1"
    with (folder.job / protocol.CALL).open("rb") as file:
        secrets = request.inline | request.secret
        call, definitions = pickling.load_call(file, secrets, locate, setup.before_load)
    del os.environ[protocol.LOADING_VARIABLE]
    definitions.install(spec.project, folder.work(request.rank))
    setup.after_load()
    function, args, kwargs = call
    value = function(*args, **kwargs)
    if inspect.iscoroutine(value):
        import asyncio

        return asyncio.run(value)
    return value


def _failure(error: BaseException, spec: Spec, secrets: dict[str, str], stopping: bool) -> Report:
    now = time.time()
    mask = Masker(secrets.values()).mask
    if isinstance(error, SystemExit):
        if stopping:
            return Report(now, "lost", "was stopped by SIGTERM, as at a preemption.")
        if spec.script:
            return Report(now, "error", mask(f"ended its script with sys.exit({error.code!r})."))
        return Report(now, "error", mask(f"called sys.exit({error.code!r}) instead of returning."))
    if isinstance(error, accelerator_check.Unusable):
        return Report(now, "error", str(error))
    if isinstance(error, WorkerLostError):
        return Report(now, "lost", mask(f"lost a process. {error}"))
    # Our own frames say nothing to the user.
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    error.with_traceback(frames)
    if isinstance(error, ModuleNotFoundError) and spec.packages:
        exceptions.add_note(
            error,
            "The host has the packages that requirements= names, or else those of the project's "
            "pyproject.toml or requirements.txt. Add this one there.",
        )
    elif isinstance(error, ModuleNotFoundError | FileNotFoundError):
        exceptions.add_note(
            error,
            "A job runs in a copy of the project, without empty folders and the files that are "
            "ignored or lie outside it. Pass those "
            f"{'with `run --data PATH`' if spec.script else 'as Data(path)'}.",
        )
    text = "".join(traceback.format_exception(error))
    return Report(now, "exception", mask(f"raised {type(error).__name__}.\n{text}"))


def _enter_project(spec: Spec, work: Path) -> None:
    cwd = work / spec.cwd
    cwd.mkdir(parents=True, exist_ok=True)
    os.chdir(cwd)
    inside = [str(work / entry) for entry in spec.sys_path if not os.path.isabs(entry)]
    if spec.packages:
        sys.path[:0] = inside
    else:  # Joining leaves an absolute entry, where the caller's packages are, as it is.
        sys.path[:] = [str(work / entry) for entry in spec.sys_path]
    # The function's own subprocesses import from the snapshot too.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*inside, os.getenv("PYTHONPATH")]))


def _on_sigterm(stop: context.StopSignal) -> None:
    if not stop.watched:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    # The interrupted code may hold the event's own lock.
    threading.Thread(target=stop.event.set).start()


class _NodeLink:
    """The socket that was standard input. It closes when the node dies."""

    def __init__(self) -> None:
        self._socket = os.dup(0)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        # When memory runs out, the kernel should pick the worker rather than the user's notebook.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("500")

    def next_request(self) -> WorkerRequest | None:
        """None if the worker is to exit."""
        line = self._lines.get()
        return WorkerRequest.from_json(line) if line else None

    def notify(self) -> None:
        """Wake the node, which otherwise learns of a call's end from the worker's."""
        os.write(self._socket, b".")

    def _listen(self) -> None:
        unread = b""
        with contextlib.suppress(OSError):
            while more := os.read(self._socket, 2**16):
                *lines, unread = (unread + more).split(b"\n")
                for line in lines:
                    self._lines.put(line)
        os.killpg(0, signal.SIGKILL)  # Nothing else would end this worker.
