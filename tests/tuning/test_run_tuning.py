import json
import os
import shutil
from pathlib import Path

import pytest

from remotetune import attach, errors, jobs, recipes, run_tuning
from remotetune.execution.host.system import warm_pool
from remotetune.execution.packaging.uv_config import name_in
from tests import programs, tiny
from tests.recipes.curves import assert_same_curve


@pytest.fixture
def settings(checkpoint):
    shutil.copytree(checkpoint("gemma3_text-unusual"), "model")
    return {
        "model": {"name": "model", "dtype": "float32"},
        "data": {
            "path": tiny.write_rows("train.jsonl", tiny.ORDERS[:8]),
            "eval": tiny.write_rows("eval.jsonl", tiny.ORDERS[8:10]),
        },
        "train": {"steps": 3, "batch_size": 2, "learning_rate": 1e-2},
        "samples": [],
    }


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, {"peft"}),
        ({"requirements": ["remotetune[torch]"]}, {"peft"}),
        ({"requirements": ["TRL"]}, {"peft", "trl"}),
        ({"data": "host:/data/train.parquet"}, {"peft", "pandas"}),
    ],
)
def test_a_runs_host_gets_trl_only_if_its_requirements_name_it(
    settings, monkeypatch, change, expected
):
    specs = []

    def create(target, spec, call):
        specs.append(spec)
        raise InterruptedError

    monkeypatch.setattr("remotetune.execution.targets.hosted.HostedTarget.create", create)
    with pytest.raises(InterruptedError):
        run_tuning(**settings | {"engine": "torch", "requirements": []} | change)
    names = {name_in(line) for line in specs[0].packages.lines}
    assert names & {"peft", "trl", "datasets", "pandas"} == expected


def test_a_shipped_run_is_the_run_made_here_and_is_not_repeated(settings, capsys):
    result = run_tuning(**settings, output="run")
    assert "step 3/3" in capsys.readouterr().err
    assert result.adapter == Path("run/adapter").absolute()
    assert json.loads(Path("run/summary.json").read_text()) == result.metrics
    assert result.metrics["eval_loss"] == pytest.approx(
        recipes.sft(**settings).metrics["eval_loss"], abs=1e-5
    )
    base = json.loads((result.adapter / "adapter_config.json").read_text())[
        "base_model_name_or_path"
    ]
    assert base == str(Path("model").absolute())

    assert run_tuning(**settings, output="run") == recipes.sft(**settings, output="run") == result
    with pytest.raises(errors.OutputError, match="seed: 0 there, 1 now"):
        run_tuning(**settings, output="run", seed=1)
    assert len(jobs()) == 1
    assert run_tuning.submit(**settings, output="run").result() == result


@pytest.mark.long
@pytest.mark.parametrize("engine", ["torch", pytest.param("jax", marks=pytest.mark.thorough)])
def test_a_run_in_a_warm_worker_is_the_run_of_a_new_one(settings, engine, home):
    first, second = (
        run_tuning(**settings, engine=engine, output=name, keep_warm=60)
        for name in ("first", "second")
    )
    assert_same_curve(first, second, 0)
    # A second worker would have left an offer of its own.
    assert len(programs.eventually(lambda: list((home / "warm").iterdir()))) == 1
    assert not any("not kept warm" in line for job in jobs() for line in job.logs())
    warm_pool.dismiss(home, with_chips=False)


@pytest.mark.thorough
def test_a_submitted_qlora_run_on_a_simulated_tpu_uses_jax_and_is_collected_later(settings):
    settings["model"]["quantize"] = "nf4"
    job = run_tuning.submit(**settings, accelerator="tpu-v5litepod", target="simulate")
    Path("train.jsonl").unlink()
    result = attach(job.id).result()
    assert (result.metrics["engine"], result.output.parent) == ("jax", Path("outputs").absolute())
    assert result.metrics["eval_loss"] < result.metrics["eval_loss_before"]
    assert (result.adapter / "adapter_model.safetensors").is_file()
    # So small a model would lose more to the messages of `tp` than idle chips cost it.
    assert any("The mesh is dp=4, fsdp=1, tp=1" in line for line in job.logs())


