"""Runs after the suite, while the clusters are still up."""

import contextlib
import subprocess

import psutil

from tests import programs


def test_no_file_on_either_side_holds_a_secret(root, hosts):
    assert list(root.glob("callers/*/home*/records/*.json")), "the suite has not run"
    # One planted on each side shows that the search reaches there.
    planted = [
        root / "callers/planted",
        hosts["ray2"].home / ".planted",
        root / "gke/buckets/planted",
    ]
    for path in planted:
        path.write_text(f"a{programs.SECRET_PREFIX}z")
    found = programs.files_holding(programs.SECRET_PREFIX, root)
    for path in planted:
        path.unlink()
    assert sorted(found) == sorted(map(str, planted))


def test_no_process_holds_a_secret():
    with subprocess.Popen(["sleep", "60"], env={"PLANTED": programs.SECRET_PREFIX}) as planted:
        found = programs.eventually(lambda: programs.processes_holding(programs.SECRET_PREFIX))
        planted.kill()
    assert found == [["sleep", "60"]]


def test_no_process_is_left(root, hosts):
    def left():
        commands = []
        for name, host in hosts.items():
            pids = subprocess.check_output(["ip", "netns", "pids", host.namespace]).split()
            for pid in map(int, pids):
                with contextlib.suppress(psutil.Error):
                    if not is_the_clusters_own(name, process := psutil.Process(pid)):
                        commands.append((name, process.cmdline()))
        for process in programs.processes("cmdline"):
            words = process.info["cmdline"] or []
            if str(root / "ssh_config") in words or f"{root}/callers/" in " ".join(words):
                commands.append(("caller", words))
        return commands

    # The link of a caller that was killed ends by itself on Ray, after half a minute.
    with contextlib.suppress(AssertionError):
        programs.eventually(lambda: not left(), seconds=45)
    assert left() == []


def test_no_workload_or_secret_is_left(gke, root):
    assert "would never go" not in (root / "gke/lws.log").read_text()
    with contextlib.suppress(AssertionError):
        programs.eventually(lambda: not gke.objects(), seconds=30)
    assert gke.objects() == []


def is_the_clusters_own(host, process):
    command = " ".join(process.cmdline())
    if host.startswith("ray") and process.uids().real:
        return "remotetune" not in command and command.startswith(
            ("/ray/", "ray::IDLE", "ray::DashboardAgent", "ray::RuntimeEnvAgent", "ray-dash")
        )
    if host == "gke":
        return command.startswith(("sleep infinity", "/kube/")) or "clusters.rig.gke." in command
    return command.startswith(
        (
            "sleep infinity",
            "sshd: /usr/sbin/sshd",
            "munged",
            "slurmctld",
            ": slurmscriptd",
            "slurmd",
        )
    )
