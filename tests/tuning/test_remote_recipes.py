"""`remotetune.sample` and the others, which run their recipes as jobs."""

import functools
import json
import os
import re
from pathlib import Path
from unittest import mock

import pytest

import remotetune
from remotetune import cli, errors, jobs, recipes
from remotetune.execution.client import follow
from remotetune.execution.host.system import warm_pool
from tests import oracles, programs, tiny

PROMPTS = ["Hi", tiny.ORDERS[0]["prompt"]]


@pytest.fixture
def warm(home):
    yield {"target": "simulate", "accelerator": "cpu", "keep_warm": 120}
    warm_pool.dismiss(home, with_chips=False)


@pytest.mark.long
def test_each_gives_on_a_target_what_its_recipe_gives_here(checkpoint, warm):
    folder = checkpoint("llama")
    train = {"steps": 2, "learning_rate": 1e-2, "save_every": 1}
    data = {"path": tiny.ORDERS[:8], "eval": 0, "system": "Be brief."}
    recipes.sft(model=folder, data=data, train=train, samples=[], output="run")
    adapter = "run/checkpoints/step-000001"

    options = {"adapter": adapter, "data": tiny.ORDERS[:2], "max_new_tokens": 6}
    answers = remotetune.sample({}, **options, output="there.jsonl", **warm)
    assert answers == recipes.sample({}, **options, output="here.jsonl")
    assert Path("there.jsonl").read_text() == Path("here.jsonl").read_text()

    options = {"adapter": "run", "reference": adapter}
    there = remotetune.evaluate({}, tiny.PAIRS[:2], **options, **warm)
    assert there == pytest.approx(recipes.evaluate({}, tiny.PAIRS[:2], **options), abs=1e-5)

    recipes.classify(model=folder, data=tiny.LABELLED, train={"steps": 1}, output="labels")
    [there] = remotetune.predict({}, ["Hi"], adapter="labels", **warm)
    [here] = recipes.predict({}, ["Hi"], adapter="labels")
    assert there.probabilities == pytest.approx(here.probabilities, abs=1e-5)

    there = remotetune.merge({}, adapter, "out/there", dtype="bfloat16", **warm)
    here = recipes.merge({}, adapter, "out/here", dtype="bfloat16")
    assert {x.name: x.read_bytes() for x in there.iterdir()} == {
        x.name: x.read_bytes() for x in here.iterdir()
    }
    there = remotetune.export({}, adapter, "out/there.gguf", format="gguf-lora", **warm)
    here = recipes.export({}, adapter, "out/here.gguf", format="gguf-lora")
    assert there.read_bytes() == here.read_bytes()
    assert len(os.listdir("out")) == 6
    assert sorted(job.function for job in jobs()) == [
        *("evaluate", "export", "merge", "predict", "sample")
    ]


@pytest.mark.long
def test_an_interrupted_job_hands_its_answers_to_the_same_call(checkpoint, capsys):
    prompts = [row["prompt"] for row in tiny.ORDERS[:40]]
    call = functools.partial(remotetune.sample, checkpoint("llama"), prompts, target="local")
    options = {"n": 4, "max_new_tokens": 16, "temperature": 1, "engine": "torch"}
    show = follow._Follower.show

    def interrupt_after_a_batch(follower):
        files = follower.job._target.outputs(follower.job._record.location)
        if any(file.size for file in files.values()):
            raise KeyboardInterrupt
        return show(follower)

    interrupting = mock.patch.object(follow._Follower, "show", interrupt_after_a_batch)
    with interrupting, pytest.raises(KeyboardInterrupt):
        call(output="out/a.jsonl", **options)
    answers = call(output="out/a.jsonl", **options)
    assert "Going on after the" in "".join(capsys.readouterr())
    assert answers == recipes.sample(checkpoint("llama"), prompts, **options)
    assert os.listdir("out") == ["a.jsonl"]


