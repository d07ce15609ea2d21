"""What commit 19aa389 stored, under /tmp/fixture, has to open as it is."""

import dataclasses
import importlib
import io
import json
import pickletools
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from remotetune import (
    Data,
    TuningConfig,
    TuningResult,
    attach,
    compare,
    errors,
    plan,
    recipes,
    run_tuning,
)
from remotetune.execution.serialization import pickling
from remotetune.recipes.config.tuning_config import setting_fields
from remotetune.recipes.models import tensors
from remotetune.recipes.models.lora import WEIGHTS_FILE
from tests import tiny

FIXTURES = Path(__file__).parent / "fixtures"


def restore(name, folder):
    """With this folder in place of the one that it was written in."""
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    for path in Path(folder).rglob("*.json"):
        text = path.read_text().replace("/tmp/fixture/home", str(folder))
        path.write_text(
            text.replace("/tmp/fixture/project/..", str(folder)).replace(
                "/tmp/fixture", str(folder)
            )
        )


@pytest.fixture
def runs(tmp_path):
    """Two runs of settings.json, whose long rows were cut at the 2,048 tokens of that time.

    The model's chat tokens are untrained, and neither run trained their embeddings.
    """
    restore("runs-1", tmp_path)
    return json.loads(Path("finished/summary.json").read_text())


@pytest.fixture
def ids(home):
    restore("results-1", home)
    return json.loads((home / "ids.json").read_text())


def test_a_finished_run_is_recognised_and_other_settings_are_not_taken_for_it(runs):
    assert run_tuning("settings.json", output="finished").metrics == runs
    for data in ({"max_length": 4000}, {"chat_template_kwargs": {"enable_thinking": False}}):
        with pytest.raises(errors.OutputError, match=f"data.{next(iter(data))}: "):
            recipes.sft("settings.json", output="finished", data=data)


def test_an_unfinished_run_ends_as_the_finished_one_did(runs, capsys):
    Path("unfinished/answers.jsonl").write_text("mine")
    result = recipes.sft("settings.json", output="unfinished")
    assert "Resuming after step 2" in capsys.readouterr().err
    assert [path.read_text() for path in result.output.glob("answers*")] == ["mine"]
    assert "scored worse" not in result.report.read_text()
    assert result.metrics["eval_loss"] == pytest.approx(runs["eval_loss"], abs=1e-4)
    ours, theirs = (
        tensors.read(Path(name, "adapter", WEIGHTS_FILE)) for name in ("unfinished", "finished")
    )
    assert ours.keys() == theirs.keys()
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4)
    scores = recipes.evaluate({}, "eval.jsonl", adapter=result.adapter)
    assert scores["eval_loss"] == pytest.approx(runs["eval_loss"], abs=1e-4)
    assert plan(model={"adapter": result.adapter}, data="train.jsonl").truncated_rows == 0


def test_a_checkpoint_serves_as_an_adapter_with_its_runs_settings(runs):
    saved = "unfinished/checkpoints/step-000002"
    alone = recipes.evaluate({}, "eval.jsonl", adapter=saved)
    shutil.copytree(saved, "finished/checkpoints/step-000002")
    assert recipes.evaluate({}, "eval.jsonl", adapter="finished/checkpoints/step-000002") == alone
    shutil.copyfile(f"{saved}/weights.safetensors", f"finished/adapter/{WEIGHTS_FILE}")
    assert recipes.evaluate({}, "eval.jsonl", adapter="finished") == alone
    assert alone["eval_loss"] != pytest.approx(runs["eval_loss"], abs=1e-4)
    with pytest.raises(errors.ModelError, match="has no context"):
        recipes.evaluate({}, "eval.jsonl", adapter=shutil.copytree(saved, "a/b/c"))


