"""What every target has to do."""

import asyncio
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import psutil
import pytest

from remotetune import Data, attach, context, errors, jobs, remote
from tests import programs

pytestmark = pytest.mark.usefixtures("target")


@remote
def sleep_with_children(marker):
    child = subprocess.Popen(["sleep", "600"])
    daemon = subprocess.check_output(
        [
            sys.executable,
            "-c",
            "import subprocess as s; print(s.Popen(['sleep', '600'], start_new_session=True, "
            "stdout=s.DEVNULL).pid)",
        ]
    )
    marker.write_text(f"{os.getpid()} {child.pid} {int(daemon)}\n")
    time.sleep(600)


def test_a_call_runs_in_another_process_and_returns_its_value(capsys):
    @remote
    def divide(a, *, by):
        print("to stdout")
        print("to stderr", file=sys.stderr)
        return os.getpid(), a / by

    pid, value = divide(6, by=4)
    assert (pid != os.getpid(), value) == (True, 1.5)
    assert tuple(capsys.readouterr()) == ("to stdout\n", "to stderr\n")


def test_an_exception_arrives_as_itself_with_its_traceback_and_is_not_retried():
    class QuotaError(Exception):
        def __init__(self, used, limit):
            super().__init__(f"{used} of {limit}")
            self.limit = limit

    @remote(retries=2)
    def overdraw():
        print("attempt", context().attempt)
        try:
            {}["key"]
        except KeyError as error:
            raise QuotaError(5, 4) from error

    with pytest.raises(QuotaError) as caught:
        overdraw()
    assert (str(caught.value), caught.value.limit, type(caught.value.__cause__)) == (
        "5 of 4",
        4,
        KeyError,
    )
    frame = traceback.extract_tb(caught.tb)[-1]
    assert (frame.name, frame.line) == ("overdraw", "raise QuotaError(5, 4) from error")
    assert frame.colno is None
    [job] = jobs()
    assert job.status() == "failed"
    assert [line for line in job.logs() if line.startswith("attempt")] == ["attempt 0"]


def test_output_can_be_followed_while_the_job_runs(tmp_path):
    @remote
    def talk(gate):
        print("first")
        programs.eventually(gate.exists)
        os.write(1, b"10%\r100%\nlast, unfinished \xff")

    job = talk.submit(tmp_path / "gate")
    lines = job.logs(follow=True)
    assert (next(lines), job.status()) == ("first", "running")
    with pytest.raises(TimeoutError, match="still running"):
        job.result(timeout=0.05)
    (tmp_path / "gate").touch()
    assert list(lines) == ["100%", "last, unfinished \ufffd"]
    assert job.status() == "succeeded"


def test_cancel_ends_the_job_and_all_that_it_started(tmp_path):
    job = sleep_with_children.submit(tmp_path / "pids")
    pids = programs.pids_in(tmp_path / "pids")
    attach(job.id).cancel()
    assert job.status() == "cancelled"
    assert not any(map(programs.is_running, pids))
    with pytest.raises(errors.JobCancelledError):
        job.result()


def test_a_function_that_watches_stopping_can_save_its_work():
    @remote
    def careful():
        stopping = context().stopping
        print("ready")
        stopping.wait()
        (context().output_dir / "saved").write_text("step 7")

    job = careful.submit()
    next(job.logs(follow=True))
    job.cancel()
    assert (job.download("got") / "saved").read_text() == "step 7"


def test_the_host_enforces_the_timeout_after_the_caller_is_killed():
    programs.write(
        {
            "submit.py": """
                import os, time
                from remotetune import remote

                print(remote(time.sleep, timeout=1.5).submit(600).id, flush=True)
                os.killpg(0, 9)
            """
        }
    )
    done = subprocess.run(
        [sys.executable, "submit.py"], capture_output=True, text=True, start_new_session=True
    )
    assert done.returncode == -9
    with pytest.raises(errors.JobTimeoutError, match=r"timeout of 1\.5 s"):
        attach(done.stdout.strip()).result(timeout=60)


def test_a_job_outlives_its_submitter(tmp_path):
    code = (
        "from remotetune import remote; from pathlib import Path; import time\n"
        "def wait(gate):\n    while not gate.exists(): time.sleep(0.01)\n    return 42\n"
        "print(remote(wait).submit(Path('gate').absolute()).id)"
    )
    job = attach(programs.python("-c", code))
    assert not job.status().finished
    Path("gate").touch()
    assert job.result() == 42


