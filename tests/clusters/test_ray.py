import json
import os
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

from remotetune import context, errors, jobs, remote
from remotetune.execution.client.job import send
from remotetune.execution.host.system import inbox
from tests import programs

pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture(autouse=True)
def on_ray(monkeypatch):
    monkeypatch.setenv("REMOTETUNE_TARGET", f"ray://{os.environ['CLUSTER_RAY']}")


def ask_ray(path, method="GET"):
    token = Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text()
    url, headers = f"http://{os.environ['CLUSTER_RAY']}{path}", {"Authorization": f"Bearer {token}"}
    with urllib.request.urlopen(urllib.request.Request(url, None, headers, method=method)) as reply:
        return json.load(reply)


def placement_groups(state):
    listed = ask_ray("/api/v0/placement_groups?detail=1&limit=10000")["data"]["result"]["result"]
    return [group for group in listed if group["state"] == state]


@remote
def hold(meeting, name):
    (meeting / f"{name}-{context().rank}").write_text(f"{os.getpid()} {os.getppid()}\n")
    programs.eventually((meeting / f"release-{name}").exists, seconds=300)
    return os.getenv("CUDA_VISIBLE_DEVICES"), os.uname().nodename


def test_a_gang_is_placed_all_at_once_with_its_gpus(meeting, token):
    first = hold.options(accelerator="h100").submit(meeting, "first")
    programs.pids_in(meeting / "first-0")
    gang = hold.options(accelerator="h100x2", hosts=2, capture_env_vars=["HF_TOKEN"])
    job = gang.submit(meeting, "gang")
    programs.eventually(lambda: "2 node(s) with CPU=1, GPU=2" in (job.waiting_for() or ""))
    # One node has both its GPUs free, and the gang leaves them so.
    [pending] = placement_groups("PENDING")
    assert [bundle["node_id"] for bundle in pending["bundles"]] == ["", ""]
    assert pending["bundles"][0]["unit_resources"]["accelerator_type:H100"] == 0.001
    assert token not in json.dumps(ask_ray("/api/jobs/"))
    for name in ("first", "gang"):
        (meeting / f"release-{name}").touch()
    assert (len(first.result()[0]), job.result()[0]) == (1, "0,1")
    assert placement_groups("CREATED") == []


def test_a_tpu_slice_is_taken_whole_with_its_hosts_in_order(meeting):
    job = hold.options(accelerator="tpu-v4-16").submit(meeting, "slice")
    programs.pids_in(meeting / "slice-1")
    bundles = [
        each["unit_resources"] for group in placement_groups("CREATED") for each in group["bundles"]
    ]
    assert sorted(bundle.get("TPU", 0) for bundle in bundles) == [0, 4, 4]
    (meeting / "release-slice").touch()
    assert job.result()[1] == "ray2"  # The slice's worker 0.


@pytest.mark.parametrize(
    "options",
    [
        {"accelerator": "a100"},
        {"accelerator": "h100x4"},
        {"accelerator": "tpu-v5e-4"},
        {"accelerator": "tpu-v4-32"},
        {"hosts": 3},
    ],
)
def test_what_the_cluster_lacks_is_refused(options):
    with pytest.raises(errors.TargetError, match="Ray cluster has 2"):
        remote(abs, **options)(1)
    assert jobs() == []


def test_output_and_unread_messages_outlast_a_first_rank_that_is_not_on_the_head(meeting, hosts):
    @remote(accelerator="tpu-v4-16", retries=1)
    def checkpointed():
        saved = context().output_dir / "step"
        if context().rank == 0 and context().attempt == 0:
            saved.write_text(inbox.receive(60))
        if context().attempt == 0:
            hold.local(meeting, "work")
        return context().rank or (saved.read_text(), inbox.receive(60))

    job = checkpointed.submit()
    for text in ("7", "8"):
        send(job, text)
    _, node = programs.pids_in(meeting / "work-0")
    programs.eventually(lambda: (job.download("so-far", overwrite=True) / "step").exists())
    # As if the worker node had gone: Ray's actor dies, and the disk is new.
    psutil.Process(node).parents()[1].kill()
    [step] = hosts["ray2"].home.glob(f".local/share/remotetune/ranks/{job.id}-0/output/step")
    programs.eventually(lambda: not programs.is_running(node))
    for path in (step, *step.parents[1].glob("inbox*")):
        path.unlink(missing_ok=True)
    assert job.result(timeout=120) == ("7", "8")


@pytest.mark.thorough
def test_a_warm_worker_gives_its_node_to_a_job_that_waits_for_it():
    pid = remote(os.getpid, accelerator="h100x2", hosts=2)
    warm = pid.options(keep_warm=600)()
    pid.submit().result(timeout=60)
    assert not programs.is_running(warm)


def test_stopping_the_job_in_ray_ends_it_here(meeting):
    job = hold.submit(meeting, "held")
    pids = programs.pids_in(meeting / "held-0")
    ask_ray(f"/api/jobs/remotetune-{job.id}/stop", "POST")
    with pytest.raises(errors.WorkerLostError):
        job.result(timeout=60)
    programs.eventually(lambda: not any(map(programs.is_running, pids)))


def test_the_log_goes_on_after_our_link_is_stopped(meeting):
    @remote
    def count():
        for number in range(400):
            print(number)
            time.sleep(0.01)

    seen = []
    for line in count.submit().logs(follow=True):
        if not seen:
            for job in ask_ray("/api/jobs/"):
                if "-link-" in (job["submission_id"] or "") and job["status"] == "RUNNING":
                    ask_ray(f"/api/jobs/{job['submission_id']}/stop", "POST")
        seen.append(line)
    assert seen == [str(number) for number in range(400)]


def test_doctor_looks_at_every_node_and_names_a_missing_token():
    done = programs.command("doctor")
    assert (done.returncode, done.stdout.count(": packages")) == (0, 2), done.stdout
    done = programs.command("doctor", env=os.environ | {"RAY_AUTH_TOKEN": "wrong"})
    assert (done.returncode, "RAY_AUTH_TOKEN" in done.stdout) == (1, True)
