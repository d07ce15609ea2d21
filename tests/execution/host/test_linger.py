"""systemd's commands are stand-ins here, and the only ones on the PATH."""

import os
import pwd
import sys
from pathlib import Path

import pytest

from remotetune import errors
from remotetune.execution.client import doctor
from remotetune.execution.host.agent import linger
from remotetune.execution.host.agent.main import Agent
from remotetune.execution.jobs import protocol
from remotetune.execution.jobs.options import Options
from remotetune.execution.jobs.protocol import EnvVars
from remotetune.execution.storage import locks
from remotetune.execution.targets.local import LocalTarget
from remotetune.execution.targets.shell import ShellTarget
from remotetune.execution.transport import interpreter
from tests import programs

NONE = EnvVars({}, {})
# Until it becomes the command, it is still in the login.
SYSTEMD_RUN = """\
    #!/bin/sh
    case "$*" in *"$REFUSED"*) echo Refused >&2; exit 1 ;; esac
    while [ "${1#--}" != "$1" ]; do shift; done
    [ "$1" = true ] && exit
    /bin/sleep 0.1
    echo $$ > scoped
    exec "$@"
"""


@pytest.fixture
def login(home, monkeypatch, tmp_path):
    def log_in(kills="true", only="0", spared="0", linger="yes", refused="?", user="ada"):
        tools = {
            "busctl": f"#!/bin/sh\nprintf '%s\\n' 'b {kills}' 'as {only}' 'as {spared}'",
            "loginctl": f"#!/bin/sh\necho Linger={linger}",
            "systemd-run": SYSTEMD_RUN,
        }
        programs.write(tools, "bin")
        for name in tools:
            Path("bin", name).chmod(0o755)
        monkeypatch.setattr(pwd, "getpwuid", lambda uid: pwd.struct_passwd([user, *[""] * 6]))
        return Agent(home, {"PATH": str(tmp_path / "bin"), "REFUSED": refused}, is_login=True)

    Path("cgroup").write_text("0::/user.slice/user-1000.slice/session-7.scope\n")
    monkeypatch.setattr(linger, "_CGROUP", tmp_path / "cgroup")
    return log_in


@pytest.fixture
def job(home, monkeypatch):
    """Its process notes its id, and stays for a moment."""
    code = "import os, sys, time; sys.stdin.buffer.read(); time.sleep(0.3); print(os.getpid())"
    monkeypatch.setattr(interpreter, "python_command", lambda *_: [sys.executable, "-c", code])
    (folder := home / "jobs/one").mkdir(parents=True)
    return folder


@pytest.mark.parametrize(
    ("settings", "is_ended"),
    [
        ({}, True),
        ({"kills": "false"}, False),
        ({"spared": '2 "bob" "ada"'}, False),
        ({"only": '1 "bob"'}, False),
        ({"kills": "false", "only": '1 "ada"'}, True),
        ({"user": "root"}, False),
        ({"user": "root", "spared": '1 "bob"'}, True),
    ],
)
def test_logind_says_whose_processes_it_ends(login, settings, is_ended):
    assert bool(login(**settings).scope_prefix()) == is_ended


def test_a_job_has_left_the_login_when_its_launch_returns(login, job, home):
    login().launch(str(job), NONE)
    scoped, log = (home / "scoped").read_text(), job / protocol.SUPERVISOR_LOG
    programs.eventually(lambda: not locks.is_held(log))
    assert log.read_text() == scoped


def test_a_scope_outlives_a_workers_lack_of_memory_where_systemd_can_say_so(login):
    assert "--property=OOMPolicy=continue" in login().scope_prefix()
    assert login(refused="OOMPolicy").scope_prefix() == [
        "systemd-run",
        "--user",
        "--scope",
        "--quiet",
    ]


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [({"linger": "no"}, "loginctl enable-linger ada"), ({"refused": "--user"}, "systemctl start")],
)
def test_a_host_that_would_end_the_job_is_refused(login, job, monkeypatch, settings, remedy):
    agent = login(**settings)
    with pytest.raises(errors.TargetError, match=f"at logout.*\n  Run .*{remedy}"):
        agent.launch(str(job), NONE)
    assert not os.listdir(job)
    monkeypatch.setattr(ShellTarget, "_agent", lambda self, host: agent)
    monkeypatch.setattr(doctor.targets, "choose", lambda _: ShellTarget("box", {"box": ["sh"]}))
    found = next(each for each in doctor.examine(Options()) if each.check == "box: logout")
    assert (found.ok, remedy in found.detail) == (False, True)


def test_a_login_that_cannot_be_left_is_kept_until_slurm_has_the_job(login, job):
    login(linger="no").submit(str(job), NONE, [])
    assert (job / protocol.SUPERVISOR_LOG).read_text().strip().isdigit()


def test_nothing_is_asked_locally_or_outside_a_login(login, monkeypatch):
    agent = login()
    monkeypatch.delattr(linger, "_run")
    assert LocalTarget()._head.scope_prefix() == []
    Path("cgroup").write_text("0::/system.slice/ssh.service\n")
    assert agent.scope_prefix() == []
