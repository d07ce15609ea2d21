"""A stopped run goes on, and its output arrives whole."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import s3fs

from remotetune import attach, cli, context, errors, jobs, recipes, remote, run_tuning
from remotetune.execution.host.system import warm_pool
from remotetune.recipes.engines.torch.engine import TorchEngine
from tests import programs, runs, tiny
from tests.recipes.curves import column

pytestmark = pytest.mark.long


@pytest.fixture
def settings(checkpoint, home):
    rows = tiny.write_rows(Path("train.jsonl").absolute(), tiny.ORDERS[:12])
    yield {
        "model": str(checkpoint("llama")),
        "data": {"path": str(rows), "eval": 0.34},
        "train": {"epochs": 2, "batch_size": 2, "eval_every": 2},
        "samples": [],
        "keep_warm": 60,
    }
    warm_pool.dismiss(home, with_chips=False)


def weights(folder):
    return Path(folder, "adapter/adapter_model.safetensors").read_bytes()


@pytest.mark.parametrize("rounds", [3, pytest.param(40, marks=pytest.mark.thorough)])
def test_after_any_interruption_the_same_call_gives_an_undisturbed_runs_files(checkpoint, rounds):
    said = programs.on_a_small_disk(64, "-m", "tests.interruptions", checkpoint("llama"), rounds)
    print(said)
    assert said.count("the first call exited") == rounds


def test_a_run_that_timed_out_goes_on_with_no_output_and_refuses_edited_rows(settings, capsys):
    run_tuning(**settings)  # Leaves a warm worker, so that the time goes into steps.
    settings["train"] = {"steps": 400, "batch_size": 1}
    # A checkpoint holds the samples' prompts, and has to travel whatever they look like.
    settings |= {"samples": ["ghp_" + "a1B2" * 9], "sample_tokens": 1}
    with pytest.raises(errors.JobTimeoutError):
        run_tuning(**settings, timeout=2)
    step = capsys.readouterr().err.split("saved after step ")[1].split(".")[0]
    [folder] = [path.parent for path in Path("outputs").glob("*/.job.json")]

    rows = Path("train.jsonl").read_text()
    Path("train.jsonl").write_text(rows.replace("day", "date", 1))
    with pytest.raises(errors.OutputError, match=r"data\.path: 'content"):
        run_tuning(**settings, output=folder)
    with pytest.raises(errors.OutputError, match="remotetune download"):
        recipes.sft(**settings, output=folder)
    Path("train.jsonl").write_text(rows)

    result = run_tuning(**settings)
    assert f"Resuming after step {step}." in capsys.readouterr().err
    assert (result.output, column(result, "step")) == (folder.absolute(), list(range(1, 401)))
    assert not (folder / ".job.json").exists()
    run_tuning.submit(**settings).cancel()
    assert len(list(Path("outputs").iterdir())) == 3


def test_a_run_stopped_in_an_evaluation_goes_on_from_its_own_config(settings, monkeypatch):
    real, calls = TorchEngine.forward, []

    def signalled(*arguments):
        calls.append(None)
        if len(calls) == 6:  # Each evaluation has four bins.
            signal.raise_signal(signal.SIGTERM)
        return real(*arguments)

    settings["train"]["micro_batch_tokens"] = 8
    with monkeypatch.context() as patched, runs.surviving_sigterm(), pytest.raises(SystemExit):
        patched.setattr(TorchEngine, "forward", signalled)
        recipes.sft(**settings, output="run")
    state = json.loads(Path("run/checkpoints/step-000002/state.json").read_text())["state"]
    assert "eval_loss" not in state["history"][-1]
    assert cli.main(["tune", "run/config.json", "--output", "run"]) == 0
    assert weights("run") == weights(recipes.sft(**settings).output)
    assert run_tuning(**settings, output="run") == run_tuning("run/config.json", output="run")
    with pytest.raises(errors.OutputError, match=r"train\.epochs: 2.0 there"):
        run_tuning(**settings | {"train": {"batch_size": 2}}, output="run")


def test_a_broken_delivery_is_not_finished_and_is_completed_where_the_folder_is_now(
    settings, monkeypatch
):
    def broken(source, copy):
        copy.write(source.read(100))
        if str(copy.name).endswith("merged/model.safetensors"):
            raise KeyboardInterrupt
        copy.write(source.read())

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(shutil, "copyfileobj", broken)
        run_tuning(**settings, merge=True, output="run")
    assert [name for name in os.listdir("run") if not name.startswith(".")] == []
    Path("run").rename("moved")
    Path("moved/config.json").write_text("mine")
    with pytest.raises(errors.OutputError, match=r"different config\.json"):
        jobs()[0].download("moved")
    Path("moved/config.json").unlink()
    result = run_tuning(**settings, merge=True, output="moved")
    assert (result.output, Path("run").exists(), len(jobs())) == (
        Path("moved").absolute(),
        False,
        1,
    )
    merged = Path("moved/merged/model.safetensors").read_bytes()
    assert merged == (jobs()[0].download("all") / "merged/model.safetensors").read_bytes()
    assert sorted(os.listdir("moved")) == sorted(os.listdir("all"))

    # A finished run gets its merge on the target, and the user's edits stay.
    Path("moved/merged/model.safetensors").unlink()
    Path("moved/adapter/README.md").write_text("mine")
    run_tuning(**settings, merge=True, output="moved")
    assert Path("moved/merged/model.safetensors").read_bytes() == merged
    assert Path("moved/adapter/README.md").read_text() == "mine"

    # As 0.1.0 left a folder when its delivery broke off.
    Path("moved/merged/model.safetensors").unlink()
    Path("moved/.job.json").write_text(json.dumps({"id": jobs()[0].id, "identity": {}}))
    run_tuning(**settings, merge=True, output="moved")
    assert Path("moved/merged/model.safetensors").read_bytes() == merged
    assert (Path("moved/adapter/README.md").read_text(), len(jobs())) == ("mine", 2)


@pytest.mark.parametrize("in_bucket", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_calls_that_start_together_share_a_job_which_a_followers_ctrl_c_leaves(
    settings, request, in_bucket
):
    settings["output"] = f"{request.getfixturevalue('bucket')}/run" if in_bucket else "run"
    settings |= {"capture_env_vars": ["AWS_*"]}
    Path("run.json").write_text(json.dumps(settings))
    words = [sys.executable, "-m", "remotetune", "tune", "run.json"]
    logs = [Path(f"{number}.log") for number in range(3)]
    callers = [
        subprocess.Popen(
            words,
            stderr=log.open("w"),
            stdout=subprocess.DEVNULL,
            # A shell's background jobs ignore Ctrl-C, and so do their children.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        for log in logs
    ]
    follower = programs.eventually(
        lambda: [n for n, log in enumerate(logs) if "already this run" in log.read_text()]
    )[0]
    callers[follower].send_signal(signal.SIGINT)
    codes = [caller.wait() for caller in callers]
    assert (codes.pop(follower) != 0, codes) == (True, [0, 0]), [x.read_text() for x in logs]
    assert [job.status() for job in jobs()] == ["succeeded"]
    assert attach(jobs()[0].id).result().metrics["steps"] == 8


def test_the_recipes_of_a_preempted_function_go_on_in_its_next_attempt(settings):
    def tune():
        finished = recipes.sft(**settings)
        results = []
        for attempt, more in enumerate([{"seed": 1}, {"seed": 2, "output": "run"}]):
            os.makedirs("run", exist_ok=True)
            with runs.signal_in_step(signal.SIGTERM, 4 if context().attempt == attempt else 0):
                results.append(recipes.sft(**settings, **more))
        return finished, results

    job = remote(tune, retries=2).submit()
    finished, results = job.result()
    log = "\n".join(job.logs())
    assert (log.count("Resuming after step"), log.count("Before tuning")) == (2, 3)
    assert [column(run, "step") for run in results] == [list(range(1, 9))] * 2
    assert (job.download("got") / finished.output.name / "adapter/README.md").is_file()


def test_a_sweep_with_no_output_goes_on_in_its_folder(settings):
    members = [{"seed": 1}, {"data.path": "later.jsonl"}]
    broken = run_tuning.map(members, **settings, return_exceptions=True)
    assert isinstance(broken[1], errors.DataError)
    shutil.copy("train.jsonl", "later.jsonl")
    again = run_tuning.map(members, **settings)
    assert (again[0], len(jobs())) == (broken[0], 2)
    assert run_tuning.map(members, **settings)[0].output != again[0].output


@pytest.mark.thorough
def test_once_a_job_has_ended_its_bucket_alone_says_what_there_is(settings, bucket):
    settings |= {"output": f"{bucket}/run", "capture_env_vars": ["AWS_*"]}
    job = run_tuning.submit(**settings)
    programs.eventually(lambda: job.status() == "succeeded", 120)
    (store := s3fs.S3FileSystem()).rm(settings["output"], recursive=True)
    run_tuning(**settings, seed=1)
    store.invalidate_cache()
    assert store.exists(f"{bucket}/run/summary.json")
