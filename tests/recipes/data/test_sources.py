"""Which files a folder, a pattern or a hub data set stands for."""

import json
from pathlib import Path

import datasets
import pytest

from remotetune import TuningConfig, errors
from remotetune.recipes.data.splits import Listing
from remotetune.recipes.planning.inputs import Inputs
from tests import programs, servers

CARD = """---
configs:
- config_name: short
  data_files:
  - {split: train, path: short/train-*}
  - {split: holdout, path: short/other.jsonl}
- config_name: long
  data_dir: long
---
"""
NAMES = ["short/train-0", "short/train-1", "short/other", "long/train", "long/test"]
FILES = {"README.md": CARD} | {
    f"{name}.jsonl": "".join(json.dumps({"text": f"{name} {n}"}) + "\n" for n in range(5))
    for name in NAMES
}


def texts(path, **settings):
    return [row.text for row in Inputs.of(TuningConfig(data={"path": path, **settings})).data]


@pytest.mark.parametrize(
    ("config", "split"),
    [
        ("short", "train"),
        ("short", "holdout"),
        ("long", "test"),
        ("short", "train[3:7]"),
        ("short", "train[:25%]"),
        ("short", "train[-3:]"),
    ],
)
def test_a_config_and_split_give_what_datasets_gives(config, split):
    programs.write(FILES, "set")
    expected = datasets.load_dataset("./set", config, split=split, cache_dir="theirs")
    assert texts("set", config=config, split=split) == list(expected["text"])


def test_a_hub_data_set_is_fetched_by_its_name(monkeypatch):
    with servers.hub() as (url, _, files):
        files.update({name: text.encode() for name, text in FILES.items()})
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_HOME", str(Path("hub").absolute()))
        words = ["data", "me/set", "--json", "--data.config", "long", "--data.split", "test[:2]"]
        done = programs.command(*words)
    assert done.stdout == '{"text": "long/test 0"}\n{"text": "long/test 1"}\n', done.stderr


def test_saved_splits_are_read_without_what_map_has_left():
    rows = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(rows).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda row: {"text": "changed"})
    assert list(Path("saved").glob("*/cache-*.arrow"))
    sources = Inputs.of(TuningConfig(data={"path": "saved", "eval_split": "test"}))
    assert [row.text for row in (*sources.data, *sources.eval)] == ["train", "test"]


def test_parts_are_read_in_order_and_other_splits_stay_out(capsys):
    names = ("part-10.csv", "part-2.csv", "test.csv", ".hidden.csv", "LICENSE-MIT.txt")
    programs.write({name: f"text\n{name}\n" for name in names}, "set")
    assert texts("set") == texts("set/part-*") == ["part-2.csv", "part-10.csv"]
    assert "and train is read" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("wanted", "other", "split"),
    [
        ("train_test_split/train.csv", "train_test_split/test.csv", None),
        ("training_data_train.csv", "training_data_val.csv", None),
        ("train/a.csv", "test/train_like.csv", None),
        ("chat.csv", "chat_test.csv", None),
        ("train.csv", "test_hard.csv", None),
        ("train-00000-of-00001.csv", "unsupervised-00000-of-00001.csv", None),
        ("train.csv", "extra.csv", "train"),
        ("train_sft-0.csv", "train_prefs-0.csv", "train_sft"),
    ],
)
def test_a_file_of_another_split_is_not_trained_on(wanted, other, split):
    programs.write({name: f"text\n{name}\n" for name in (wanted, other)}, "set")
    assert texts("set", split=split) == [wanted]


@pytest.mark.parametrize(
    ("first", "second"),
    [("extra.csv", "train.csv"), ("blood_test.csv", "support.csv"), ("a.txt", "b.csv")],
)
def test_no_file_of_a_folder_is_left_out_on_a_guess(first, second):
    programs.write({name: "text\n" * (".csv" in name) + name for name in (first, second)}, "set")
    with pytest.raises(errors.DataError, match=rf"(?s){first}.*/\*\*"):
        texts("set")
    assert texts("set/**") == [first, second]


def test_a_hub_data_set_keeps_the_hubs_rules():
    listing = Listing("set", ["train.csv", "extra.csv", "vocab.txt"], Path, is_on_hub=True)
    assert listing.choose(None, None, ["train"]) == ["train.csv"]


def test_a_bad_row_names_its_own_file():
    programs.write({"set/a.csv": "text\na\n", "set/b.jsonl": '{"text": "b"}\n{"text": ""}\n'})
    with pytest.raises(errors.DataError, match=r"b\.jsonl, line 2"):
        texts("set")


@pytest.mark.parametrize(
    ("path", "settings", "message"),
    [
        ("set", {}, "several configs(?s:.*)short, long"),
        ("set", {"config": "shrt"}, "Did you mean 'short'"),
        ("set", {"config": "long", "split": "dev"}, "no split 'dev'(?s:.*)test, train"),
        ("set", {"config": "long", "split": "train+test"}, "no split"),
        ("set/*.csv", {}, "No data file matches"),
        ("set/long/trian.jsonl", {}, "Did you mean 'train.jsonl'"),
        ("set/long/train.jsonl", {"split": "test"}, "not a folder or a dataset"),
    ],
)
def test_what_is_not_there_is_refused_with_what_is(path, settings, message):
    programs.write(FILES, "set")
    with pytest.raises(errors.DataError, match=message):
        texts(path, **settings)
