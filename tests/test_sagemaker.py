import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from remotetune import TuningConfig, cli, errors, recipes
from remotetune.sagemaker.hyperparameters import to_settings
from tests import oracles, programs, servers, tiny

GIVEN = {
    "base_model": "org/model",
    "base_model_revision": "1234567",
    "parent_model_artifact": "s3://bucket/model.tar.gz",
    "n_epochs": 2,
    "learning_rate": 5e-5,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "max_seq_length": 300,
    "max_prompt_length": 200,
    "max_completion_length": 100,
    "lora_rank": 8,
    "lora_alpha": 24,
    "lora_dropout": 0.05,
    "lora_target_modules": ["q_proj", "v_proj"],
    "dpo_beta": 0.2,
    "dpo_loss_type": "robust",
    "dpo_label_smoothing": 0.1,
    "dpo_reference_free": True,
    "trust_remote_code": False,
    "train.schedule": "linear",
    "data.columns.prompt": "Ask",
    "data.system": None,
    "sagemaker_program": "train.py",
}
MEANT = TuningConfig(
    model={"name": "org/model", "revision": "1234567", "adapter": "s3://bucket/model.tar.gz"},
    data={"max_length": 300, "columns": {"prompt": "Ask"}},
    train={"epochs": 2, "learning_rate": 5e-5, "batch_size": 12, "schedule": "linear"},
    lora={"rank": 8, "alpha": 24, "dropout": 0.05, "targets": "q_proj,v_proj"},
    dpo={
        **{"beta": 0.2, "loss": "robust", "label_smoothing": 0.1, "reference_free": True},
        **{"max_prompt_length": 200, "max_completion_length": 100},
    },
)


def lay_out(hyperparameters, files, root="ml"):
    quoted = {name: json.dumps(value) for name, value in hyperparameters.items()}
    rows = {f"input/data/{k}": "".join(json.dumps(r) + "\n" for r in v) for k, v in files.items()}
    programs.write({"input/config/hyperparameters.json": json.dumps(quoted), **rows}, root)


@pytest.mark.parametrize("quote", [str, repr, json.dumps, lambda v: json.dumps(json.dumps(v))])
def test_hyperparameters_mean_the_same_however_they_are_quoted(quote, monkeypatch):
    texts = {name: quote(value) for name, value in GIVEN.items()}
    assert TuningConfig(**to_settings(texts, processes=2)).model_dump() == MEANT.model_dump()
    for name, text in texts.items():
        monkeypatch.setenv(f"SM_HP_{name.upper().replace('.', '_')}", text)
    assert TuningConfig(**to_settings({"lora.rank": "99"}, 2)).model_dump() == MEANT.model_dump()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"n_epoch": "1"}, "Did you mean 'n_epochs'"),
        ({"gradient_accumulation_steps": "0"}, "whole number from 1"),
        ({"gradient_accumulation_steps": "2", "train.batch_size": "4"}, "Give it or them"),
        ({"n_epochs": "2", "train.steps": "4"}, "Give one"),
    ],
)
def test_a_bad_hyperparameter_is_named(given, message):
    with pytest.raises(errors.ConfigError, match=message):
        to_settings(given, 1)


def test_a_job_continues_from_the_archive_of_the_one_before(checkpoint, monkeypatch, capsys):
    folder = checkpoint("llama")
    shared = {"base_model": "org/tiny", "samples": [], "model.dtype": "float32"}
    lay_out(shared | {"train.steps": 2}, {"training/rows.jsonl": tiny.ORDERS[:8]}, "first")
    shutil.copytree(folder, "first/input/data/base_model")
    assert cli.main(["sagemaker", "--root", "first", "train"]) == 0
    assert "steps=2;" in capsys.readouterr().out

    parent = str(Path("first/output/model.tar.gz").absolute())
    files = {"training/train.jsonl": tiny.PAIRS[:8], "training/validation.jsonl": tiny.PAIRS[8:11]}
    lay_out(shared | {"parent_model_artifact": parent, "n_epochs": 2}, files)
    os.mkdir("channel")
    with tarfile.open("channel/model.tar.gz", "w:gz") as tar:
        tar.add(folder, "snapshot")
    variables = {"CHANNEL_BASE_MODEL": "channel", "MODEL_DIR": "model", "OUTPUT_DIR": "out"}
    for name, value in (variables | {"HP_DPO_BETA": '"0.5"'}).items():
        monkeypatch.setenv(f"SM_{name}", value)
    assert cli.main(["sagemaker", "--root", "ml"]) == 0

    metrics = json.loads(Path("out/training-metrics.json").read_text())
    assert (metrics["task"], metrics["steps"], metrics["eval_rows"]) == ("dpo", 2, 3)
    assert metrics["history"][0]["loss"] == pytest.approx(0.693147, abs=1e-6)
    with tarfile.open("out/model.tar.gz") as tar:
        assert sorted(tar.getnames()) == sorted(os.listdir("model"))
    assert (
        oracles.load(folder, "model").peft_config["default"].base_model_name_or_path == "org/tiny"
    )
    scores = recipes.evaluate(
        {"name": folder, "dtype": "float32"},
        "ml/input/data/training/validation.jsonl",
        adapter="out/model.tar.gz",
        reference=parent,
        dpo={"beta": 0.5},
    )
    assert scores["eval_loss"] == pytest.approx(metrics["eval_loss"], abs=1e-5)
    assert not Path("out/failure").exists()