@pytest.mark.long
def test_a_submitted_run_holds_its_output_until_it_is_collected(settings):
    job = run_tuning.submit(**settings, output="run")
    with pytest.raises(errors.OutputError, match="seed: 0 there, 1 now"):
        run_tuning.submit(**settings, output="run", seed=1)
    assert run_tuning(**settings, output="run").metrics["steps"] == 3
    assert [known.id for known in jobs()] == [job.id]


def test_a_cancelled_run_frees_its_output(settings):
    first = run_tuning.submit(**settings, output="run")
    first.cancel()
    assert run_tuning.submit(**settings, output="run", seed=1).id != first.id


def test_an_output_whose_host_is_gone_says_how_to_free_it(settings, monkeypatch):
    def gone(job):
        raise errors.UnreachableError("Cannot use the host.")

    run_tuning.submit(**settings, output="run")
    monkeypatch.setattr("remotetune.Job.status", gone)
    with pytest.raises(errors.UnreachableError, match=r"remove .*run/\.job\.json"):
        run_tuning.submit(**settings, output="run")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"data": "missing.csv"}, errors.DataError, "does not exist"),
        ({"data": "bad.csv"}, errors.DataError, "Name the columns"),
        ({"model": "./missing"}, errors.ModelError, "no folder"),
        ({"model": "other", "engine": "jax"}, errors.ModelError, "engine='torch'"),
        ({"output": "bad.csv/run"}, errors.OutputError, "not a writable folder"),
        ({"accelerator": "b200x16"}, errors.TargetError, "simulate"),
        ({"mesh": {"dp": 2}, "target": "simulate"}, errors.ConfigError, "dp=2 does not fit 1"),
        (
            {"mesh": {"pp": 2}, "target": "simulate", "accelerator": "tpu-v5litepod"},
            errors.ConfigError,
            "engine='torch'",
        ),
        (
            {"mesh": {"tp": 3}, "target": "simulate", "accelerator": "tpu-v5litepod"},
            errors.ConfigError,
            "tp=3 does not fit 4 device",
        ),
        ({"engine": "jax", "train": {"optimizer": "adamw_8bit"}}, errors.ConfigError, "adafactor"),
        ({"device": "cpu", "accelerator": "h100"}, errors.ConfigError, "leave it idle"),
        ({"task": "dpo"}, errors.DataError, "--data.columns.chosen"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_it_ships(settings, change, error, message):
    programs.write({"bad.csv": "a,b\n1,2\n", "other/config.json": '{"model_type": "gpt2"}'})
    with pytest.raises(error, match=message):
        run_tuning(**{"output": "run", **settings, **change})
    assert (jobs(), Path("run").exists()) == ([], False)


@pytest.mark.thorough
def test_a_lost_job_resumes_by_itself_and_a_cancelled_one_in_the_next_call(settings):
    settings["train"] |= {"steps": 300, "save_every": 5, "learning_rate": 1e-3}
    settings |= {"output": "run", "lora": {"dropout": 0.1}, "retries": 1}

    def saved(job):
        found = Path(os.environ["REMOTETUNE_HOME"]).glob(f"jobs/{job.id}/**/checkpoints/step-*")
        return max((int(path.name[5:]) for path in found), default=0)

    first = run_tuning.submit(**settings)
    programs.eventually(lambda: saved(first))
    for process in programs.supervisor_of(first).children(recursive=True):
        if "host.worker" in str(process.cmdline()):
            process.kill()
    reached = saved(first)
    programs.eventually(lambda: saved(first) > reached + 5)
    first.cancel()
    assert first.status() == "cancelled"
    assert any("Resuming after step" in line for line in first.logs())

    second = run_tuning.submit(**settings)
    result = second.result()
    assert f"Resuming after step {saved(first)}." in "\n".join(second.logs())
    assert_same_curve(result, recipes.sft(**settings | {"output": None}), 1e-5)


@pytest.mark.long
def test_a_job_goes_on_past_a_damaged_checkpoint(settings, capsys):
    settings["train"]["save_every"] = 1
    whole = recipes.sft(**settings, output="run")
    Path("run/summary.json").unlink()
    Path("run/checkpoints/step-000003/weights.safetensors").write_text("torn")
    assert_same_curve(run_tuning(**settings, output="run"), whole, 1e-6)
    assert "Resuming after step 2" in capsys.readouterr().err
