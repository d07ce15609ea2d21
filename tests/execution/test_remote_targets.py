"""What needs no server. tests/clusters has the rest."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest

from remotetune import accelerators, errors, remote, targets
from remotetune.execution.targets import ray, slurm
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
    ],
)
def test_slurm_finds_a_gpu_however_the_cluster_names_it(gpus, features, expected):
    nodes = [slurm._Nodes("p", True, 1, gpus, features)]
    assert slurm._gpu_options(accelerators.lookup("a100x2"), 1, nodes) == expected


def test_ray_counts_the_nodes_that_its_autoscaler_can_add():
    groups = [("head", 1, {"CPU": 4}), (None, 3, {"CPU": 8, "GPU": 1})]
    [bundle] = ray._choices(accelerators.lookup("l4"), groups)
    assert (bundle, ray._nodes_with(bundle, groups)) == (
        {"GPU": 1, "accelerator_type:L4": 0.001},
        3,
    )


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
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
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
