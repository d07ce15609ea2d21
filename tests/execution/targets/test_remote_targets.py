"""What needs no server. tests/clusters has the rest."""

import json
import os
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from remotetune import accelerators, errors, jobs, remote, targets
from remotetune.execution.host.agent.main import Agent
from remotetune.execution.host.node.torch_builds import GPUS_ELSEWHERE
from remotetune.execution.host.supervisor import slurm_submit
from remotetune.execution.jobs.logs import notice
from remotetune.execution.jobs.protocol import EnvVars, JobState
from remotetune.execution.targets.reconnect import Outage
from remotetune.execution.targets.schemes import ray, slurm
from tests import programs


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ssh://", "not a valid target"),
        ("ssh://-oProxyCommand=a", "not a valid target"),
        ("ssh://a,$(b)", "not a valid target"),
        ("ssh://a:99999", "not a valid target"),
        ("ssh://a,a", "twice"),
        ("ssh://a?hom=/b", "Did you mean 'home'"),
        ("ssh://me:hunter2@a", "^A target cannot hold a password"),
        ("shh://a", "Did you mean 'ssh://'"),
        ("gpubox", "write 'ssh://gpubox'"),
        ("ray://", "not a valid target"),
        ("ray://a:1?cpus=many", "not a valid target"),
        ("slurm://-a/b", "not a valid target"),
        ("slurm://a/b?nodes=2", "hosts="),
    ],
)
def test_a_malformed_target_is_refused_before_anything_is_contacted(url, message):
    with pytest.raises(errors.TargetError, match=message):
        targets.named(url)


def test_the_first_hosts_user_serves_for_the_others():
    shells = targets.named("ssh://me@a:2222,[::1],you@c")._shells.values()
    assert [" ".join(command).partition("-l ")[2] for command in shells] == [
        "me -p 2222 a sh",
        "me ::1 sh",
        "you c sh",
    ]


def test_a_ray_address_that_does_not_answer_says_which_port_is_meant():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(errors.UnreachableError, match=r"(?s)refused.*8265"):
            remote(abs, target=f"ray://127.0.0.1:{unused.getsockname()[1]}")(1)


@pytest.mark.parametrize(
    ("gpus", "features", "expected"),
    [
        ({"nvidia_a100-sxm4-80gb": 4}, [], {"gres": "gpu:nvidia_a100-sxm4-80gb:2"}),
        ({"": 4}, ["ib", "A100"], {"gres": "gpu:2", "constraint": "A100"}),
        ({"": 4}, ["ib"], {"gres": "gpu:2"}),
        ({"": 4}, ["v100"], None),
        ({"a100": 1, "v100": 8}, [], None),
        ({"a100_1g.5gb": 7}, [], None),
    ],
)
def test_slurm_finds_a_gpu_however_the_cluster_names_it(gpus, features, expected):
    nodes = [slurm.Nodes("p", True, 1, gpus, features, 8, 64000)]
    assert slurm._gpu_options(accelerators.lookup("a100x2"), 1, nodes) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("gres=scratch:100", {"--gres=gpu:2,scratch:100", "--constraint=A100"}),
        ("constraint=ib|opa", {"--gres=gpu:2", "--constraint=A100&(ib|opa)"}),
        ("gres=gpu:mine:1", {"--gres=gpu:mine:1"}),
    ],
)
def test_slurm_options_add_to_the_request_for_gpus(monkeypatch, options, expected):
    login = SimpleNamespace(call=lambda *words, **_: "p*|1|gpu:4|A100,ib|1|1")
    monkeypatch.setattr(slurm.SlurmTarget, "_head", login)
    target = targets.named(f"slurm://?{options}")
    asked = target._sbatch_options(target.place(accelerators.lookup("a100x2"), None).request, None)
    assert set(asked) == {"--nodes=1", "--ntasks-per-node=1", *expected}
    with pytest.raises(errors.TargetError, match="asks for tpu"):
        target.place(accelerators.lookup("tpu-v5e-4"), None)


@pytest.fixture
def sbatch_options(monkeypatch):
    """For a cluster of small and large nodes. tests/clusters asks a real Slurm."""

    def ask_for(name, options="", partition="", config="", variables="", most_cpus=99):
        def ask_slurm(_, program, *words, script=""):
            cpus = [int(word.partition("=")[2]) for word in words if "--cpus-per-task" in word]
            if max(cpus, default=1) > most_cpus:
                raise errors.TargetError("Slurm says: QOSMaxCpuPerJobLimit")
            return {
                "sinfo": "p*|2|gpu:v100:4|(null)|12|40000\np*|1|gpu:h100:8|(null)|192|2000000",
                "scontrol": partition if "partition" in words else config,
                "sh": variables,
            }.get(program, "")

        monkeypatch.setattr(slurm.SlurmTarget, "_head", SimpleNamespace(call=ask_slurm))
        target = targets.named(f"slurm://?{options}")
        placement = target.place(name and accelerators.lookup(name), None)
        asked = target._sbatch_options(placement.request, None)
        sizes = " ".join(word[2:] for word in asked if word.startswith(("--cpus", "--mem")))
        return sizes, placement.defaults.get(GPUS_ELSEWHERE)

    return ask_for


