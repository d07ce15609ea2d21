"""`keep_warm`, beyond what the contract asks of every target."""

import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from remotetune import context, errors, jobs, remote
from remotetune.execution.host.system import slurm_commands, warm_pool
from tests import programs

pid = remote(lambda: os.getpid(), keep_warm=60)


@pytest.fixture(autouse=True)
def _no_worker_is_left(home):
    yield
    warm_pool.dismiss(home, with_chips=False)


def warmly(function, **options):
    return remote(function, keep_warm=60, **options)


def test_a_library_stays_loaded_and_nothing_else_of_the_call_does():
    class Counter:
        pass

    def disturb():
        loaded, left = "colorsys" in sys.modules, os.getenv("LEFT")
        __import__("colorsys")
        os.environ["LEFT"] = "behind"
        sys.path.append("/nowhere")
        Counter.marks = getattr(Counter, "marks", 0) + 1
        sys.kept_class = Counter
        assert set(re.findall(r"/jobs/([^/]+)", os.environ["PYTHONPATH"])) == {context().job_id}
        return loaded, left, sys.path.count("/nowhere"), Counter.marks, os.getcwd()

    first, second = warmly(disturb)(), warmly(disturb)()
    assert (first[:4], second[:4]) == ((False, None, 1, 1), (True, None, 1, 1))
    assert jobs()[1].id in second[4]


def test_an_exception_keeps_the_worker_unless_it_is_the_devices():
    def fail(message):
        raise RuntimeError(message)

    before = pid()
    with pytest.raises(RuntimeError):
        warmly(fail)("a slip")
    assert pid() == before
    with pytest.raises(RuntimeError):
        warmly(fail)("CUDA error: device-side assert triggered")
    assert not programs.is_running(before)


@pytest.mark.parametrize("generations", [0, 1, 2], ids=["worker", "node", "supervisor"])
def test_a_crash_between_calls_costs_no_call(generations):
    worker = psutil.Process(pid())
    [worker, *worker.parents()][generations].kill()
    programs.eventually(lambda: not programs.is_running(worker.pid))
    assert pid() != worker.pid


def test_a_job_in_a_warm_worker_has_its_own_timeout_and_retries():
    def die_once():
        if context().attempt == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return os.getpid()

    first = pid()
    second = warmly(die_once, retries=1)()
    assert (programs.is_running(first), pid()) == (False, second)
    with pytest.raises(errors.JobTimeoutError):
        warmly(lambda: time.sleep(600), timeout=0.2)()
    assert not programs.is_running(second)


def test_a_job_in_a_warm_worker_is_lost_with_its_supervisor():
    worker = psutil.Process(pid())
    job = warmly(lambda: time.sleep(600)).submit()
    programs.eventually(lambda: job.status() == "running")
    worker.parents()[1].kill()
    with pytest.raises(errors.WorkerLostError):
        job.result(timeout=60)


def test_what_is_read_only_at_the_start_gets_a_new_worker(monkeypatch):
    first = pid()
    assert pid.options(env={"LITERAL": "1"})() == first
    assert pid.options(env={"OMP_NUM_THREADS": "3"})() != first
    assert pid.options(keep_warm=0)() != first
    monkeypatch.setenv("HF_HOME", "/elsewhere")
    assert warmly(lambda: os.getenv("HF_HOME"))() == "/elsewhere"


def test_an_edited_library_outside_the_project_gets_a_new_worker(tmp_path_factory, monkeypatch):
    library = tmp_path_factory.mktemp("library")
    monkeypatch.syspath_prepend(library)
    read = warmly(lambda: (os.getpid(), __import__("outside").VALUE))
    programs.write({"outside.py": "VALUE = 1"}, library)
    assert read() == read()
    programs.write({"outside.py": "VALUE = 22"}, library)
    assert read()[1] == 22


def test_an_earlier_secret_that_a_library_remembers_is_still_not_stored(token, home, monkeypatch):
    def remember():
        sys.remembered = getattr(sys, "remembered", os.getenv("HF_TOKEN"))
        print(sys.remembered)
        return sys.remembered, os.getenv("HF_TOKEN")

    warmly(remember, capture_env_vars=["HF_TOKEN"])()
    with pytest.warns(UserWarning, match="never stored"):
        assert warmly(remember)() == ("***", None)
    assert (list(jobs()[1].logs()), programs.files_holding(token, home)) == (["***"], [])


def test_a_thread_at_work_is_waited_for_and_an_idle_pool_is_not():
    def keep_a_pool():
        sys.pool = ThreadPoolExecutor()
        sys.pool.submit(abs, 1).result()
        time.sleep(0.1)
        return os.getpid()

    def save_later():
        threading.Timer(0.3, (context().output_dir / "late").touch).start()

    assert warmly(keep_a_pool)() == pid()
    job = warmly(save_later).submit()
    job.result()
    assert (job.download("got") / "late").exists()
    assert "is not kept warm: the thread" in next(job.logs())


def test_each_run_of_a_script_gets_its_own_files():
    script = """
        import logging, os, sys
        logging.basicConfig(filename="log", format="%(message)s")
        logging.warning(sys.argv[1])
        unclosed = open("pid", "w")
        unclosed.write(str(os.getpid()))
        def holds_the_globals(): ...
    """
    programs.write({"train.py": script})
    for word in ("one", "two"):
        assert programs.command("run", "--keep-warm", 60, "train.py", word).returncode == 0
    logs, pids = (
        [Path("outputs", job.id, name).read_text() for job in jobs()] for name in ("log", "pid")
    )
    assert (logs, pids[0] == pids[1] != "") == (["one\n", "two\n"], True)


def test_a_worker_on_an_accelerator_makes_room_for_another_job(monkeypatch, tmp_path):
    programs.write({"bin/nvidia-smi": "#!/bin/sh\necho '0, GPU-aa, NVIDIA L4'"})
    Path("bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    on_cpu, on_gpu = pid.options(accelerator="cpu")(), pid.options(accelerator="l4")()
    assert remote(psutil.pid_exists, accelerator="l4")(on_gpu) is False
    assert programs.is_running(on_cpu)


def test_many_calls_leave_no_process_or_handle_behind():
    def handles(worker):
        return [each.num_fds() for each in (psutil.Process(), worker, *worker.parents()[:2])]

    worker = psutil.Process(pid())
    before = handles(worker)
    assert set(warmly(lambda _: os.getpid()).map(range(20), max_parallel=1)) == {worker.pid}
    programs.eventually(lambda: all(map(int.__le__, handles(worker), before)), seconds=5)
    assert len(worker.parents()[1].children(recursive=True)) == 2


@pytest.mark.thorough
def test_a_warm_gang_starts_its_process_groups_again():
    @remote(hosts=2, target="simulate", keep_warm=60)
    def collect():
        import jax
        import torch

        jax.distributed.initialize()
        total = jax.pmap(lambda x: jax.lax.psum(x, "hosts"), "hosts")(jax.numpy.array([2]))
        torch.distributed.init_process_group("gloo")
        torch.distributed.all_reduce(tensor := torch.tensor(3))
        return os.getpid(), int(total[0]), tensor.item()

    first = collect()
    assert (first[1:], collect()) == ((4, 6), first)


def test_slurm_refuses_retries_and_reads_its_times():
    with pytest.raises(errors.TargetError, match="keep_warm does not go with retries"):
        pid.options(target="slurm://", retries=1)()
    assert [slurm_commands.seconds(text) for text in ("1-02:00:03", "UNLIMITED")] == [
        93603,
        float("inf"),
    ]
