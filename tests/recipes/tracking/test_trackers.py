import json
import socket
import struct
import sys
import threading
import time
from pathlib import Path

import mlflow
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto import wandb_internal_pb2

from remotetune import TuningConfig, errors, run_tuning
from remotetune.recipes.tracking import background
from remotetune.recipes.tracking.mlflow import for_job
from tests import programs, servers
from tests.recipes.curves import column

TRAIN = {"steps": 5, "batch_size": 2, "save_every": 2}


def wandb_records(path):
    """The file is a LevelDB log of protocol buffers, after a header of its own."""
    data, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
        _, length, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield wandb_internal_pb2.Record.FromString(parts)
            parts = b""


def test_every_tracker_continues_a_resumed_run(tune, interrupt, mlflow_server):
    settings = {
        "task": "dpo",
        "train": TRAIN,
        "output": "run",
        "track": ["tensorboard", "wandb", "mlflow"],
        "wandb": {"project": "tests"},
        "mlflow": {"tracking_uri": mlflow_server, "experiment": "resumed", "register_as": "tuned"},
    }
    client = mlflow.MlflowClient(mlflow_server)
    interrupt(3, **settings)
    experiment = [client.get_experiment_by_name("resumed").experiment_id]
    assert [run.info.status for run in client.search_runs(experiment)] == ["FAILED"]
    result = tune(**settings)

    [run] = client.search_runs(experiment)
    events = EventAccumulator("run/tensorboard", purge_orphaned_data=False).Reload()
    for key in ("loss", "learning_rate", "reward_margin"):
        logged = client.get_metric_history(run.info.run_id, key)
        for points in (logged, events.Scalars(key)):
            assert [point.step for point in points] == [1, 2, 3, 4, 5]
            assert [point.value for point in points] == pytest.approx(column(result, key))
    assert [point.step for point in events.Scalars("eval_loss")] == [0, 5]
    assert (run.info.status, run.data.params["dpo.beta"]) == ("FINISHED", "0.1")
    assert run.data.metrics["eval_accuracy"] == result.metrics["eval_accuracy"]
    assert run.data.metrics["system/host-0/system_memory_usage_megabytes"] > 0
    [version] = client.search_model_versions("name = 'tuned'")
    assert version.run_id == run.info.run_id
    stored = Path(client.download_artifacts(run.info.run_id, "model", "."), "adapter_config.json")
    assert stored.read_bytes() == (result.adapter / "adapter_config.json").read_bytes()

    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    records = [record for path in files for record in wandb_records(path)]
    runs = {(r.run.run_id, r.run.project) for r in records if r.HasField("run")}
    assert [project for _, project in runs] == ["tests"]
    lines = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
        if record.HasField("history")
    ]
    # Offline, nothing says what the first part has logged, so step 3 is in both.
    losses = [(line["_step"], line["loss"]) for line in lines if "loss" in line]
    assert losses == [(step, column(result)[step - 1]) for step in (1, 2, 3, 3, 4, 5)]


@pytest.mark.thorough
def test_the_first_host_logs_the_run_and_each_its_own_load(
    checkpoint, mlflow_server, monkeypatch, capsys
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "hosts")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "not-captured")
    run_tuning(
        model=checkpoint("llama"),
        train={"steps": 3},
        samples=[],
        track="mlflow",
        hosts=2,
        target="simulate",
    )
    assert "MLFLOW_TRACKING_TOKEN stays here" in capsys.readouterr().err
    client = mlflow.MlflowClient(mlflow_server)
    [run] = client.search_runs([client.get_experiment_by_name("hosts").experiment_id])
    assert len(client.get_metric_history(run.info.run_id, "loss")) == 3
    hosts = {key.split("/")[1] for key in run.data.metrics if key.startswith("system/")}
    assert hosts == {"host-0", "host-1"}


