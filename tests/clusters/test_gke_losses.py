"""Pods that are lost, killed or never start."""

import os
import signal
import subprocess
import sys
import time

import pytest

from remotetune import attach, context, errors, jobs, remote
from tests import programs
from tests.clusters.rig.gke.client import Client, pod_path, tell
from tests.clusters.rig.gke.layout import IMAGE

pytestmark = pytest.mark.xdist_group("gke-nodes")


@pytest.fixture(scope="module")
def admin(root):
    return Client(root / "gke")


@remote
def save_when_stopped():
    here = context()
    saved, stopping = here.output_dir / f"saved-{here.rank}", here.stopping
    if here.attempt:
        print("found", saved.read_text(), os.readlink(here.output_dir / "last"))
        return here.attempt
    saved.write_text("early")
    (here.output_dir / "last").symlink_to(saved.name)
    print("begun")
    stopping.wait()
    saved.write_text("late")
    sys.exit()


def begun(gke, hosts, **options):
    """A running job, and its pods by rank."""
    accelerator = {1: "tpu-v5e-4:spot", 2: "tpu-v4-16"}[hosts]
    job = save_when_stopped.options(target=gke.url, accelerator=accelerator, **options).submit()
    programs.eventually(lambda: sum("begun" in line for line in job.logs()) == hosts)
    return job, gke.pods(job)


def bring(admin, fate, pod):
    if fate == "vanish":
        admin.call("DELETE", pod_path(pod), {"gracePeriodSeconds": 0})
        # Until its Job lets go of it, a caller could see that its container was killed.
        uid = pod["metadata"]["uid"]
        programs.eventually(lambda: uid not in admin.send("GET", pod_path(pod)).text)
    else:
        admin.call("PATCH", pod_path(pod), {"metadata": {"annotations": {"rig/fate": fate}}})


def wait_unseen(gke, job):
    """For the job to remove itself, with no caller to help."""
    programs.eventually(lambda: not gke.objects(job, ["secrets"]), seconds=120)
    gke.assert_nothing_is_left(job)


@pytest.mark.parametrize(
    ("hosts", "victim"), [(1, 0), pytest.param(2, 0, marks=pytest.mark.thorough), (2, 1)]
)
def test_a_preemption_is_retried_on_new_pods_once_the_old_have_gone(gke, admin, hosts, victim):
    job, old = begun(gke, hosts, retries=1)
    bring(admin, "preempt", old[victim])

    def running():
        pods = [pod for pod in gke.pods(job) if pod["status"]["phase"] == "Running"]
        return {pod["metadata"]["uid"] for pod in pods}

    uids = {pod["metadata"]["uid"] for pod in old}
    # Old and new pods need the same chips, so a retry could not run beside what was left.
    programs.eventually(lambda: (now := running()) and now.isdisjoint(uids), seconds=120)
    wait_unseen(gke, job)
    assert job.result() == 1
    log = "\n".join(job.logs())
    assert "Starting attempt 2 of 2" in log
    assert [f"found late saved-{rank}" in log for rank in range(hosts)] == [True] * hosts


@pytest.mark.parametrize(
    ("hosts", "victim"), [pytest.param(1, 0, marks=pytest.mark.thorough), (2, 1)]
)
def test_a_pod_that_vanishes_costs_only_its_last_seconds(gke, admin, hosts, victim):
    job, old = begun(gke, hosts, retries=1)
    programs.eventually(lambda: len(list(job.download("got").glob("saved-*"))) == hosts)
    bring(admin, "vanish", old[victim])
    assert job.result(timeout=120) == 1
    log = "\n".join(job.logs())
    assert (f"found early saved-{victim}" in log, log.count("Starting attempt 2 of 2")) == (True, 1)


@pytest.mark.parametrize("fate", ["preempt", "vanish"])
def test_without_retries_a_lost_pod_ends_the_job(gke, admin, fate):
    job, [pod] = begun(gke, 1)
    bring(admin, fate, pod)
    with pytest.raises(errors.WorkerLostError, match=r"(?s)preempt.*more retries"):
        job.result(timeout=60)
    gke.assert_nothing_is_left(job)
    if fate == "preempt":
        assert (job.download() / "saved-0").read_text() == "late"


@pytest.mark.parametrize(
    ("fate", "hosts", "victim"),
    [
        ("oom", 1, 0),
        pytest.param("oom", 2, 0, marks=pytest.mark.thorough),
        ("oom", 2, 1),
        ("evict", 2, 0),
    ],
)
def test_a_kill_for_lack_of_memory_is_called_that_and_is_not_retried(
    gke, admin, fate, hosts, victim
):
    job, pods = begun(gke, hosts, retries=3)
    bring(admin, fate, pods[victim])
    wait_unseen(gke, job)
    who = "its node" if fate == "evict" else f"rank {victim} of 2" if hosts > 1 else "its pod"
    with pytest.raises(errors.WorkerMemoryError, match=f"{who} ran out of memory"):
        job.result()
    assert "found" not in "".join(job.logs())


def test_deleting_a_running_workload_is_a_cancel(gke, admin):
    job, _ = begun(gke, 1, retries=1)
    path = f"/apis/batch/v1/namespaces/default/jobs/kinetic-{job.id}"
    admin.call("DELETE", path, {"propagationPolicy": "Background"})
    wait_unseen(gke, job)
    with pytest.raises(errors.JobCancelledError, match="workload was deleted"):
        job.result()