@pytest.mark.long
def test_a_metric_in_a_file_travels_with_its_project(checkpoint, capsys):
    files = {
        "judge/marks.py": "FULL = 7",
        "judge/scores.py": """
            import os

            def marked(completions):
                import marks

                return [marks.FULL * ("REMOTETUNE_JOB_LOG" in os.environ)] * len(completions)
        """,
    }
    programs.write(files)
    flags = ["--data", tiny.write_rows("a.jsonl", tiny.ORDERS[:2]), "--metric-tokens", "1"]
    flags += ["--metrics", "judge/scores.py:marked", "--metrics", "json_valid", "--json"]
    assert cli.main(["evaluate", "--model", checkpoint("llama"), *flags, "--target", "local"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["eval_marked"], found["eval_json_valid"]) == (7, 0)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "where",
    [
        {"accelerator": "a100x2"},
        {"accelerator": "a100x2", "mesh": {"fsdp": 2}},
        {"accelerator": "a100x2", "mesh": {"tp": 2}},
        {"accelerator": "a100", "hosts": 2},
        {"accelerator": "v4-16", "mesh": {"fsdp": 8}},
    ],
)
def test_several_devices_give_the_answers_and_the_loss_of_plain_peft(checkpoint, where):
    folder = checkpoint("llama")
    adapted = oracles.train_adapter(folder, "peft", tiny.ORDERS[:2])
    options = {"adapter": "peft", "target": "simulate", **where}
    model = {"dtype": "float32"}
    answers = remotetune.sample(model, PROMPTS, max_new_tokens=6, stop="never", **options)
    assert answers == oracles.answers(folder, PROMPTS, 6, "peft")
    found = remotetune.evaluate(
        model, tiny.ORDERS[:4], metrics=["chrf"], metric_tokens=4, **options
    )
    loss = oracles.loss(adapted, tiny.tokenizer(), tiny.ORDERS[:4]).item()
    assert found["eval_loss"] == pytest.approx(loss, abs=1e-4)


@pytest.mark.long
def test_many_prompts_are_shared_out_and_get_the_answers_of_one_device(checkpoint, home):
    model = {"name": checkpoint("llama"), "dtype": "float32"}
    options = {"n": 33, "temperature": 1, "max_new_tokens": 2}
    answers = remotetune.sample(model, PROMPTS, target="simulate", accelerator="l4x2", **options)
    assert answers == recipes.sample(model, PROMPTS, **options)
    # The first status comes after the first batch, of 16 rows for each rank.
    log = "".join(path.read_text() for path in home.rglob("log.jsonl"))
    assert re.search(r"answering\W+step\W+(\d+)", log)[1] == "32"


def test_a_model_that_is_too_large_is_refused_with_what_would_fit():
    tiny.tokenizer().save_pretrained("large")
    Path("large/config.json").write_text(json.dumps(tiny.LLAMA_8B))
    with pytest.raises(errors.DoesNotFitError, match=r"(?s)--model.quantize nf4.*--accelerator l4"):
        remotetune.sample("large", ["Hi"], target="simulate", accelerator="t4")
    assert jobs() == []


def test_bad_input_is_refused_before_any_job(checkpoint):
    folder = checkpoint("llama")
    oracles.train_adapter(folder, "peft", tiny.ORDERS[:2])
    Path("taken").write_text("mine")
    for call, message in [
        (lambda: remotetune.sample(folder, ["Hi"], temprature=1), "Did you mean 'temperature'"),
        (lambda: remotetune.sample(folder, ["~" * 3000]), "the model takes 1 to"),
        (lambda: remotetune.sample(folder, ["Hi"], accelerator="v5e-8", engine="torch"), "TPU"),
        (lambda: remotetune.predict(folder, ["Hi"]), "nor an adapter has labels"),
        (lambda: remotetune.evaluate(folder, tiny.ORDERS[:2], metrics=[lambda: 1]), "was tried"),
        (lambda: remotetune.merge({}, "peft", "taken"), "is a file"),
        (lambda: remotetune.export({}, "peft", "taken"), "not an earlier export"),
        (lambda: remotetune.export(checkpoint("gpt2"), None, "a.gguf"), "gpt2"),
    ]:
        with pytest.raises(errors.InputError, match=message):
            call()
    assert jobs() == []