@pytest.mark.parametrize(
    ("uri", "meant"),
    [
        ("sqlite:///a.db", "sqlite:///{}/a.db"),
        ("sqlite:////a.db", "sqlite:////a.db"),
        ("file:runs", "file:{}/runs"),
        ("./runs", "{}/runs"),
        ("http://localhost", "http://localhost"),
        ("databricks", "databricks"),
    ],
)
def test_a_store_in_a_file_is_the_callers_and_not_the_jobs(uri, meant, capsys):
    config = TuningConfig(track="mlflow", mlflow={"tracking_uri": uri})
    assert for_job(config, is_here=True).tracking_uri == meant.format(Path.cwd())
    assert for_job(config, is_here=False).tracking_uri == uri
    assert ("on the job's host" in capsys.readouterr().err) == (uri[0] in "sf.")


def test_wandb_is_off_without_a_key_and_asks_nothing(tune, monkeypatch, capsys):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", "absent")
    monkeypatch.setitem(sys.modules, "wandb", None)  # Any use of it would fail, and warn.
    tune(track=["wandb", "mlflow"])
    said = capsys.readouterr().err
    assert "wandb is off: WANDB_API_KEY is not set" in said
    assert "mlflow is off" in said
    assert "Warning" not in said


@pytest.mark.parametrize("is_silent", [False, True], ids=["refusing", "silent"])
def test_a_tracker_that_is_down_costs_one_warning(tune, monkeypatch, capsys, is_silent):
    monkeypatch.setattr(background, "SECONDS_FOR_METRICS", 2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1] if is_silent else servers.free_port()
        result = tune(
            track=["mlflow", "tensorboard"], mlflow={"tracking_uri": f"http://127.0.0.1:{port}"}
        )
        assert capsys.readouterr().err.count("Warning: cannot track with mlflow") == 1
    events = EventAccumulator(str(result.output / "tensorboard")).Reload()
    assert len(events.Scalars("loss")) == result.metrics["steps"] == 2


@pytest.mark.thorough
def test_wandb_with_its_server_down_costs_a_warning(checkpoint, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{servers.free_port()}")
    program = """
        import sys
        from remotetune import recipes
        from remotetune.recipes.tracking import courier

        courier.SECONDS_FOR_METRICS = 4
        sys.stderr = sys.stdout
        result = recipes.sft(model=sys.argv[1], train={"steps": 1}, samples=[], track="wandb")
        print(result.metrics["steps"])
    """
    programs.write({"program.py": program})
    lines = programs.python("program.py", checkpoint("llama"), timeout=120).splitlines()
    assert any(line.startswith("Warning: cannot track with wandb") for line in lines)
    assert "1" in lines


def test_a_tracker_that_comes_back_gets_what_it_missed(monkeypatch):
    monkeypatch.setattr(background, "SECONDS_BETWEEN_TRIES", 0.01)
    is_up, held = threading.Event(), [0]

    class Flaky:
        def open(self):
            return held[-1]

        def log(self, lines):
            if not is_up.is_set():
                raise ConnectionError
            held.extend(line["step"] for line in lines)

        def close(self, result):
            held.append(result)

    sender = background.BackgroundTracker("flaky", Flaky(), [{"step": 0}])
    for step in range(1, 121):
        sender.add({"step": step})
    time.sleep(0.05)
    is_up.set()
    sender.end("done")
    sender.wait()
    assert held == [*range(121), "done"]


def test_a_missing_client_or_a_stored_password_is_refused_before_the_run(tune, monkeypatch):
    with pytest.raises(errors.ConfigError, match="MLFLOW_TRACKING_URI") as caught:
        tune(mlflow={"tracking_uri": "https://me:hunter2@localhost"})
    assert "hunter2" not in str(caught.value)
    for name in ("tensorboard", "mlflow", "wandb"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    with pytest.raises(errors.MissingExtraError, match=r"remotetune\[tensorboard,mlflow\]"):
        tune(track=["tensorboard", "wandb", "mlflow"])