def waits_for(job, text):
    try:
        programs.eventually(lambda: text in (job.waiting_for() or ""), seconds=20)
    finally:
        print(job.waiting_for())


def test_a_pending_job_says_why_and_can_be_cancelled(gke, admin):
    job = remote(abs, target=gke.url, accelerator="h100").submit(1)
    waits_for(job, "none is up, so a node pool has to start one")
    [pod] = gke.pods(job)
    # No autoscaler runs here. These are its events as GKE's users report them.
    for reason, message, expected in [
        (
            "NotTriggerScaleUp",
            "pod didn't trigger scale-up: 1 node(s) didn't match Pod's node affinity/selector",
            "a node pool, since none",
        ),
        ("TriggeredScaleUp", "pod triggered scale-up: [{h100 0->1 (max: 10)}]", "a node to start"),
        (
            "FailedScaleUp",
            "Node scale up in zones us-central1-a failed: GCE quota exceeded.",
            "quota (Node scale up",
        ),
    ]:
        tell(admin, pod, "cluster-autoscaler", reason, message)
        waits_for(job, expected)
    assert "GCE quota exceeded" in programs.command("jobs").stdout
    job.cancel()
    assert job.status() == "cancelled"
    gke.assert_nothing_is_left(job)


def test_a_job_waits_for_another_to_free_its_chips(gke):
    first, _ = begun(gke, 1)
    second = remote(abs, target=gke.url, accelerator="tpu-v5e-4", spot=True).submit(-1)
    waits_for(second, "another job to free a node")
    first.cancel()
    assert second.result(timeout=60) == 1


def test_a_namespaces_quota_is_named(gke, admin):
    quotas = "/api/v1/namespaces/team/resourcequotas"
    limit = {"hard": {"requests.nvidia.com/gpu": "0"}}
    admin.create(quotas, "none", spec=limit)
    try:
        programs.eventually(lambda: admin.call("GET", f"{quotas}/none")["status"])
        job = remote(abs, target=f"{gke.url}&namespace=team", accelerator="l4").submit(1)
        waits_for(job, "quota in its namespace")
    finally:
        admin.call("DELETE", f"{quotas}/none")


def test_an_image_that_cannot_be_pulled_is_named_and_then_given_up(gke, monkeypatch):
    job = remote(abs, target=gke.url.replace(IMAGE, "example.invalid/typo:1")).submit(1)
    waits_for(job, 'its image, which cannot be pulled (failed to pull and unpack image "example')
    monkeypatch.setattr("remotetune.execution.targets.gke.watcher.PULL_SECONDS", 0)
    with pytest.raises(errors.JobError, match="image cannot be pulled"):
        job.result(timeout=60)
    gke.assert_nothing_is_left(job)


@pytest.mark.parametrize("hosts", [1, 2])
def test_an_image_without_kinetics_runner_fails_with_its_last_words(gke, root, hosts):
    (root / "gke/images/bare/app").mkdir(parents=True, exist_ok=True)
    job = remote(abs, target=gke.url.replace(IMAGE, "bare"), hosts=hosts).submit(1)
    with pytest.raises(errors.JobError, match=r"(?s)can't open file.*An image needs"):
        job.result(timeout=90)
    gke.assert_nothing_is_left(job)


def test_failures_from_before_a_job_began_do_not_end_it(gke, admin):
    job, [pod] = begun(gke, 1)
    [status] = pod["status"]["containerStatuses"]
    status |= {"restartCount": 2, "lastState": {"terminated": {"exitCode": 1, "message": "early"}}}
    admin.call("PATCH", f"{pod_path(pod)}/status", {"status": {"containerStatuses": [status]}})
    assert attach(job.id).status() == "running"


def test_a_cancel_that_reaches_only_the_bucket_ends_the_job(gke):
    job, _ = begun(gke, 1)
    programs.command("cancel", job.id, env=os.environ | {"CLUSTER_USER": "visitor"})
    wait_unseen(gke, job)
    assert job.status() == "cancelled"


def test_ctrl_c_again_and_again_removes_the_workload_though_the_bucket_stalls(gke):
    script = f"""
        import signal, sys, time
        from remotetune import remote
        from remotetune.execution.host.gke.bucket import Bucket

        def interrupt(*_):
            Bucket._asking = lambda *_: time.sleep(600)
            raise KeyboardInterrupt

        signal.signal(signal.SIGINT, interrupt)
        remote(print, target={gke.url!r}, accelerator="h100")()
    """
    programs.write({"call.py": script})
    with subprocess.Popen([sys.executable, "call.py"], stderr=subprocess.PIPE) as caller:
        assert b"waiting for" in caller.stderr.readline()
        for _ in range(3):
            caller.send_signal(signal.SIGINT)
            time.sleep(0.1)
        try:
            gke.assert_nothing_is_left(jobs()[0])
        finally:
            caller.kill()


def test_kubernetes_removes_a_job_that_neither_runs_nor_is_waited_for(gke):
    target = f"{gke.url}&patience=12"
    stuck = remote(abs, target=target.replace(IMAGE, "absent"), hosts=2).submit(1)
    queued = remote(abs, target=target, accelerator="h100").submit(1)
    running = remote(time.sleep, target=target).submit(600)
    with pytest.raises(errors.JobNotFinishedError):
        queued.result(timeout=16)
    gke.assert_nothing_is_left(stuck)
    assert (queued.status(), running.status()) == ("queued", "running")
    with pytest.raises(errors.WorkerLostError, match=r"\?patience="):
        stuck.result()