def test_an_unfinished_run_keeps_the_dtype_that_it_began_in(runs, capsys):
    stored = Path("unfinished/config.json")
    stored.write_text(stored.read_text().replace('"dtype": "float32"', '"dtype": "bfloat16"'))
    recipes.sft("settings.json", output="unfinished", samples=[])
    assert "of bfloat16 weights" in capsys.readouterr().err


def test_an_adapter_takes_its_runs_settings_from_the_config_beside_it(runs):
    scores = recipes.evaluate({}, "eval.jsonl", adapter="finished")
    assert scores["eval_loss"] == pytest.approx(runs["eval_loss"], abs=1e-4)
    [sample] = json.loads(Path("finished/samples.json").read_text())
    assert recipes.sample({}, ["Hi"], adapter="finished", max_new_tokens=8) == [sample["after"]]
    shutil.copytree("finished/adapter", "alone")
    data = {"path": "eval.jsonl", "system": "Be brief.", "max_length": 2048}
    assert recipes.evaluate({}, data, adapter="alone") == scores


def test_a_run_from_such_an_adapter_takes_its_system_prompt_and_cuts_no_row(runs):
    settings = {"data": "train.jsonl", "train": {"steps": 1, "batch_size": 1}, "samples": []}
    child = recipes.sft(model={"adapter": "finished"}, **settings)
    assert json.loads((child.adapter / "remotetune.json").read_text())["system"] == "Be brief."
    assert child.metrics["truncated_rows"] == 0


def test_a_run_that_began_without_its_parents_settings_is_still_recognised(runs):
    settings = {"model": {"adapter": "finished"}, "data": tiny.ORDERS[:2], "samples": []}
    first = recipes.sft(
        **settings | {"data": {"path": settings["data"], "system": ""}}, output="child"
    )
    stored = json.loads(Path("child/config.json").read_text())
    del stored["identity"]["model.weights"], stored["identity"]["inherits"]
    stored["identity"] |= {"data.system": None, "data.max_length": 2048}
    Path("child/config.json").write_text(json.dumps(stored))
    assert recipes.sft(**settings, output="child") == first
    Path("child/summary.json").unlink()
    shutil.rmtree("child/checkpoints", ignore_errors=True)
    again = recipes.sft(**settings, output="child")
    assert recipes.sft(**settings, output="child") == again


def test_changed_weights_are_noticed_by_the_old_fingerprint(runs):
    weights = tensors.read(path := Path("model/model.safetensors"))
    tensors.write(weights | {"model.norm.weight": weights["model.norm.weight"] + 1}, path)
    with pytest.raises(errors.OutputError, match="have changed since that run"):
        recipes.sft("settings.json", output="unfinished")
    with pytest.raises(errors.ModelError, match="have changed since the adapter"):
        recipes.sample({}, ["Hi"], adapter="finished")


def test_runs_that_were_evaluated_on_other_rows_are_set_apart(runs):
    assert "different rows" not in str(compare("finished", "unfinished"))
    stored = json.loads(Path("finished/config.json").read_text())
    stored["identity"]["data.eval"] = None
    for name, rows in {"a": [1, 2], "b": [1, 3], "c": [1, 2], "none": []}.items():
        shutil.copytree("finished", name)
        Path(name, "config.json").write_text(json.dumps(stored | {"held_out_rows": rows}))
    comparison = compare("a", "b", "c", "none", "finished")
    assert [run.eval_set for run in comparison.runs] == [1, 2, 1, None, 3]
    assert "Set 1: A a, C c\n  Set 2: B b\n" in str(comparison)
    assert "Set 1: a, c" in comparison.save("page.html").read_text()


def test_a_tuning_jobs_result_opens(ids, home):
    result = attach(ids["tuning"]).result()
    assert (type(result), result.metrics["steps"], result.samples[0].prompt) == (
        TuningResult,
        4,
        "Hi",
    )
    assert (home / "delivered/adapter" / WEIGHTS_FILE).is_file()


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the classes hold 3.11's bytecode")
def test_a_result_and_an_exception_of_a_scripts_own_classes_open(ids):
    score = attach(ids["result"]).result()
    assert (type(score).__name__, score.name, score.doubled()) == ("Score", "exact", 0.5)
    with pytest.raises(Exception, match="below the bar") as caught:
        attach(ids["exception"]).result()
    assert (type(caught.value).__name__, caught.value.args) == (
        "TooLowError",
        ("below the bar", 0.25),
    )


