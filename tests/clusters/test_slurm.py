import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from remotetune import attach, context, errors, jobs, remote, targets
from remotetune.accelerators import lookup
from tests import programs

pytestmark = pytest.mark.xdist_group("slurm")


@pytest.fixture
def slurm(hosts):
    return hosts["login"].run


def number_of(job, slurm):
    return programs.eventually(lambda: slurm(f"squeue -h -o %i -t all -n remotetune-{job.id}"))


@remote(hosts=2)
def save_when_stopped(meeting):
    here = context()
    saved = here.output_dir / f"saved-{here.rank}"
    if here.attempt:
        return here.attempt, saved.read_text()
    stopping = here.stopping
    (meeting / f"pid-{here.rank}").write_text(f"{os.getpid()}\n")
    stopping.wait()
    time.sleep(1)
    saved.write_text("step 7")
    sys.exit()


def started(job, meeting):
    for rank in (0, 1):
        programs.pids_in(meeting / f"pid-{rank}")
    return job


def test_gpus_are_gres_and_the_options_reach_slurm(slurm, meeting):
    @remote(
        accelerator="h100x2",
        timeout=600,
        target="slurm://login/gpu?account=lab $(x)&qos=high&mem=2G",
    )
    def look():
        programs.eventually((meeting / "seen").exists)
        return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["SLURM_CPUS_PER_TASK"]

    job = look.submit()
    shown = slurm(f"scontrol show job {number_of(job, slurm)}")
    (meeting / "seen").touch()
    assert job.result() == ("0,1", "8")
    for setting in ("gpu:h100:2", "Account=lab $(x)", "TimeLimit=00:12:00", "Partition=gpu"):
        assert setting in shown
    assert "MinMemoryNode=2G" in shown
    # Without an accounting database Slurm drops the QOS, so look at what sbatch was given.
    assert "--qos=high" in slurm(f"cat ~/.local/share/remotetune/jobs/{job.id}/sbatch.json")


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ("", {"cpus-per-task": "4", "mem": "65536M"}),
        ("cpus-per-task=3", {"mem": "65536M"}),
        ("cpus-per-gpu=2&mem-per-gpu=1G", {}),
        ("gpus-per-node=h100:2", {"cpus-per-task": "8", "mem": "131072M"}),
    ],
)
def test_slurm_takes_a_gpus_share_of_its_node_beside_the_users_options(options, share):
    request = targets.named(f"slurm://login/gpu?{options}").place(lookup("h100"), 1).request
    assert {name: request[name] for name in request.keys() & {"cpus-per-task", "mem"}} == share


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("slurm://login", {"accelerator": "h100"}, "add /gpu to the target"),
        ("slurm://login/gpu", {"accelerator": "a100"}, "has h100:2"),
        ("slurm://login/gpu", {"accelerator": "h100x4"}, "has h100:2"),
        ("slurm://login/gpus", {}, "Did you mean 'gpu'"),
        ("slurm://login", {"hosts": 3}, "has 2"),
        ("slurm://login?time=soon", {}, "Invalid --time"),
        ("slurm://login?acount=a", {}, "unrecognized option"),
        ("slurm://login?cpus-per-task=99", {}, "Slurm says"),
    ],
)
def test_what_the_cluster_cannot_give_is_refused_before_the_queue(target, options, message):
    with pytest.raises(errors.TargetError, match=message):
        remote(abs, target=target, **options)(1)
    assert jobs() == []


def test_a_pending_job_says_why_holds_no_secret_and_can_be_cancelled(slurm, token, root):
    job = remote(abs, target="slurm://login/closed", capture_env_vars=["HF_TOKEN"]).submit(1)
    programs.eventually(lambda: "PartitionDown" in (job.waiting_for() or ""))
    assert re.search(
        r"queued .* Slurm job \d+ \(pending: PartitionDown", programs.command("jobs").stdout
    )
    with pytest.raises(errors.JobNotFinishedError, match="PartitionDown"):
        job.result(timeout=0)
    spool = root / "hosts/login/var/spool"
    assert programs.files_holding("REMOTETUNE_SEALED", spool)
    assert programs.files_holding(token, spool) == []
    job.cancel()
    assert (job.status(), slurm(f"squeue -h -t PENDING -n remotetune-{job.id}")) == (
        "cancelled",
        "",
    )


