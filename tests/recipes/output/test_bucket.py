"""A run's checkpoints and lease in a bucket, on an S3 server."""

import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import fsspec
import pytest

from remotetune import errors, jobs, run_tuning
from remotetune.recipes.output import bucket_lock, sync
from remotetune.recipes.output.bucket import Bucket
from remotetune.recipes.training.progress import Progress
from tests import programs, runs

TRAIN = {"steps": 8, "batch_size": 2, "save_every": 1}


@pytest.fixture(autouse=True)
def _quick_renewals(monkeypatch):
    monkeypatch.setattr(bucket_lock, "SECONDS_BETWEEN_RENEWALS", 0.2)


def saved_steps(url):
    found = fsspec.filesystem("s3").find(f"{url}/checkpoints", refresh=True)
    return sorted({int(name.split("/")[-2][5:]) for name in found})


def test_training_goes_on_while_an_upload_hangs(tune, bucket, monkeypatch):
    has_ended, sent = threading.Event(), []
    publish, stepped = sync.publish_checkpoint, Progress.stepped

    def slowly(folder, path):
        assert has_ended.wait(60)
        publish(folder, path)
        sent.append(path.name)

    def watch(self, state):
        stepped(self, state)
        if state.step == 8:
            has_ended.set()

    monkeypatch.setattr(sync, "publish_checkpoint", slowly)
    monkeypatch.setattr(Progress, "stepped", watch)
    result = tune(train=TRAIN, output=f"{bucket}/run")
    assert int(sent[0][5:]) < 7, "one that was pruned meanwhile has arrived whole"
    assert saved_steps(f"{bucket}/run") == [7, 8]
    assert len(list(result.output.glob("checkpoints/*"))) == 2


def test_a_stopped_run_is_in_the_bucket_and_a_corrupt_step_there_is_passed_over(
    tune, bucket, capsys
):
    settings = {"train": TRAIN | {"save_every": 3}, "output": f"{bucket}/run"}
    with runs.surviving_sigterm(), runs.signal_in_step(signal.SIGTERM, 5):  # noqa: SIM117
        with pytest.raises(SystemExit):
            tune(**settings)
    store = fsspec.filesystem("s3")
    assert saved_steps(f"{bucket}/run") == [3, 5]
    assert not store.exists(f"{bucket}/run/.lock")
    shutil.rmtree("outputs")
    store.pipe_file(f"{bucket}/run/checkpoints/step-000005/weights.safetensors", b"torn")
    assert tune(**settings).metrics["eval_loss"] == tune(train=TRAIN).metrics["eval_loss"]
    said = capsys.readouterr().err
    assert "step-000005 is damaged" in said and "Resuming after step 3" in said
    assert saved_steps(f"{bucket}/run") == [3, 6]


def test_a_second_run_is_refused_and_a_dead_one_does_not_block(tune, bucket, checkpoint, capsys):
    url = f"{bucket}/run"
    code = f"""if True:
        import pathlib, time
        from remotetune.recipes.output import bucket, bucket_lock
        bucket_lock.SECONDS_BETWEEN_RENEWALS = 0.1
        with bucket_lock.BucketLock(bucket.Bucket({url!r}, pathlib.Path())):
            time.sleep(600)
    """
    with subprocess.Popen([sys.executable, "-c", code]) as holder:
        try:
            programs.eventually(lambda: Bucket(url, Path()).read(".lock"))
            with pytest.raises(errors.OutputError, match=r"Another run, on \S+, is writing to s3"):
                tune(output=url)
            with pytest.raises(errors.OutputError, match="Another run"):
                run_tuning(model=checkpoint("llama"), output=url)
        finally:
            holder.kill()
    assert jobs() == []
    capsys.readouterr()
    assert tune(output=url).metrics["steps"] == 2
    assert "Waiting" not in capsys.readouterr().err


@pytest.mark.parametrize(("age", "waits"), [(0, True), (3600, False)])
def test_the_lease_of_a_host_that_vanished_runs_out(bucket, capsys, age, waits):
    store = Bucket(f"{bucket}/run", Path())
    store.write(".lock", json.dumps({"token": "theirs", "renewed": time.time() - age}).encode())
    with bucket_lock.BucketLock(store):
        assert b"theirs" not in store.read(".lock")
    assert store.read(".lock") is None
    assert ("Waiting up to" in capsys.readouterr().err) == waits


def test_a_run_whose_lease_was_taken_writes_no_more(bucket):
    store, theirs = Bucket(f"{bucket}/run", Path()), Bucket(f"{bucket}/run", Path())

    def is_refused():
        theirs.write(".lock", b'{"token": "theirs"}')
        try:
            store.write("file", b"")
        except errors.OutputError as error:
            return "Another run" in str(error)

    with bucket_lock.BucketLock(store):
        assert not theirs.create(".lock", b"")
        programs.eventually(is_refused)
    assert b"theirs" in theirs.read(".lock")
