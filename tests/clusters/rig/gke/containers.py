"""A container: processes with their own name and mounts, on one of the hosts.

It shares the host's network and the machine's process ids. An image is a virtual environment with
a folder `app`.
"""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

from ..hosts import AS_TESTER
from .layout import IMAGE, REPOSITORY

# Pods start anew each time. With this, they compile each package once.
QUICKER = {"PYTHONPYCACHEPREFIX": "/cache/pyc"}


def image_name(image):
    return re.sub(r"[/:]", "_", image)


def image_folder(folder, image):
    """Where the hosts find an image, if the registry has it."""
    if re.fullmatch(rf"{REPOSITORY}/base-(cpu|gpu|tpu):0\.0\.4", image):
        return "/image"
    if image == IMAGE:
        return "/core-image"
    name = image_name(image)
    return f"/images/{name}" if Path(folder, "images", name).exists() else None


class Container:
    def __init__(self, machine, name, image, command, variables, files):
        """`files` go into memory, as a kubelet's secrets do."""
        own = Path(tempfile.mkdtemp(dir=Path(machine["folder"], "containers"), prefix=name))
        own.chmod(0o1777)
        script = f"""
            hostname {name}
            mount --bind /containers/{own.name} /tmp
            mount --bind {image}/app /app
            mount -t tmpfs secrets /var/run/secrets
            {{ cat /etc/hosts; echo {machine["address"]} {name}; }} >/tmp/.hosts
            mount --bind /tmp/.hosts /etc/hosts
            cd /app
            echo
            read go
            # As the first process of a real one does.
            trap '' TERM
            exec "$@" >&2
        """
        settings = (
            machine["variables"] | QUICKER | {"PATH": f"{image}/bin:/usr/bin:/bin", "HOME": "/tmp"}
        )
        settings["PIP_FIND_LINKS"] = f"{settings.get('PIP_FIND_LINKS', '')} /cache/wheels".strip()
        assigned = [f"{key}={value}" for key, value in (settings | variables).items()]
        inside = [*machine["enter"], "unshare", "--mount", "--uts", "sh", "-ec", script, "sh"]
        self.log = own.with_suffix(".log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*inside, *AS_TESTER, "env", "-i", *assigned, *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        with self.process.stdout, self.process.stdin:
            assert self.process.stdout.readline(), self.log.read_text()
            # Held open, so that no later namespace gets its number.
            self._namespace = os.open(f"/proc/{self.process.pid}/ns/uts", os.O_RDONLY)
            for path, data in files.items():
                inner = Path(f"/proc/{self.process.pid}/root{path}")
                inner.parent.mkdir(parents=True, exist_ok=True)
                inner.write_bytes(data)
            self.process.stdin.write(b"\n")

    def kill(self):
        """End every process in it, and return the first one's status as Kubernetes gives it."""
        own = os.fstat(self._namespace).st_ino
        while pids := [pid for pid in os.listdir("/proc") if _namespace_of(pid) == own]:
            for pid in sorted(map(int, pids), key=lambda pid: pid != self.process.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        os.close(self._namespace)
        status = self.process.wait()
        return status if status >= 0 else 128 - status


def _namespace_of(pid):
    with contextlib.suppress(OSError):
        return os.stat(f"/proc/{pid}/ns/uts").st_ino if pid.isdigit() else None