def test_each_channel_serves_its_own_file_and_a_variable_names_the_task(checkpoint, monkeypatch):
    given = {"base_model": checkpoint("distilbert"), "data.eval": "a.jsonl", "train.steps": 1}
    lay_out(given, {"training/a.jsonl": tiny.LABELLED, "validation/a.jsonl": tiny.LABELLED[:3]})
    monkeypatch.setenv("REMOTETUNE_TASK", "classify")
    assert cli.main(["sagemaker", "--root", "ml"]) == 0
    metrics = json.loads(Path("ml/model/training-metrics.json").read_text())
    assert (metrics["task"], metrics["eval_rows"]) == ("classify", 3)


def test_a_mix_finds_its_sources_and_its_eval_rows_in_the_channels(checkpoint):
    given = {"base_model": checkpoint("llama"), "data.mix": ["a.jsonl", {"path": "b.jsonl"}]}
    files = {
        "training/a": tiny.ORDERS[:2],
        "training/b": tiny.ORDERS[2:5],
        "validation/c": tiny.ORDERS[5:6],
    }
    lay_out(given | {"samples": []}, {f"{name}.jsonl": rows for name, rows in files.items()})
    assert cli.main(["sagemaker", "--root", "ml"]) == 0
    metrics = json.loads(Path("ml/model/training-metrics.json").read_text())
    assert (metrics["train_rows"], metrics["eval_rows"]) == (5, 1)


def test_instances_that_torchrun_has_not_joined_are_refused(monkeypatch):
    programs.write({"ml/input/config/resourceconfig.json": '{"hosts": ["a", "b"]}'})
    monkeypatch.setenv("GROUP_WORLD_SIZE", "1")
    assert cli.main(["sagemaker", "--root", "ml"]) == 2
    assert "--nnodes" in Path("ml/output/failure").read_text()


@pytest.mark.long
def test_two_instances_train_together_and_the_first_delivers(checkpoint):
    jobs, port = [], str(servers.free_port())
    for host in (hosts := ["127.0.0.1", "localhost"]):
        given = {"base_model": checkpoint("llama"), "per_device_train_batch_size": 2, "samples": []}
        lay_out(given, {"training/pairs.jsonl": tiny.PAIRS[:8]}, host)
        resources = json.dumps({"hosts": hosts, "current_host": host})
        programs.write({"input/config/resourceconfig.json": resources}, host)
        command = [sys.executable, "-m", "remotetune", "sagemaker", "--root", host]
        variables = {"MASTER_PORT": port, "CUDA_VISIBLE_DEVICES": ""}
        jobs.append(subprocess.Popen(command, env=os.environ | variables))
    try:
        assert [job.wait(200) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()
    assert json.loads(Path("127.0.0.1/model/training-metrics.json").read_text())["steps"] == 2
    assert not Path("localhost/model").exists()


@pytest.mark.parametrize(
    ("given", "files", "message"),
    [
        ({"dpo_beta": -1}, {}, "ConfigError: dpo.beta: should be greater than 0"),
        ({}, {}, "DataError: The training channel is missing"),
        ({}, {"training/a.jsonl": [], "training/b.jsonl": []}, "has: a.jsonl, b.jsonl"),
        ({"parent_model_artifact": "link.tar.gz"}, {"training/a.jsonl": tiny.PAIRS}, "is a link"),
    ],
)
def test_a_failure_is_written_where_sagemaker_shows_it(given, files, message):
    lay_out(given, files)
    os.symlink("elsewhere", "link")
    with tarfile.open("link.tar.gz", "w:gz") as tar:
        tar.add("link")
    assert cli.main(["sagemaker", "--root", "ml"]) == 2
    assert message in Path("ml/output/failure").read_text()[:1024]


def test_a_crash_is_written_there_with_its_traceback(monkeypatch):
    lay_out({}, {"training/a.jsonl": tiny.PAIRS})
    monkeypatch.setattr("remotetune.recipes.planning.run_spec.RunSpec.check", lambda *_: 1 / 0)
    assert cli.main(["sagemaker", "--root", "ml"]) == 1
    assert (
        Path("ml/output/failure")
        .read_text()
        .startswith("ZeroDivisionError: division by zero\nTraceback")
    )
