"""`run_tuning.map` and `compare`."""

import json
import shutil
from pathlib import Path

import pytest

from remotetune import compare, errors, jobs, recipes, run_tuning
from remotetune.cli import main
from remotetune.execution.host.system import warm_pool
from remotetune.tuning.sweep import members_of
from tests import programs, runs
from tests.recipes.curves import assert_same_curve

STORED = Path(__file__).parents[1] / "fixtures/output-1"


@pytest.fixture
def settings(checkpoint):
    return runs.settings(checkpoint("llama"), train={"steps": 3, "batch_size": 2})


@pytest.mark.long
def test_members_that_fail_lose_no_other_and_are_all_that_is_repeated(settings, home, capsys):
    members = [{"timeout": 0.01}, {"lora.rank": 2}, {"data": "missing.csv"}, {"lora": {"rank": 4}}]
    shared = {**settings, "output": "sweep", "keep_warm": 60}
    with pytest.raises(errors.SweepError, match=r"(?s)2 of the sweep's 4.*missing\.csv") as raised:
        run_tuning.map(members, **shared)
    assert "[timeout=0.01] Warning: JobTimeoutError" in capsys.readouterr().err
    late, second, missing, fourth = raised.value.results
    assert (type(late), type(missing)) == (errors.JobTimeoutError, errors.DataError)
    assert [run.output for run in (second, fourth)] == [
        Path(f"sweep/rank={rank}").absolute() for rank in (2, 4)
    ]
    assert_same_curve(fourth, recipes.sft(**settings, lora={"rank": 4}), 1e-5)

    again = run_tuning.map(members, **shared, return_exceptions=True)
    assert (again[1::2], len(jobs())) == ([second, fourth], 4)
    assert [run.settings["lora.rank"] for run in compare(again).runs] == [2, 4]
    assert compare("sweep") == compare(again)
    warm_pool.dismiss(home, with_chips=False)


def test_a_members_folder_is_named_for_it_alone():
    programs.write({"wide.toml": "[lora]\nrank = 64"})
    members = [
        {"train.learning_rate": 1e-3, "lora.rank": 8},
        {},
        "wide.toml",
        {"seed": 1, "output": "own"},
        {"data": "a/rows.csv"},
        {"data": "b/rows.csv"},
        {"data.system": "../" * 99},
        {"data.system": "\U00020bb7" * 99},
    ]
    outputs = [one.settings["output"] for one in members_of(members, None, {"output": "all"})[0]]
    assert outputs[:4] == ["all/rank=8,learning_rate=0.001", "all/shared", "all/wide", "own"]
    assert len(set(outputs)) == 8
    assert all(Path(one).parent.name == "all" and len(one.encode()) < 100 for one in outputs[4:])
    assert members_of(members[5:6], None, {"output": "all"})[0][0].settings["output"] == outputs[5]
    alike, _ = members_of([{"output": "a/run"}, {"output": "b/run"}], None, {})
    assert [member.name for member in alike] == ["a/run", "b/run"]


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        ({"seed": 1}, {}, "takes a list, and not a dict"),
        ([1e-3], {}, "0.001 is none"),
        ([{"seed": 1}, {"seed": 1}], {}, "both write to"),
        ([{"output": "a"}, {"output": "./a/"}], {}, "both write to"),
        ([{"output": 3}], {}, "and not 3"),
        ([{"seed": 1}], {"max_parallel": 0}, "1 or more"),
        ([{"seed": 1}, {"seed": 2}], {"trian": {}}, "Did you mean"),
    ],
)
def test_a_sweep_that_cannot_be_meant_starts_nothing(members, options, message):
    with pytest.raises(errors.ConfigError, match=message):
        run_tuning.map(members, **options)
    assert jobs() == []


def test_compare_shows_what_differs_with_the_metrics_and_the_curves(settings, capsys):
    first = recipes.sft(**settings, output="a/run")
    second = recipes.sft(**settings, output="b/run", seed=1, verbose=True)
    shutil.copytree("b/run", "going")
    Path("going/summary.json").unlink()
    Path("going/metrics.jsonl").write_bytes(Path("b/run/metrics.jsonl").read_bytes()[:-9])
    capsys.readouterr()
    assert main(["compare", "a/run", "b/run/", "going", "--html", "page.html"]) == 0
    table, loss, _ = capsys.readouterr().out.split("\n\n")
    header, *rows = (line.split() for line in table.splitlines())
    assert header[:6] == ["run", "seed", "steps", "train_loss", "eval_loss_before", "eval_loss"]
    for row, name, seed, run in zip(rows, ("a/run", "b/run"), "01", (first, second), strict=False):
        assert (row[1:4], row[6]) == ([name, seed, "3"], f"{run.metrics['eval_loss']:.4f}")
    assert rows[2][2:] == ["1", "2,", "unfinished"]
    assert loss.startswith("Loss\n") and {"A", "B"} < set(loss)
    assert Path("page.html").read_text().count("<polyline") >= 6

    assert main(["compare", "a", "--json"]) == 0
    [run] = json.loads(capsys.readouterr().out)["runs"]
    assert (run["metrics"], run["history"]) == (first.metrics, first.history)
    with pytest.raises(errors.OutputError, match="is no comparison"):
        compare(first).save(first.report)


def test_rows_that_were_edited_between_two_runs_are_a_difference(settings):
    first = recipes.sft(**settings)
    rows = Path(settings["data"]["path"])
    rows.write_text(rows.read_text().partition("\n")[2])
    one, other = (run.settings for run in compare(first, recipes.sft(**settings)).runs)
    assert (list(one), one != other) == (["data.path"], True)


def test_a_stored_run_is_compared_from_a_bucket(bucket):
    import fsspec

    fsspec.filesystem("s3").put(str(STORED), f"{bucket}/sweep/old", recursive=True)
    here, there = compare(STORED, f"{bucket}/sweep").runs
    summary = json.loads((STORED / "summary.json").read_text())
    assert (there.output, there.settings, there.metrics) == (f"{bucket}/sweep/old", {}, summary)
    assert there.history == here.history != []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "damaged"),
        ('{"model_type": "llama"}', "not a run's"),
        ('{"format_version": 99}', "Upg"),
    ],
)
def test_a_folder_that_is_no_run_is_named(config, message):
    programs.write({"odd/config.json": config})
    with pytest.raises(errors.OutputError, match=f"(?s)odd .*{message}"):
        compare(STORED, "odd")
