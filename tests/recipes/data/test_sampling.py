"""Which rows are held out, at a run's start and when it resumes."""

import pytest

from remotetune import TuningConfig, errors
from remotetune.recipes.data import sampling
from remotetune.recipes.planning.inputs import Inputs
from remotetune.recipes.planning.run_spec import RunSpec

ROWS = [{"prompt": f"Ask {n}", "completion": f"say {n}"} for n in range(60)]


def parts(task="sft", seed=0, **data):
    config = TuningConfig(task=task, data=data)
    return sampling.divided(Inputs.of(config).data, None, config.data, seed)


def said(rows, index=0):
    return {" ".join(row.messages[index]["content"].lower().split()) for row in rows}


def test_rows_that_all_differ_are_held_out_as_in_the_first_release():
    assert parts(path=ROWS)[1].numbers.tolist() == [8, 16, 20, 27, 34, 42]


@pytest.mark.parametrize("seed", range(3))
def test_a_prompt_is_on_one_side_only(seed):
    shouted = [row | {"prompt": f" {row['prompt'].upper()}"} for row in ROWS[:40]]
    pairs = [{"prompt": f"{n % 20}", "chosen": f"a{n}", "rejected": "b"} for n in range(60)]
    for (train, held), count in (
        (parts(seed=seed, mix=[{"path": ROWS, "weight": 1}, {"path": shouted, "weight": 2}]), 10),
        (parts("dpo", seed, path=pairs), 6),
        (parts("dpo", seed, path=pairs, eval=0.01), 3),
    ):
        assert (len(held), said(train) & said(held)) == (count, set())


def test_rows_that_all_have_one_prompt_are_told_apart_by_their_answers():
    train, held = parts(path=[row | {"prompt": "A poem"} for row in ROWS] * 2)
    assert (len(held), said(train, 1) & said(held, 1)) == (12, set())
    assert list(map(len, parts(path=ROWS[:1] * 20))) == [20, 0]


def test_a_resumed_run_holds_out_what_it_stored(checkpoint):
    config = TuningConfig(model=checkpoint("llama"), data=ROWS * 2)
    run = RunSpec.check(config, Inputs.of(config))
    stored = config.model_dump(mode="json")
    # The first release drew single rows, and stored no count.
    for begun in (
        {"held_out_rows": sampling.held_out(120, None, 0)},
        {"held_out_rows": [3, 4], "data_rows": 120},
        {"held_out_rows": []},
    ):
        resumed = run.resumed(stored | begun)
        assert resumed.held_out_rows == begun["held_out_rows"] != run.held_out_rows
        assert sorted([*resumed.train_rows.numbers, *resumed.held_out_rows]) == list(range(120))
    for begun in (
        {"held_out_rows": sampling.held_out(121, None, 0)},
        {"held_out_rows": [3, 4], "data_rows": 121},
    ):
        with pytest.raises(errors.DataError, match="now gives other rows"):
            run.resumed(stored | begun)
