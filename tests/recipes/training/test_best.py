import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from remotetune import cli, errors, jobs, plan, recipes, run_tuning
from remotetune.recipes.models import tensors
from remotetune.recipes.output.verdict import verdict
from tests import oracles, programs, tiny

HELD = tiny.ORDERS[20:24]
# Two rows, over and over.
OVERFITTING = {"steps": 200, "batch_size": 2, "learning_rate": 2e-2, "eval_every": 2, "patience": 3}


def overfitting(folder, **more):
    data = {"path": tiny.write_rows("two.jsonl", tiny.ORDERS[:2])}
    return {
        "model": {"name": folder, "dtype": "float32"},
        "data": data | {"eval": tiny.write_rows("held.jsonl", HELD)},
        "samples": [],
        **more,
        "train": OVERFITTING | more.get("train", {}),
    }


def plain_loss(folder, adapter=None):
    with torch.no_grad():
        return oracles.loss(oracles.load(folder, adapter), tiny.tokenizer(), HELD).item()


def evaluations(result):
    return {line["step"]: line["eval_loss"] for line in result.history if "eval_loss" in line}


def assert_same_run(one, other):
    for folder in ("adapter", "best"):
        ours, theirs = (x.output / folder / "adapter_model.safetensors" for x in (one, other))
        assert ours.read_bytes() == theirs.read_bytes()
    assert evaluations(one) == evaluations(other)
    assert verdict(one.metrics, one.history) == verdict(other.metrics, other.history)


def test_a_run_that_overfits_stops_early_and_keeps_its_best(checkpoint, engine, capsys):
    folder = checkpoint("llama")
    result = recipes.sft(**overfitting(folder, engine=engine))
    losses = evaluations(result)
    best = min(losses, key=losses.get)
    assert result.metrics["best_step"] == best
    assert result.metrics["steps"] == best + 6 < 200
    assert result.best == result.output / "best"
    assert plain_loss(folder, result.best) == pytest.approx(losses[best], abs=1e-4)
    assert plain_loss(folder, result.adapter) == pytest.approx(losses[best + 6], abs=1e-4)
    assert f"{losses[best]:.4f} after" in (result.best / "README.md").read_text()
    for told in (capsys.readouterr().err, result.report.read_text()):
        assert f"The best step is {best} and not the last" in told
        assert "stopped early" in told
    # The output itself still means its last step.
    found = recipes.evaluate({}, HELD, adapter=result.output, engine=engine)
    assert found["eval_loss"] == pytest.approx(losses[best + 6], abs=1e-4)


def test_a_stop_before_at_or_after_the_best_step_changes_nothing(checkpoint, monkeypatch):
    settings = overfitting(checkpoint("llama"), train={"save_every": 1})
    whole = recipes.sft(**settings)
    best, last = whole.metrics["best_step"], whole.metrics["steps"]
    stops = [best, best + 1, last - 1]

    def interrupt(metrics):
        if stops and metrics["step"] == stops[0]:
            stops.pop(0)
            raise KeyboardInterrupt

    while stops:
        with pytest.raises(KeyboardInterrupt):
            recipes.sft(**settings, callbacks=[interrupt], output="run")
    assert recipes.evaluate({}, HELD, adapter="run")["eval_loss"] == pytest.approx(
        evaluations(whole)[best], abs=1e-5
    )
    # Only the checkpoint goes to another host. This attempt ends after the last one is saved.
    shutil.rmtree("run/best")
    Path("run/.best.safetensors").unlink()
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr("remotetune.recipes.training.run.RunWeights.save_last", lambda _: 1 / 0)
        recipes.sft(**settings, output="run")
    assert_same_run(recipes.sft(**settings, output="run"), whole)


