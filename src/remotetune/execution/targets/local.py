"""The `local` target: a subprocess on this machine."""

import fcntl
import os
import shutil
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO

from remotetune.accelerators import Accelerator
from remotetune.errors import JobNotFoundError, TargetError
from remotetune.execution import content, protocol, records
from remotetune.execution.environment import machine_settings
from remotetune.execution.protocol import JobStatus, Spec, State, Variables
from remotetune.execution.targets.base import Placement
from remotetune.execution.targets.hardware import find_chips

CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}

# The supervisor holds a lock on this file for as long as it lives, and writes its errors to it.
_SUPERVISOR = "supervisor.log"


class LocalTarget:
    name = "local"

    def place(self, accelerator: Accelerator | None, hosts: int) -> Placement:
        rehearse = "  To rehearse it on this machine's CPU, pass target='simulate'."
        if hosts > 1:
            asked = f"{accelerator.name} on {hosts} hosts" if accelerator else f"{hosts} hosts"
            raise TargetError(f"The job asks for {asked}, and the local target is one.\n{rehearse}")
        cores = os.cpu_count() or 1
        if accelerator and accelerator.kind == "cpu":
            return Placement(machine_settings(), CPU_ONLY, cores)
        chips = find_chips()
        if accelerator is None:
            return Placement(machine_settings(), {}, 1 if chips else cores)
        matching = [chip for chip in chips if chip.satisfies(accelerator)][: accelerator.chips]
        if len(matching) < accelerator.chips:
            raise TargetError(
                f"The job asks for {accelerator.name}, and this machine (target 'local') has "
                f"{', '.join(chip.name for chip in chips) or 'no accelerator'}.\n{rehearse}\n"
                "  To use what is here, pass accelerator='auto' or accelerator='cpu'."
            )
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(chip.id for chip in matching)}
        return Placement(machine_settings(), visible if accelerator.kind == "gpu" else {}, 1)

    def stage(self, files: content.Files) -> str:
        return str(content.store(files, records.private_folder("content")))

    def start(
        self, spec: Spec, write_call: Callable[[IO[bytes]], None], variables: Variables
    ) -> str:
        folder = records.private_folder("jobs") / spec.job_id
        folder.mkdir(mode=0o700)
        try:
            with (folder / protocol.CALL).open("wb") as file:
                write_call(file)
            spec.save(folder / protocol.SPEC)
            State(JobStatus.QUEUED).save(folder / protocol.STATE)
            (folder / protocol.OUTPUT).mkdir()
            (folder / protocol.LOG).touch()
            _start_supervisor(folder, variables)
        except BaseException:
            shutil.rmtree(folder)
            raise
        return str(folder)

    def state(self, location: str) -> State:
        folder = Path(location)
        if not folder.is_dir():
            return State(JobStatus.FAILED, "error", f"its folder, {folder}, has been removed.")
        state = State.from_json((folder / protocol.STATE).read_bytes())
        if JobStatus(state.status).finished or _is_locked(folder / _SUPERVISOR):
            return state
        # Read again: the supervisor may have finished in between.
        state = State.from_json((folder / protocol.STATE).read_bytes())
        if JobStatus(state.status).finished:
            return state
        last_words = (folder / _SUPERVISOR).read_text(errors="replace")[-2000:]
        message = "its supervisor was killed, or the machine restarted. Submit it again."
        return State(JobStatus.FAILED, "lost", f"{message}\n{last_words}".strip())

    def stop(self, location: str) -> None:
        Path(location, protocol.CANCEL).touch()

    def open(self, location: str, name: str) -> IO[bytes]:
        return (_existing(location) / name).open("rb")

    def output(self, location: str) -> Path:
        return _existing(location) / protocol.OUTPUT


def _start_supervisor(folder: Path, variables: Variables) -> None:
    with (folder / _SUPERVISOR).open("wb") as log:
        # The child inherits the lock, so there is no moment at which the job looks dead.
        fcntl.flock(log, fcntl.LOCK_EX)
        process = subprocess.Popen(
            protocol.python_command("remotetune.execution.host.supervisor", folder),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=folder,
            env=machine_settings() | _library_path(),
            start_new_session=True,
        )
    assert process.stdin
    with process.stdin:
        process.stdin.write(variables.to_json())
    threading.Thread(target=process.wait, daemon=True).start()  # Leaves no zombie.


def _library_path() -> dict[str, str]:
    """PYTHONPATH may be where our own dependencies are. The user's project is kept out of it."""
    entries = [
        os.path.abspath(entry)
        for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if entry
    ]
    libraries = [entry for entry in entries if any(Path(entry).glob("*.dist-info"))]
    return {"PYTHONPATH": os.pathsep.join(libraries)} if libraries else {}


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _existing(location: str) -> Path:
    if not os.path.isdir(location):
        raise JobNotFoundError(f"The job's folder, {location}, has been removed.")
    return Path(location)
