"""Keeps a job from ending with the login that started it.

Under KillUserProcesses=yes, logind ends all that is in a login's cgroup, and lingering does not
change that. A scope of the user's own service manager is outside it, and lasts if the user lingers.
"""

import contextlib
import os
import platform
import pwd
import re
import shlex
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from remotetune.errors import TargetError

_CGROUP = Path("/proc/self/cgroup")
_LOGIND = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")
# It becomes the command, which so keeps its process id and open files.
_SCOPE = ["systemd-run", "--user", "--scope", "--quiet"]
# As in a login. Otherwise a worker that runs out of memory takes its supervisor along.
_AS_IN_A_LOGIN = ["--property=OOMPolicy=continue", "--property=TasksMax=infinity"]


def scope_prefix(environ: Mapping[str, str]) -> list[str]:
    """The prefix for a command that has to outlast this login, if it needs one."""
    if not (user := _affected_user(environ)):
        return []
    cause = f"{platform.node()} ends a login's processes at logout, and would end the job"
    if "Linger=yes" not in _run(environ, "loginctl", "show-user", user, "--property=Linger").stdout:
        raise TargetError(
            f"{cause}.\n  Run `loginctl enable-linger {user}` there, with sudo if it is refused."
        )
    for words in ([*_SCOPE, *_AS_IN_A_LOGIN], _SCOPE):  # An older systemd lacks these properties.
        if not (trial := _run(environ, *words, "true")).returncode:
            return words
    raise TargetError(
        f"{cause}, since systemd-run fails: {trial.stderr.strip()}\n"
        f"  Run `sudo systemctl start user@{os.getuid()}.service` there, or add {user} to "
        "KillExcludeUsers in logind.conf."
    )


def wait_for_scope(process: subprocess.Popen[bytes]) -> None:
    """The caller may log out as soon as we answer."""
    with contextlib.suppress(OSError):
        while process.poll() is None:
            words = Path(f"/proc/{process.pid}/cmdline").read_bytes()
            if words and b"\0--scope\0" not in words:
                return
            time.sleep(0.005)


def _affected_user(environ: Mapping[str, str]) -> str | None:
    """Our name, if logind will end this process at logout."""
    try:
        if not re.search(r"/session-\w+\.scope$", _CGROUP.read_text(), re.MULTILINE):
            return None
        user = pwd.getpwuid(os.getuid()).pw_name
    except (OSError, KeyError):
        return None
    # Its files would not tell a distribution's default, nor whether it has read them yet.
    settings = ("KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers")
    asked = _run(environ, "busctl", "get-property", *_LOGIND, *settings)
    if asked.returncode:
        return None
    (_, kills), (_, _, *only), (_, _, *spared) = map(shlex.split, asked.stdout.splitlines())
    if user in (spared or ["root"]):
        return None
    return user if (user in only if only else kills == "true") else None


def _run(environ: Mapping[str, str], *command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=environ
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))