@pytest.mark.parametrize("partition", ["requeued", "cancelled"])
def test_a_preempted_job_saves_and_is_retried(slurm, meeting, partition):
    target = f"slurm://login/{partition}?exclusive"
    job = started(save_when_stopped.options(target=target, retries=1).submit(meeting), meeting)
    slurm("sbatch -p urgent -N2 --exclusive -o /dev/null --wrap 'sleep 1'")
    assert job.result(timeout=120) == (1, "step 7")


@pytest.mark.parametrize("node", ["node1", "node2"])  # The supervisor runs on the first.
def test_a_failed_node_is_a_lost_host(hosts, meeting, node):
    @remote(target="slurm://login", hosts=2, retries=1)
    def work():
        if context().attempt == 0:
            (meeting / f"pid-{context().rank}").write_text(f"{os.getpid()}\n")
            time.sleep(600)
        return context().attempt

    def set_state(*words):
        subprocess.run(["scontrol", "update", f"node={node}", *words], check=True)

    job = started(work.submit(), meeting)
    pids = subprocess.check_output(["ip", "netns", "pids", hosts[node].namespace]).split()
    # The job's processes there are frozen first, so that none gets a last word.
    doomed = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(int(pid))).uids().real:
                process.suspend()
                doomed.append(process)
    set_state("state=down", "reason=test")
    for process in doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    # Slurm refuses this if the node has come back by itself. If it stays down, the job never ends.
    with contextlib.suppress(subprocess.CalledProcessError):
        set_state("state=resume")
    assert job.result(timeout=120) == 1


def test_a_requeue_with_no_retries_is_a_lost_host_and_leaves_the_queue(slurm, meeting):
    job = started(save_when_stopped.options(target="slurm://login").submit(meeting), meeting)
    slurm(f"scontrol requeue {number_of(job, slurm)}")
    with pytest.raises(errors.WorkerLostError, match="Slurm requeued it"):
        job.result(timeout=60)
    assert (job.download("got") / "saved-1").read_text() == "step 7"
    programs.eventually(lambda: not slurm(f"squeue -h -n remotetune-{job.id}"))


def test_scancel_cancels_and_is_not_retried(slurm, meeting):
    job = started(
        save_when_stopped.options(target="slurm://login", retries=2).submit(meeting), meeting
    )
    slurm(f"scancel {number_of(job, slurm)}")
    with pytest.raises(errors.JobCancelledError, match="through Slurm"):
        job.result(timeout=60)


@pytest.mark.thorough  # Slurm's shortest limit is a minute.
def test_slurms_own_time_limit_is_a_timeout(slurm, meeting):
    target = "slurm://login?time=1"
    job = started(save_when_stopped.options(target=target, retries=2).submit(meeting), meeting)
    with pytest.raises(errors.JobTimeoutError, match="Slurm's time limit"):
        job.result(timeout=180)


@pytest.mark.thorough
def test_a_warm_allocation_takes_only_a_job_that_it_has_the_time_for():
    number = remote(lambda: os.environ["SLURM_JOB_ID"], target="slurm://login?time=5", keep_warm=20)
    first = number()
    assert number.options(timeout=60)() == first
    assert number.options(timeout=200, keep_warm=0.1)() != first


def test_a_job_that_slurm_has_forgotten_is_still_known(slurm):
    job = remote(lambda: print("once") or 7, target="slurm://login").submit()
    number_of(job, slurm)
    programs.eventually(lambda: not slurm(f"squeue -h -t all -n remotetune-{job.id}"), seconds=120)
    again = attach(job.id)
    assert (again.status(), again.result(), list(again.logs())) == ("succeeded", 7, ["once"])


def test_on_the_login_node_no_ssh_is_needed(root, monkeypatch, token):
    # Only the system's Python, and this folder, are on the compute nodes too.
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    monkeypatch.setenv("REMOTETUNE_HOME", str(root / "cluster-fs/remotetune"))
    monkeypatch.setenv("FORGOTTEN", "here")

    @remote(target="slurm://", capture_env_vars=["HF_TOKEN"])
    def look():
        return os.uname().nodename[:4], os.environ["HF_TOKEN"], os.getenv("FORGOTTEN")

    assert look() == ("node", token, None)
    with pytest.raises(errors.WorkerLostError, match=r"compute nodes do not see"):
        look.options(target=f"slurm://?home={Path.cwd()}/private")()


def test_doctor_names_a_missing_slurm():
    assert programs.command("doctor", "slurm://login/gpu", "--accelerator", "h100").returncode == 0
    done = programs.command("doctor", "slurm://", env=os.environ | {"SLURM_CONF": os.devnull})
    assert (done.returncode, "FAILED  Slurm" in done.stdout) == (1, True)
