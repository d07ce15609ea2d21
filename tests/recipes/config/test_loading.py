from pathlib import Path

import pytest

from remotetune import TuningConfig, errors
from remotetune.recipes.config import example
from remotetune.recipes.config.loading import resolve
from remotetune.recipes.config.tuning_config import setting_fields
from tests import programs

FILES = {
    "run.toml": 'format_version = 1\nmodel = "m"\ndata = "d.csv"\n[train]\nlearning_rate = 1e-4\n',
    "run.yaml": "model: m\ndata: {path: d.csv}\ntrain:\n  learning_rate: 1e-4\n",
    "run.json": '{"model": {"name": "m"}, "data": "d.csv", "train": {"learning_rate": 1e-4}}',
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_gives_the_same_settings(name):
    programs.write(FILES)
    assert resolve(name, {}) == TuningConfig(
        model="m", data=Path("d.csv"), train={"learning_rate": 1e-4}
    )


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_gives_the_same_settings_however_it_is_saved(name, encoding, newline):
    Path(name).write_text(FILES[name].replace("d.csv", "données.csv"), encoding, newline=newline)
    assert resolve(name, {}).data.path == "données.csv"


def test_arguments_beat_the_environment_which_beats_the_file_key_by_key(monkeypatch):
    programs.write(
        {
            "run.yaml": "seed: 1\ndata: d\nmodel: {name: a, quantize: nf4}\n"
            "train: {epochs: 2, batch_size: 3, warmup: 1}",
            ".env": "REMOTETUNE_SEED=2\nREMOTETUNE_TRAIN__BATCH_SIZE=99",
        }
    )
    monkeypatch.setenv("REMOTETUNE_TRAIN__BATCH_SIZE", "4")
    monkeypatch.setenv("REMOTETUNE_TRAIN__STEPS", "5")
    config = resolve("run.yaml", {"model": "b", "train": {"steps": 6}})
    assert (config.seed, config.model.name, config.model.quantize) == (2, "b", "nf4")
    assert (
        config.train.steps,
        config.train.epochs,
        config.train.batch_size,
        config.train.warmup,
    ) == (6, None, 4, 1)


def test_a_config_object_counts_as_arguments(monkeypatch):
    monkeypatch.setenv("REMOTETUNE_TRAIN__STEPS", "5")
    monkeypatch.setenv("REMOTETUNE_LORA__TARGETS", "q_proj, v_proj")
    config = resolve(TuningConfig(data="d", train={"steps": 7}), {"train": {"batch_size": 2}})
    assert (config.train.steps, config.train.batch_size, config.lora.targets) == (
        7,
        2,
        ("q_proj", "v_proj"),
    )


def test_an_input_beside_the_config_file_is_found():
    programs.write({"runs/a.toml": 'data = "rows.csv"', "runs/rows.csv": ""})
    assert resolve("runs/a.toml", {}).data.path == "runs/rows.csv"


def test_the_examples_settings_apply_only_without_data():
    config = resolve(None, {"train": {"epochs": 1}})
    assert (config.data.path, config.train.steps) == (example.DATA, None)
    assert "JSON" in config.data.system
    assert resolve(None, {"data": "d.csv"}).data.system is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": {"stepz": 1}}, "no setting 'train.stepz'. Did you mean 'train.steps'"),
        ({"learning_rate": 1}, "Did you mean 'train.learning_rate'"),
        ({"train.steps": 1}, "inside its section"),
        ({"data": {"eval": "eval.csv"}}, "data.path is missing"),
        ({"modle": "a"}, "Did you mean 'model'"),
        ({"train": 5}, "train is a section"),
        ({"train": {"steps": 0}}, "train.steps: should be greater than or equal to 1, not 0"),
        ({"train": {"steps": 1, "epochs": 1}}, "steps or epochs, not both"),
        ({"train": {"learning_rate": float("nan")}}, "finite"),
        ({"model": {"quantize": "4bit"}}, "'none', 'nf4' or 'int8', not '4bit'"),
        ({"data": {"eval": 50}}, "a fraction from 0 to below 1"),
        ({"data": {"columns": {"mr": "prompt"}}}, "no role 'mr'"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(settings, message):
    with pytest.raises(errors.ConfigError, match=message):
        resolve(None, settings)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "model = ", "not valid TOML"),
        ("a.json", "[{}]", "--data"),
        ("a.csv", "", "--data"),
        ("a.yaml", "format_version: 2", "Upgrade"),
    ],
)
def test_a_bad_file_is_refused(name, text, message):
    programs.write({name: text})
    with pytest.raises(errors.ConfigError, match=message):
        resolve(name, {})


def test_the_manual_lists_every_setting():
    pages = (Path(__file__).parents[3] / "docs").rglob("*.md")
    manual = "".join(page.read_text() for page in pages)
    assert [name for name in setting_fields() if f"`{name}`" not in manual] == []