def test_a_pickled_job_opens(ids, home):
    with (home / "job.pkl").open("rb") as file:
        job = pickling.load(file, secrets=dict)
    assert (job.id, job.function, job.target) == (ids["result"], "score", "local")


@pytest.fixture
def public(ids):
    """One of each public type, and each public name. They hold 3.11's bytecode."""
    if sys.version_info[:2] != (3, 11):
        pytest.skip("the functions hold 3.11's bytecode")
    return attach(ids["public"]).result()


def test_every_public_name_of_the_release_is_still_what_its_pickle_gives(public):
    assert len(public["names"]) == 40
    for name, stored in public["names"].items():
        package, _, last = name.rpartition(".")
        now = getattr(importlib.import_module(package), last)
        assert stored is now or (last, type(stored)) == ("run_tuning", type(now))


def test_a_result_that_holds_public_types_opens_whole(public, home):
    same = TuningConfig(model="gpt2", lora={"rank": 4}, track="wandb")
    assert public["config"].model_dump(exclude_unset=True) == same.model_dump(exclude_unset=True)
    assert vars(public["config"].data).keys() == vars(same.data).keys()
    assert dataclasses.asdict(public["plan"])["tokens"] == 7608
    assert "finished" in str(public["comparison"])
    job = public["job"]  # Its pickle names the folder, which `restore` changes only in JSON.
    location = job._record.location.replace("/tmp/fixture/home", str(home))
    job._record = dataclasses.replace(job._record, location=location)
    assert (job.result(), public["status"]) == (2, "succeeded")
    assert public["data"] == Data("gs://bucket/rows")
    assert public["prediction"].probability == 0.75
    assert public["memory"] == recipes.DeviceMemory("cpu", 1, 2, 3)
    assert public["remote"](4) == 8
    assert public["function"]() == (recipes.sample, recipes.merge, 0)


def test_results_are_stored_under_public_names_or_those_that_a_migration_has_to_follow(public, ids):
    del public["names"]["remotetune.run_tuning"]
    value = [*public.pop("names").values(), *public.values()]
    value += [attach(ids[name]).result() for name in ("tuning", "result")]
    pickling.dump(value, file := io.BytesIO(), roots={}, secrets={})
    texts = {text for _, text, _ in pickletools.genops(file.getvalue()) if isinstance(text, str)}
    # A module that leaves this list needs its row in migration.py.
    assert {text for text in texts if text.startswith("remotetune.")} == {
        "remotetune.errors",
        "remotetune.execution.jobs.options",
        "remotetune.execution.serialization.classes",
        "remotetune.execution.serialization.definitions",
        "remotetune.recipes",
        "remotetune.recipes.config.grpo",
        "remotetune.recipes.config.kto",
        "remotetune.recipes.config.sections",
        "remotetune.recipes.reporting.comparison",
        "remotetune.targets",
    }


@pytest.mark.parametrize(
    "stored",
    [
        "execution.host.gke.api.RefusedError",
        "execution.wire.Dropped",
        "recipes.data.messages.BadRowError",
        "recipes.training.stopping.Stopped",
    ],
)
def test_a_private_exception_that_was_the_context_of_a_stored_one_is_found(stored):
    module, _, name = stored.rpartition(".")
    file = io.BytesIO(f"cremotetune.{module}\n{name}\n.".encode())  # A pickle of that class.
    assert pickling.load(file, secrets=dict).__name__ == name


def test_every_setting_of_the_release_remains():
    released = json.loads((FIXTURES / "settings-1.json").read_text())
    assert set(released) <= set(setting_fields())