def test_ctrl_c_during_a_call_ends_the_job_and_its_children(tmp_path):
    code = (
        "import pathlib, signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})\n"
        f"from {__name__} import sleep_with_children as f; f(pathlib.Path('pids').absolute())"
    )
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE) as caller:
        pids = programs.pids_in(tmp_path / "pids")
        caller.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in caller.communicate()[1]
    assert not any(map(programs.is_running, pids))
    assert [job.status() for job in jobs()] == ["cancelled"]


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM])
def test_a_retry_keeps_the_output_and_nothing_else_of_the_lost_attempt(sent):
    @remote(retries=1)
    def preempted():
        import socket

        here = context()
        if here.attempt == 0:
            with socket.create_server(("127.0.0.1", 0)) as server:
                subprocess.Popen(["sleep", "600"], pass_fds=[server.fileno()])
                (here.output_dir / "port").write_text(str(server.getsockname()[1]))
            Path("lock").touch()
            os.kill(os.getpid(), sent)
            time.sleep(600)
        socket.create_server(("127.0.0.1", int((here.output_dir / "port").read_text()))).close()
        return here.attempt, Path("lock").exists()

    assert preempted() == (1, False)


def test_a_killed_worker_is_reported_once_the_retries_are_spent():
    with pytest.raises(
        errors.WorkerLostError, match="attempt 2 of 2, the worker was killed by SIGKILL"
    ):
        remote(signal.raise_signal, retries=1)(signal.SIGKILL)


def test_a_worker_does_not_outlive_its_supervisor(tmp_path):
    job = sleep_with_children.submit(tmp_path / "pids")
    worker, child, daemon = programs.pids_in(tmp_path / "pids")
    psutil.Process(worker).parent().kill()
    os.kill(daemon, signal.SIGKILL)
    with pytest.raises(errors.WorkerLostError, match="supervisor was killed"):
        job.result(timeout=60)
    assert programs.eventually(
        lambda: not programs.is_running(worker) and not programs.is_running(child)
    )


def test_data_arrives_as_a_path_to_a_snapshot_stored_once(home):
    @remote
    def read(inputs):
        file, folder = inputs["pair"]
        return file, file.read_text(), sorted(path.name for path in folder.rglob("*"))

    name = "it's $(a) b.txt"
    programs.write({name: "one", "set/inner/a": "", "set/.env.local": "A=b"})
    inputs = {"pair": [Data(name), Data("set")]}
    job, again = read.submit(inputs), read.submit(inputs)
    Path(name).write_text("two")
    path, text, listed = job.result()
    assert (path.name, text, listed) == (name, "one", ["a", "inner"])
    assert again.result()[0] == path
    assert read(inputs)[1] == "two"
    assert len(list(home.rglob("it's*"))) == 2


def test_map_keeps_the_input_order_and_its_limit(tmp_path):
    @remote
    def add(a, b):
        Path(tmp_path, f"running-{a}").touch()
        if a == 0:  # Ends after all the others.
            programs.eventually(Path(tmp_path, "done-3").exists)
        at_once = len(list(tmp_path.glob("running-*")))
        Path(tmp_path, f"running-{a}").rename(tmp_path / f"done-{a}")
        return a + b, at_once

    sums, at_once = zip(*add.map(iter(range(4)), [10] * 4, max_parallel=2), strict=True)
    assert (sums, max(at_once)) == ((10, 11, 12, 13), 2)


def test_a_failure_in_map_cancels_the_rest_or_is_returned():
    sleep = remote(lambda seconds: time.sleep(seconds))
    assert [type(value) for value in sleep.map([0, -1, 0], return_exceptions=True)] == [
        type(None),
        ValueError,
        type(None),
    ]
    with pytest.raises(ValueError, match="input 1 of map"):
        sleep.map([600, -1, 0], max_parallel=2)
    assert [job.status() for job in jobs()[3:]] == ["cancelled", "failed"]


def test_aio_runs_calls_together_and_cancels_with_its_task(tmp_path):
    async def main():
        task = asyncio.create_task(sleep_with_children.aio(tmp_path / "pids"))
        value = await remote(abs).aio(-3)
        pids = await asyncio.to_thread(programs.pids_in, tmp_path / "pids")
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return value, any(map(programs.is_running, pids))

    assert asyncio.run(main()) == (3, False)


def test_download_replaces_nothing_unasked():
    job = remote(lambda: (context().output_dir / "a").write_text("theirs")).submit()
    job.result()
    programs.write({"got/a": "mine"})
    with pytest.raises(errors.OutputError, match="different a"):
        job.download("got")
    assert Path("got/a").read_text() == "mine"
    programs.write({"earlier/a": "the"})
    assert (job.download("earlier") / "a").read_text() == "theirs"
    assert (job.download("got", overwrite=True) / "a").read_text() == "theirs"