@pytest.mark.long
def test_a_kill_between_the_best_step_and_the_end_changes_nothing(checkpoint):
    settings = overfitting(checkpoint("llama"), train={"save_every": 3})
    whole = recipes.sft(**settings)
    script = f"""
        import os
        from remotetune import recipes

        def kill(metrics):
            if metrics["step"] == {whole.metrics["steps"] - 1}:
                os.kill(os.getpid(), 9)

        recipes.sft(**{settings!r}, callbacks=[kill], output="run")
    """
    programs.write({"killed.py": script})
    assert subprocess.run([sys.executable, "killed.py"]).returncode == -signal.SIGKILL
    assert_same_run(recipes.sft(**settings, output="run"), whole)


@pytest.mark.thorough
def test_a_job_that_dies_before_any_checkpoint_says_where_its_best_is(checkpoint, capsys):
    def die(metrics):
        if metrics["step"] == 3:
            os._exit(1)

    with pytest.raises(errors.WorkerLostError):
        run_tuning(**overfitting(checkpoint("llama")), callbacks=[die])
    [job] = jobs()
    assert f"remotetune download {job.id}" in capsys.readouterr().err
    second = json.loads((job.download("left") / "metrics.jsonl").read_text().splitlines()[1])
    assert plain_loss(checkpoint("llama"), "left/best") == pytest.approx(
        second["eval_loss"], abs=1e-4
    )


def test_a_higher_metric_is_better_and_the_loss_decides_between_equals(tune):
    scores = iter([0, 0, 0.2, 0.9, 0.9, 0.5])

    def scripted(completions):
        return [next(scores)] * len(completions)

    train = {"steps": 9, "eval_every": 1, "best_by": "eval_scripted", "patience": 2}
    result = tune(train=train, metrics=[scripted], metric_tokens=1)
    assert (result.metrics["best_step"], result.metrics["steps"]) == (3, 4)
    assert evaluations(result)[3] < evaluations(result)[2]


def test_a_disk_that_is_full_for_the_best_step_costs_no_run(checkpoint, monkeypatch, capsys):
    settings = overfitting(checkpoint("llama"))
    whole, real, step = recipes.sft(**settings), tensors.write, [0]

    def write(values, path):
        if step[-1] + 1 == whole.metrics["best_step"]:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(values, path)

    monkeypatch.setattr(tensors, "write", write)
    result = recipes.sft(**settings, callbacks=[lambda metrics: step.append(metrics["step"])])
    assert "the best so far, and cannot be kept" in capsys.readouterr().err
    losses = evaluations(result)
    assert losses == evaluations(whole)
    del losses[whole.metrics["best_step"]]
    kept = plain_loss(checkpoint("llama"), result.best)
    assert kept == pytest.approx(min(losses.values()), abs=1e-4)


def test_a_whole_models_best_step_and_its_checkpoints_are_models(checkpoint, engine):
    train = {"learning_rate": 3e-3, "save_every": 1, "keep": 2}
    settings = overfitting(checkpoint("llama"), lora={"rank": 0}, train=train, engine=engine)
    result = recipes.sft(**settings)
    losses = evaluations(result)
    assert result.best != result.adapter
    assert plain_loss(result.best) == pytest.approx(min(losses.values()), abs=1e-4)
    last = result.output / f"checkpoints/step-{max(losses):06}"
    assert plain_loss(result.adapter) == pytest.approx(losses[max(losses)], abs=1e-4)
    for source in (last, result.output):
        found = recipes.evaluate({}, HELD, adapter=source, engine="torch")
        assert found["eval_loss"] == pytest.approx(losses[max(losses)], abs=1e-4)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_checkpoint_serves_as_an_adapter_wherever_it_is_copied(tune, name):
    train = {"steps": 4, "learning_rate": 1e-2, "eval_every": 2, "save_every": 2}
    model, data = {"add_tokens": ["<order>"]}, {"system": "Use <order>."}
    result = tune(name, model=model, data=data, train=train, output="run")
    copy = shutil.copytree("run/checkpoints/step-000002", "elsewhere")
    shutil.rmtree("run")
    Path(copy, "optimizer.safetensors").unlink()
    wanted = pytest.approx(evaluations(result)[2], abs=1e-4)
    merged = recipes.merge({}, copy, "merged")
    assert recipes.evaluate(merged, HELD)["eval_loss"] == wanted
    packed = shutil.make_archive("packed", "gztar", base_dir=copy)
    assert tune(name, model={"adapter": packed}).metrics["eval_loss_before"] == wanted

    Path(copy, "weights.safetensors").write_bytes(b"torn")
    with pytest.raises(errors.ModelError, match=r"checkpoint .* is damaged"):
        recipes.sample({}, ["Hi"], adapter=copy)