SMALL = {"config": "DefMemPerNode           = 2000"}


@pytest.mark.parametrize(
    ("name", "cluster", "expected"),
    [
        ("v100x2", SMALL, "cpus-per-task=6 mem=18000M"),
        ("h100x2", SMALL, "cpus-per-task=16 mem=131072M"),
        (None, SMALL, "cpus-per-task=3 mem=9000M"),
        ("cpu", SMALL, ""),
        (None, SMALL | {"options": "gres=gpu:v100:4"}, "cpus-per-task=12 mem=36000M"),
        (None, SMALL | {"options": "gpus-per-node=8"}, "cpus-per-task=64 mem=524288M"),
        # What the user or the cluster has chosen stands, and so does a default that is larger.
        ("v100", SMALL | {"options": "cpus-per-gpu=2"}, "mem=9000M cpus-per-gpu=2"),
        ("v100", SMALL | {"options": "mem-per-cpu=1G"}, "cpus-per-task=3 mem-per-cpu=1G"),
        ("v100", SMALL | {"options": "exclusive"}, "mem=9000M"),
        ("v100", SMALL | {"variables": "SBATCH_MEM_PER_NODE"}, "cpus-per-task=3"),
        ("v100", SMALL | {"partition": "JobDefaults=DefCpuPerGPU=2,DefMemPerGPU=5000"}, ""),
        ("v100", SMALL | {"partition": "DefMemPerCPU=3200"}, "cpus-per-task=3"),
        ("v100", {"config": "DefMemPerNode           = UNLIMITED"}, "cpus-per-task=3"),
        # Limits, of which only Slurm's answer shows those of a QOS.
        ("h100", SMALL | {"partition": "MaxCPUsPerNode=5"}, "cpus-per-task=5 mem=65536M"),
        ("h100", SMALL | {"partition": "MaxMemPerCPU=1000"}, "cpus-per-task=8 mem=8000M"),
        ("h100", SMALL | {"most_cpus": 4}, "cpus-per-task=4 mem=32768M"),
    ],
)
def test_slurm_is_asked_for_the_gpus_share_of_a_node(sbatch_options, name, cluster, expected):
    assert sbatch_options(name, **cluster)[0] == expected


def test_a_share_that_slurm_refuses_does_not_stop_the_job(sbatch_options):
    with pytest.warns(match="refuses even cpus-per-task=2"):
        assert sbatch_options("h100", most_cpus=1)[0] == ""


def test_a_login_node_is_told_which_gpus_to_install_for(sbatch_options):
    assert [sbatch_options(name)[1] for name in ("h100", None, "cpu")] == [
        "h100",
        "h100,v100",
        None,
    ]


@pytest.mark.parametrize(
    ("types", "taken"),
    [(["A100", "T4"], "A100"), (["A100", "A100-80G"], "A100-80G"), (["A100-40G"], None)],
)
def test_ray_takes_an_a100_of_no_stated_size_for_the_larger_one(monkeypatch, types, taken):
    groups = [ray._Nodes(t, 1, {"CPU": 8, "GPU": 1, f"accelerator_type:{t}": 1}) for t in types]
    monkeypatch.setattr(ray.RayTarget, "_capacity", lambda self: groups)
    target, large = targets.named("ray://head:1"), accelerators.lookup("a100-80gb")
    if taken:
        assert f"accelerator_type:{taken}" in target.place(large, 1).request.bundle
    else:
        with pytest.raises(errors.TargetError, match="A100-40G"):
            target.place(large, 1)


def test_ray_asks_for_no_type_that_its_autoscaler_does_not_know(monkeypatch):
    groups = [ray._Nodes("head", 1, {"CPU": 4}), ray._Nodes(None, 3, {"CPU": 8, "GPU": 1})]
    monkeypatch.setattr(ray.RayTarget, "_capacity", lambda self: groups)
    target, l4 = targets.named("ray://head:1"), accelerators.lookup("l4")
    with pytest.warns(match="does not say which GPUs"):
        assert target.place(l4, 3).request.bundle == {"CPU": 1, "GPU": 1}
    groups.append(ray._Nodes("started", 1, {"CPU": 8, "GPU": 1, "accelerator_type:T4": 1}))
    with pytest.raises(errors.TargetError, match="GPU=1 T4"):
        target.place(l4, 1)


def test_a_ray_group_with_no_limit_is_said_to_have_none(monkeypatch):
    groups = [ray._Nodes(None, sys.maxsize, {"CPU": 8, "GPU": 1})]
    monkeypatch.setattr(ray.RayTarget, "_capacity", lambda self: groups)
    with pytest.raises(errors.TargetError, match=r"has any number of node\(s\) with GPU=1"):
        targets.named("ray://head:1").place(accelerators.lookup("l4x2"), 1)


