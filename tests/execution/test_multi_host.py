"""What every target with several hosts has to do."""

import os
import signal
import time
from pathlib import Path

import pytest

from remotetune import Data, context, errors, jobs, remote
from tests import programs

pytestmark = pytest.mark.usefixtures("multi_host_target")


def test_jax_and_torch_collectives_cross_the_hosts(multi_host_target, token):
    simulated = multi_host_target == "simulate"

    @remote(
        hosts=2,
        accelerator="cpu",
        requirements=None if simulated else ["jax", "torch"],
        capture_env_vars=["HF_TOKEN"],
    )
    def collect(numbers):
        import jax
        import torch

        own = int(numbers.read_text().split()[context().rank]) * len(os.environ["HF_TOKEN"])
        jax.distributed.initialize()
        total = jax.pmap(lambda x: jax.lax.psum(x, "hosts"), "hosts")(jax.numpy.array([own]))
        torch.distributed.init_process_group("gloo")
        tensor = torch.tensor(own)
        torch.distributed.all_reduce(tensor)
        torch.distributed.destroy_process_group()
        print("process", jax.process_index(), "on", os.uname().nodename)
        return context().rank, int(total[0]), tensor.item()

    programs.write({"numbers": "3 40"})
    assert collect(Data("numbers")) == (0, 43 * len(token), 43 * len(token))
    said = sorted(line.split() for line in jobs()[0].logs() if " process " in line)
    assert [words[:4] for words in said] == [["[rank", f"{n}]", "process", str(n)] for n in (0, 1)]
    assert len({words[-1] for words in said}) == (1 if simulated else 2)


@remote(hosts=2, accelerator="cpu")
def save_and_wait(meeting):
    here = context()
    saved = here.output_dir / f"saved-{here.rank}"
    if here.attempt == 0:
        saved.write_text(f"by rank {here.rank}")
        (meeting / f"pid-{here.rank}").write_text(f"{os.getpid()}\n")
        time.sleep(600)
    print("found", saved.read_text())
    return here.attempt


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.thorough), 1])
def test_a_killed_worker_stops_the_other_and_a_retry_succeeds(meeting, victim):
    job = save_and_wait.options(retries=1).submit(meeting)
    pids = [programs.pids_in(meeting / f"pid-{rank}")[0] for rank in (0, 1)]
    os.kill(pids[victim], signal.SIGKILL)
    # Nothing here speaks to the job meanwhile, as if the laptop were closed.
    programs.eventually(lambda: not any(map(programs.is_running, pids)))
    assert job.result(timeout=90) == 1
    log = "\n".join(job.logs())
    assert f"rank {victim} of 2 was killed by SIGKILL" in log
    assert "[rank 0] found by rank 0" in log
    assert "[rank 1] found by rank 1" in log
    assert sorted(path.name for path in job.download("got").iterdir()) == ["saved-0", "saved-1"]


@pytest.mark.above_targets
def test_without_retries_a_killed_worker_ends_the_job(meeting):
    job = save_and_wait.submit(meeting)
    pids = [programs.pids_in(meeting / f"pid-{rank}")[0] for rank in (0, 1)]
    os.kill(pids[1], signal.SIGKILL)
    with pytest.raises(errors.WorkerLostError, match="rank 1 of 2 was killed"):
        job.result(timeout=60)
    assert not any(map(programs.is_running, pids))


@pytest.mark.above_targets
def test_another_ranks_exception_stops_the_first_and_arrives_as_itself(meeting):
    @remote(hosts=2, accelerator="cpu")
    def gang():
        (meeting / f"pid-{context().rank}").write_text(f"{os.getpid()}\n")
        if context().rank == 1:
            programs.pids_in(meeting / "pid-0")
            raise KeyError("shard")
        time.sleep(600)

    with pytest.raises(KeyError, match="rank 1 of 2 raised KeyError"):
        gang()
    assert not programs.is_running(*programs.pids_in(meeting / "pid-0"))


def test_hosts_that_share_no_disk_lose_no_file_of_the_same_name(multi_host_target):
    @remote(hosts=2, accelerator="cpu")
    def write():
        (context().output_dir / "same").write_text("alike")
        (context().output_dir / "own").write_text(str(context().rank))
        (context().output_dir / "own").chmod(0o750)

    job = write.submit()
    job.result()
    folder = job.download("got")
    files = {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}
    if multi_host_target.startswith(("ssh", "ray", "gke")):
        assert files == {"same": "alike", "own": "0", "rank-1/own": "1"}
        assert (folder / "rank-1/own").stat().st_mode & 0o777 == 0o750
    else:
        assert files.keys() == {"same", "own"}


def test_each_ranks_files_come_back_while_a_script_still_runs():
    script = """
        import os, pathlib, time
        pathlib.Path("rank").write_text(os.environ["RANK"])
        time.sleep(600)
    """
    programs.write({"app/train.py": script})
    programs.command("run", "--hosts", 2, "--accelerator", "cpu", "--detach", "train.py", cwd="app")
    [job] = jobs()
    programs.eventually(lambda: len(list(job.download("got").rglob("rank"))) == 2, seconds=120)
    assert [Path("got", name).read_text() for name in ("rank", "rank-1/rank")] == ["0", "1"]


@pytest.mark.above_targets
def test_a_gang_stays_warm_as_a_whole_or_not_at_all(multi_host_target, meeting):
    if multi_host_target.startswith("gke"):
        pytest.skip("keep_warm is refused there")

    @remote(hosts=2, accelerator="cpu", keep_warm=60)
    def look(name):
        (meeting / f"{name}-{context().rank}").write_text(f"{os.getpid()} {os.environ['N']}\n")
        if name == "failing" and context().rank:
            raise KeyError("shard")

    def seen(name, number):
        look.options(env={"N": number})(name)
        return [programs.pids_in(meeting / f"{name}-{rank}") for rank in (0, 1)]

    assert seen("first", "1") == seen("second", "1")
    (one, first), (other, second) = seen("changed", "2")
    assert (first, second) == (2, 2)
    with pytest.raises(KeyError, match="shard"):
        seen("failing", "2")
    assert not any(map(programs.is_running, (one, other)))