def test_a_run_that_ends_worse_says_so_with_the_remedy(checkpoint, capsys):
    settings = overfitting(checkpoint("llama"), train={"steps": 60, "patience": None})
    settings["data"]["eval"] = [row | {"completion": "~" * 9} for row in HELD]
    result = recipes.sft(**settings, output="run")
    before, after = (f"{result.metrics[key]:.4f}" for key in ("eval_loss_before", "eval_loss"))
    warning = f"ended worse than it began: eval_loss went from {before} to {after}."
    report = result.report.read_text()
    assert warning in report
    assert "4 of 4 eval rows scored worse" in report
    assert HELD[0]["prompt"][:12] not in report  # It has no samples.
    capsys.readouterr()
    assert cli.main(["tune", "run/config.json"]) == 0
    closing = capsys.readouterr().out.splitlines()[-1]
    assert warning in closing
    assert "ake fewer steps" in closing


@pytest.mark.parametrize(
    ("losses", "summary", "told"),
    [
        ([2, 5], {"eval_loss": 4}, "lower train.learning_rate, to a tenth"),
        ([2, 1], {"eval_loss": 4, "best_metrics": {"eval_loss": 1}}, "It has overfitted"),
        ([2, 1], {"eval_loss": 4}, "learned its rows and not the task"),
        ([2, 1], {"eval_chrf_before": 9, "eval_chrf": 5}, "eval_chrf went from 9.0000 to 5.0000"),
    ],
)
def test_the_remedy_follows_the_curves(losses, summary, told):
    usual = {"steps": 2, "eval_loss_before": 3, "eval_loss": 2}
    history = [{"loss": loss} for loss in losses]
    assert verdict(usual, history) == []
    [line] = verdict(usual | summary, history)
    assert told in line


def test_default_evaluations_take_at_most_a_tenth_of_the_work(checkpoint):
    def planned(epochs, **more):
        data = {"path": tiny.ORDERS[:200], "eval": tiny.ORDERS[200:210]}
        return plan(model=checkpoint("llama"), data=data, train={"epochs": epochs}, **more)

    once = plan(model=checkpoint("llama"), data={"path": tiny.ORDERS[200:210], "eval": 0}).tokens
    for made in (planned(1), planned(2)):
        share = len(made.eval_steps) * once / (3 * made.tokens + len(made.eval_steps) * once)
        assert 0.08 < share <= 0.1
        assert made.eval_steps[-1] == made.steps
    assert len(planned(100).eval_steps) == 20
    assert planned(1, metrics="chrf").eval_steps == [25]


def test_a_run_evaluates_where_its_plan_says(checkpoint):
    data = {"path": tiny.ORDERS[:40], "eval": tiny.ORDERS[40:43]}
    settings = {"model": checkpoint("llama"), "data": data, "samples": []}
    settings["train"] = {"batch_size": 4}
    result = recipes.sft(**settings)
    assert list(evaluations(result)) == plan(**settings).eval_steps
    assert len(evaluations(result)) > 2


def test_with_no_eval_rows_the_best_is_the_last(tune):
    result = tune(data={"eval": 0})
    assert (result.best, result.metrics["best_step"]) == (result.adapter, None)


def test_merge_dtype_is_the_type_of_the_merged_model(tune):
    result = tune(merge=True, merge_dtype="bfloat16")
    assert json.loads((result.output / "merged/config.json").read_text())["dtype"] == "bfloat16"
    stored = safetensors.torch.load_file(result.output / "merged/model.safetensors")
    assert {tensor.dtype for tensor in stored.values()} == {torch.bfloat16}
