import io
import json
import os

import pytest

from remotetune import cli, recipes
from tests import oracles, programs, servers, tiny


@pytest.fixture
def call(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert cli.main(list(map(str, words))) == status
        printed = capsys.readouterr()
        return (
            printed.err if status else json.loads(printed.out) if "--json" in words else printed.out
        )

    return run


def test_sample_evaluate_and_merge(checkpoint, call, monkeypatch):
    folder = checkpoint("llama")
    adapted = oracles.train_adapter(folder, "peft", tiny.ORDERS[:2])
    options = {"max_new_tokens": 5, "temperature": 0.8, "seed": 3}
    expected = recipes.sample(folder, ["Hi", "Ho"], adapter="peft", **options)
    flags = ("--max-new-tokens", 5, "--temperature", 0.8, "--seed", 3)
    assert call("sample", "--adapter", "peft", *flags, "--json", "Hi", "Ho") == expected

    assert call("merge", "--model", folder, "--adapter", "peft", "--output", "merged").endswith(
        "merged\n"
    )
    assert "--overwrite" in call("merge", "--adapter", "peft", "--output", "merged", status=2)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nHo\n"))
    assert call("sample", "--model", "merged", *flags, "--json") == expected

    data = tiny.write_rows(
        "a.jsonl", [{"q": r["prompt"], "a": r["completion"]} for r in tiny.ORDERS[:2]]
    )
    columns = ("--data.columns.prompt", "q", "--data.columns.completion", "a")
    scores = call(
        "evaluate",
        "--model",
        "merged",
        "--model.dtype",
        "float32",
        "--data",
        data,
        *columns,
        "--json",
    )
    loss = oracles.loss(adapted, oracles.tokenizer_of(folder), tiny.ORDERS[:2]).item()
    assert scores == {"eval_loss": pytest.approx(loss, abs=1e-4), "eval_rows": 2}
    assert "no path" in call("evaluate", "--model", "merged", status=2)
    assert "'model.quantize'" in call("sample", "--model.quantise", "nf4", "Hi", status=2)


def test_evaluate_says_that_it_holds_no_rows_out(checkpoint, capsys):
    data = {"path": tiny.write_rows("a.jsonl", tiny.ORDERS[:4]), "eval": 0.5}
    assert recipes.evaluate(checkpoint("llama"), data)["eval_rows"] == 4
    assert "data.eval has no effect" in capsys.readouterr().err


def test_predict(checkpoint, call):
    data = tiny.write_rows("a.jsonl", tiny.LABELLED)
    result = recipes.classify(model=checkpoint("distilbert"), data=data, train={"steps": 1})
    [found] = call("predict", "--adapter", result.output, "--json", "a lamp")
    assert found["label"] == max(found["probabilities"], key=found["probabilities"].get)
    printed = call("predict", "--adapter", result.adapter, "a lamp")
    assert printed == f"{found['label']}\t{found['probability']:.3f}\ta lamp\n"


def on_hub(url):
    others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    off = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    return others | off | {"HF_ENDPOINT": url, "HF_HOME": "hub"}


def test_a_pushed_adapter_is_private_whole_and_loads_by_its_name(checkpoint):
    data = tiny.write_rows("a.jsonl", tiny.ORDERS[:4])
    program = """
        import os, sys
        from remotetune import cli, recipes

        sys.stderr = sys.stdout
        model, data = sys.argv[1:]
        settings = dict(model=model, data={"path": data, "eval": data}, samples=[], output="run")
        os.environ["HF_TOKEN"] = "hf_reader"
        result = recipes.sft(**settings, push_to_hub="me/tuned")
        os.environ["HF_TOKEN"] = "hf_writer"
        assert cli.main(["push", "run", "me/tuned"]) == 0
        scores = recipes.evaluate(model, data, adapter="me/tuned")
        print(result.metrics["eval_loss"] - scores["eval_loss"])
        del os.environ["HF_TOKEN"]
        assert cli.main(["push", "run", "me/tuned"]) == 2
    """
    programs.write({"program.py": program, "run/private.safetensors": "mine"})
    with servers.hub() as (url, created, files):
        printed = programs.python("program.py", checkpoint("llama"), data, env=on_hub(url))
    assert "Warning: the run is finished and kept. Cannot push to me/tuned" in printed
    assert f"{url}/me/tuned\n" in printed
    assert float(printed.splitlines()[-3]) == pytest.approx(0, abs=1e-6)
    assert "needs a token" in printed
    assert [(c["name"], c.get("private") or c["visibility"] == "private") for c in created] == [
        ("tuned", True)
    ]
    assert sorted(files) == sorted(os.listdir("run/adapter"))


def test_a_pushed_model_takes_the_place_of_an_earlier_ones_weights(checkpoint):
    folder = checkpoint("qwen3")
    with servers.hub() as (url, _, files):
        files |= {"model.safetensors": b"earlier", "LICENSE": b""}
        arguments = ("-m", "remotetune", "push", folder, "me/tuned")
        programs.python(*arguments, env=on_hub(url) | {"HF_TOKEN": "hf_writer"})
    assert sorted(files) == sorted(["LICENSE", *os.listdir(folder)])
    assert "model.safetensors" not in files