def test_ray_headers_that_are_not_json_are_named_and_not_shown(monkeypatch):
    monkeypatch.setenv("RAY_JOB_HEADERS", "{'Cookie': 'hunter22'}")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(errors.TargetError, match="RAY_JOB_HEADERS is not") as caught:
            remote(abs, target=f"ray://127.0.0.1:{unused.getsockname()[1]}")(1)
    assert "hunter22" not in str(caught.value)


def test_a_refused_login_is_tried_again_far_less_often_than_a_silent_host(capsys):
    def pauses(said):
        outage = Outage()
        for _ in range(6):
            outage.failed("1", errors.DisconnectedError(said))
            yield round(outage.next_try - time.monotonic())

    assert list(pauses("No route to host")) == [2, 4, 8, 16, 30, 30]
    assert list(pauses("me@box: Permission denied (publickey).")) == [60, 120, 240, 480, 900, 900]
    assert capsys.readouterr().err.count("Reconnecting") == 2


def test_a_job_whose_launch_got_no_answer_can_be_found(monkeypatch):
    launch = Agent.launch

    def drop(*_):
        raise errors.DisconnectedError("Cannot use the host.")

    monkeypatch.setattr(Agent, "launch", lambda *args: launch(*args) or drop())
    monkeypatch.setattr(Agent, "discard", drop)
    with pytest.raises(errors.DisconnectedError, match="may have started") as caught:
        remote(abs).submit(-1)
    [job] = jobs()
    assert (job.id in str(caught.value), job.result()) == (True, 1)


def test_another_login_node_does_not_give_up_a_job_that_is_being_installed(home):
    """Where locks do not reach across hosts, it sees these files and no lock."""
    folder = home / "jobs/one"
    programs.write({"sbatch.json": "[]", "supervisor.log": ""}, folder)
    JobState("queued").save(folder / "state.json")
    assert Agent(home, {}).state(str(folder)).status == "queued"
    os.utime(folder / "state.json", (0, time.time() - 600))
    assert Agent(home, {}).state(str(folder)).cause == "lost"


def test_a_job_that_a_warm_allocation_could_not_take_is_queued_under_its_own_name(
    home, monkeypatch
):
    folder, asked = home / "jobs/two", []
    programs.write({"sbatch.json": "[]", "slurm-name": "remotetune-one", "slurm-job": "1"}, folder)
    monkeypatch.setattr(slurm_submit.Spec, "load", lambda path: SimpleNamespace(packages=True))
    monkeypatch.setattr(slurm_submit, "Installer", lambda *_: SimpleNamespace(wait=bool))
    monkeypatch.setattr(
        slurm_submit.slurm_commands, "run", lambda *words, **_: asked.extend(words) or "2"
    )
    slurm_submit._submit(folder, EnvVars({}, {}))
    assert "--job-name=remotetune-two" in asked


def test_half_a_line_in_the_log_hides_no_other(home):
    job = remote(lambda: print("before")).submit()
    job.result()
    with (home / "jobs" / job.id / "log.jsonl").open("ab") as log:
        log.write(b'{"rank": 0, "str\n' + notice("after"))
    assert list(job.logs()) == ["before", "remotetune: after"]


def test_another_package_adds_a_target_through_an_entry_point(tmp_path):
    plugin = """
        from remotetune.targets import ShellTarget

        def make(url):
            return ShellTarget(url, {"box": ["env", "PLACE=" + url, "sh"]}, home=__file__ + ".home")
    """
    entry_points = "[remotetune.targets]\nbox = boxes:make\nbad = boxes:no"
    programs.write(
        {
            "site/boxes.py": plugin,
            "site/boxes-1.dist-info/METADATA": "Name: boxes\nVersion: 1",
            "site/boxes-1.dist-info/entry_points.txt": entry_points,
            "app/main.py": "import os; print(os.environ['PLACE'])",
        }
    )
    # The host finds uv in this environment, and this version of Python outside it.
    folders = [os.path.dirname(sys.executable), f"{sys.base_prefix}/bin"]
    path = os.pathsep.join([*folders, os.environ["PATH"]])
    options = {
        "cwd": "app",
        "env": os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PATH": path},
    }
    done = programs.command("run", "--target", "box://one", "main.py", **options)
    assert (done.returncode, done.stdout) == (0, "box://one\n"), done.stderr
    broken = programs.command("run", "--target", "bad://one", "main.py", **options)
    assert (broken.returncode, "boxes:no, which cannot be loaded" in broken.stderr) == (2, True)
    # With the package gone, the job is still listed.
    [listed] = json.loads(programs.command("jobs", "--json").stdout)
    assert (listed["status"], listed["function"]) == ("succeeded", "main.py")
    assert list(Path("site").glob("*.home/jobs/*"))
