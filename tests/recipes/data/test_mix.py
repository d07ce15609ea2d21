import collections
import json
from pathlib import Path

import pytest

from remotetune import TuningConfig, cli, errors, plan
from remotetune.recipes.config.loading import resolve
from remotetune.recipes.data.sampling import divided
from remotetune.recipes.planning.inputs import Inputs
from tests import programs, tiny

MANY = [{"prompt": f"many {n}", "completion": "a"} for n in range(60)]
FEW = [{"ask": f"few {n}", "say": "b"} for n in range(10)]
NAMED = {"columns": {"prompt": "ask", "completion": "say"}, "system": "Mine."}


def parts(many=None, few=None, **data):
    mix = [{"path": MANY, "weight": many}, {"path": FEW, "weight": few, **NAMED}]
    config = TuningConfig(data={"mix": mix, **data})
    sources = Inputs.of(config)
    return divided(sources.data, sources.eval, config.data, 0)


def prompts(rows):
    return [row.messages[-2]["content"] for row in rows]


def test_with_no_weights_each_row_comes_once_as_its_source_reads_it():
    rows, _ = parts(eval=0, system="Usual.")
    assert prompts(rows) == [row["prompt"] for row in MANY] + [row["ask"] for row in FEW]
    assert [rows[n].messages[0]["content"] for n in (0, -1)] == ["Usual.", "Mine."]


@pytest.mark.parametrize(
    ("row", "task"),
    [
        ({"text": "a", "Label": "b"}, "classify"),
        ({"prompt": "a", "completion": "b", "chosen": "b", "rejected": "c"}, "dpo"),
    ],
)
def test_rows_for_another_task_are_refused_unless_sft_is_named(row, task, checkpoint):
    settings = {"model": checkpoint("llama"), "data": {"mix": [{"path": MANY}, {"path": [row]}]}}
    for config in (resolve(None, settings), TuningConfig(**settings | {"data": [row]})):
        with pytest.raises(errors.DataError, match=f"task='{task}' to learn them"):
            plan(config)
    assert plan(**settings, task="sft").task == "sft"


def test_marked_text_beside_a_category_needs_no_task(checkpoint):
    row = {"text": "### Human: a ### Assistant: b", "category": "c"}
    assert plan(model=checkpoint("llama"), data=[row]).task == "sft"


def test_weights_are_shares_of_an_epoch_that_has_every_row():
    asked = prompts(parts(0.8, 0.2, eval=0)[0])
    assert collections.Counter(text.split()[0] for text in asked) == {"many": 60, "few": 15}
    assert collections.Counter(collections.Counter(asked).values()) == {1: 65, 2: 5}
    assert sum(text.startswith("few") for text in asked[:25]) == 5


def test_no_copy_of_an_eval_row_is_trained_on():
    rows, held_out = map(prompts, parts(1, 1, eval=0.3))
    assert len(set(held_out)) == len(held_out) == 21
    assert (len(set(rows)), set(rows) & set(held_out)) == (49, set())


def test_a_file_of_settings_names_sources_beside_it_and_a_path_replaces_them():
    text = '[[data.mix]]\npath = "a.jsonl"\nweight = 2\n'
    text += '[[data.mix]]\npath = "b.jsonl"\nsplit = "train[:5]"\n'
    programs.write({"set/run.toml": text})
    for name in "ab":
        tiny.write_rows(f"set/{name}.jsonl", MANY)
    assert len(Inputs.of(resolve("set/run.toml", {})).data) == 65
    assert len(Inputs.of(resolve("set/run.toml", {"data": "set/a.jsonl"})).data) == 60


def test_the_flag_takes_json(capsys):
    mix = json.dumps(
        [tiny.write_rows("a.jsonl", MANY), {"path": tiny.write_rows("b.jsonl", FEW), **NAMED}]
    )
    assert cli.main(["data", "--data.mix", mix, "--json"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 70


def test_a_run_takes_the_planned_rows_and_is_known_by_its_weights(tune, checkpoint):
    def data(weight):
        mix = [{"path": MANY[:6]}, {"path": FEW[:2], "weight": weight, **NAMED}]
        return {"path": None, "mix": mix, "eval": 0}

    result = tune(data=data(1), output="run")
    assert (
        result.metrics["train_rows"]
        == plan(model=checkpoint("llama"), data=data(1)).train_rows
        == 12
    )
    assert len(resolve(Path("run/config.json"), {}).data.mix) == 2
    with pytest.raises(errors.OutputError, match=r"data\.mix"):
        tune(data=data(2), output="run")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"path": "a", "mix": ["b"]}, "path or mix, not both"),
        ({"mix": [{"path": "a", "wieght": 1}]}, "Did you mean 'weight'"),
        ({"mix": [{"path": "a", "weight": 0}]}, "weight: should be greater than 0"),
        ({"mix": ["a", "host:b"]}, "before all or none"),
    ],
)
def test_a_bad_mix_is_refused(data, message):
    with pytest.raises(errors.ConfigError, match=message):
        TuningConfig(data=data)


def test_weights_that_would_make_an_endless_epoch_are_refused():
    with pytest.raises(errors.DataError, match="the limit is 50,000,000"):
        parts(1e-12, 1)
