import asyncio
import functools
import json
import statistics
import sys
from pathlib import Path

import pytest
import sacrebleu

from remotetune import TuningConfig, compare, errors, plan, recipes
from remotetune.display.status import RunHistory
from tests import oracles, programs, tiny

HELD = tiny.ORDERS[20:24]
TRAIN = {"steps": 4, "batch_size": 4, "learning_rate": 2e-2, "eval_every": 2}


def length(completions):
    return list(map(len, completions))


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_metrics_score_the_greedy_answers_of_plain_peft(tune, checkpoint, engine):
    result = tune(engine=engine, train=TRAIN, metrics=["chrf", length], metric_tokens=8)
    folder = checkpoint("llama")
    rows = lines(result.output / "answers.jsonl")
    for when, end, adapter in (("before", "_before", None), ("after", "", result.adapter)):
        answers = oracles.answers(folder, [row["prompt"] for row in HELD], 8, adapter)
        assert [row[when] for row in rows] == answers
        pairs = zip(answers, HELD, strict=True)
        chrf = statistics.fmean(
            sacrebleu.sentence_chrf(a, [r["completion"]]).score for a, r in pairs
        )
        assert result.metrics[f"eval_chrf{end}"] == pytest.approx(chrf)
        assert result.metrics[f"eval_length{end}"] == statistics.fmean(map(len, answers))
    assert [line["step"] for line in result.history if "eval_chrf" in line] == [2, 4]
    assert "4 answers of the last evaluation reached the length limit" in result.report.read_text()

    unscored = tune(engine=engine, train=TRAIN | {"eval_every": 0})
    assert [x["loss"] for x in result.history] == [x["loss"] for x in unscored.history]
    table = compare(result, unscored).__str__()
    assert "eval_chrf" in table.splitlines()[0]
    assert "\nEval length\n" in table


def test_evaluate_gives_the_runs_metrics(tune):
    scoring = {"metrics": ["chrf", length], "metric_tokens": 8}
    result = tune(train=TRAIN, **scoring)
    found = recipes.evaluate({}, "eval.jsonl", adapter=result.output, **scoring)
    assert found == pytest.approx({name: result.metrics[name] for name in found})
    assert list(found) == ["eval_loss", "eval_chrf", "eval_length", "eval_rows"]


@pytest.mark.parametrize("in_messages", [False, True])
def test_a_metric_gets_trls_arguments_and_every_column(checkpoint, in_messages):
    calls = []

    def spy(prompts, completions, answer, **columns):
        calls.append({"prompts": prompts, "completions": completions, "answer": answer, **columns})
        return [1, None]

    asked = [[{"role": "user", "content": text}] if in_messages else text for text in ("Hi", "Ho")]
    own = [[{"role": "assistant", "content": text}] if in_messages else text for text in "AB"]
    rows = [
        {"question": q, "answer": a, "Unit price": 2.5} for q, a in zip(asked, own, strict=True)
    ]
    rows[1]["tags"] = ["late"]
    found = recipes.evaluate(checkpoint("llama"), rows, metrics=[spy], metric_tokens=3)
    assert found["eval_spy"] == 1
    tried, scored = calls
    assert tried["completions"] == own
    texts = oracles.answers(checkpoint("llama"), ["Hi", "Ho"], 3)
    ids = scored.pop("completion_ids")
    assert [tiny.tokenizer().decode(one, skip_special_tokens=True) for one in ids] == texts
    assert scored == {
        "prompts": asked,
        "completions": [[{"role": "assistant", "content": x}] if in_messages else x for x in texts],
        "references": own,
        "question": asked,
        "answer": own,
        "Unit price": [2.5, 2.5],
        "tags": [None, ["late"]],
    }


def test_a_column_that_the_first_rows_lack_passes_the_trial(checkpoint):
    rows = [*HELD[:3], HELD[3] | {"tag": 4}]
    assert plan(
        model=checkpoint("llama"), data={"path": HELD, "eval": rows}, metrics=[lambda tag: tag]
    ).fits


def test_async_metrics_run_together_also_where_a_loop_is_running(checkpoint):
    barrier = asyncio.Barrier(2)

    async def judge(completions, score):
        await asyncio.wait_for(barrier.wait(), 30)
        return [score] * len(completions)

    async def cell():
        metrics = [functools.partial(judge, score=score) for score in (0.25, 0.5)]
        return recipes.evaluate(checkpoint("llama"), HELD, metrics=metrics, metric_tokens=1)

    found = asyncio.run(cell())
    assert (found["eval_judge"], found["eval_judge_2"]) == (0.25, 0.5)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda completions, answer: [], r"missing 1 required .*'answer'.*\n.*references, prompt"),
        (lambda completions: 0.5, "returned one float, and not a list"),
        (lambda completions: [1], r"returned 1 value\(s\) for 2 row"),
        (lambda completions: ["yes", "no"], "no list of numbers"),
        (lambda completions: [0, float("nan")], "returned nan"),
        (lambda completions: 1 / 0, r"ZeroDivisionError: .*\(test_metrics.py, line \d+\)"),
        (lambda completions: sys.exit(3), r"it called exit\(3\)"),
        ("exact_mach", "Did you mean 'exact_match'"),
        ("nowhere.py:score", "Cannot load nowhere.py:score.*FileNotFoundError"),
        ("json:nothing", "Cannot load json:nothing"),
        (3, "should be a list of functions"),
    ],
)
def test_a_metric_that_cannot_work_is_refused_by_the_plan(checkpoint, metric, message):
    with pytest.raises(errors.ConfigError, match=message):
        plan(model=checkpoint("llama"), data=tiny.ORDERS[:20], metrics=[metric])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": {"path": HELD, "eval": 0}, "metrics": "chrf"}, "metrics needs eval rows"),
        ({"data": {"path": HELD, "eval": 0}, "train": {"patience": 2}}, "patience needs eval"),
        ({"data": [{"text": f"{n} b"} for n in range(20)], "metrics": "chrf"}, "plain text"),
        ({"train": {"best_by": "chrf"}}, "does not measure"),
        ({"metrics": ["math:rows"]}, "Cannot load"),
        ({"callbacks": [lambda: None]}, "cannot be called with a step's metrics"),
    ],
)
def test_settings_that_cannot_be_judged_are_refused(checkpoint, settings, message):
    with pytest.raises(errors.ConfigError, match=message):
        plan(**{"model": checkpoint("llama"), "data": tiny.ORDERS[:20]} | settings)


def test_a_metric_or_callback_that_raises_later_costs_no_run(tune, capsys):
    seen = []

    def parses(completions):
        return [json.loads(text)["count"] for text in completions]

    def record(metrics):
        seen.append(dict(metrics))
        metrics.clear()
        raise RuntimeError("the server is down")

    result = tune(train=TRAIN, metrics=[parses, length], metric_tokens=2, callbacks=[record])
    assert seen == result.history
    assert result.metrics["eval_parses"] is None
    assert result.metrics["eval_length"] > 0
    assert "raised JSONDecodeError" in result.metrics["metric_errors"]["parses"]
    assert "no parses, since that metric raised JSONDecodeError" in result.report.read_text()
    assert capsys.readouterr().err.count("the callback record raised RuntimeError") == 1


def test_a_file_of_settings_names_a_metric_beside_it_and_config_json_is_the_same_call(
    checkpoint, capsys
):
    programs.write(
        {
            "job/weights_of_scores.py": "HALF = 0.5",
            "job/scores.py": """
                from weights_of_scores import HALF

                def half(completions):
                    return [HALF] * len(completions)
            """,
            "job/run.toml": 'metrics = ["scores.py:half", "JSON_valid"]\nmetric_tokens = 1',
        }
    )
    settings = {"model": checkpoint("llama"), "data": tiny.ORDERS[:20], "samples": []}
    train = {"steps": 1, "best_by": "half"}
    result = recipes.sft("job/run.toml", **settings, train=train, output="run")
    assert (result.metrics["eval_half"], result.metrics["eval_json_valid"]) == (0.5, 0)
    assert recipes.sft("run/config.json") == result

    assert recipes.sft("run/config.json", metrics=["job/scores.py:half", "chrf"]) == result
    assert "it was not scored with chrf" in capsys.readouterr().err
    Path("job/scores.py").write_text(Path("job/scores.py").read_text().replace("[HALF]", "[1]"))
    with pytest.raises(errors.OutputError, match=r"train\.best_by: 'eval_half, source"):
        recipes.sft("run/config.json")


def test_a_config_keeps_its_functions_and_stores_their_names(tune):
    config = TuningConfig(metrics=[length, functools.partial(length)])
    stored = json.loads(config.model_dump_json())["metrics"]
    assert stored == [f"{__name__}:length", "<object>:length"]
    with pytest.raises(errors.ConfigError, match="pass the function itself"):
        tune(metrics=stored[1:])


def test_the_live_curve_has_every_evaluation(tune, monkeypatch):
    history = RunHistory()
    monkeypatch.setattr("remotetune.display.base.Display.show", lambda _, x: history.add(x))
    result = tune(train=TRAIN, metrics=[length], metric_tokens=3)
    logged = {x["step"]: x["eval_length"] for x in result.history if "eval_length" in x}
    assert history.metrics == {"length": {0: result.metrics["eval_length_before"], **logged}}


def test_a_classifier_gets_macro_f1_and_a_confusion_matrix(tune):
    rows = tiny.LABELLED[20:]

    def same(completions, references):
        return list(map(str.__eq__, completions, references))

    data = {"eval": tiny.write_rows("labelled.jsonl", rows)}
    result = tune(task="classify", train=TRAIN, data=data, metrics=[same])
    found = recipes.predict({}, [row["text"] for row in rows], adapter=result.output)
    pairs = [(row["label"], one.label) for row, one in zip(rows, found, strict=True)]

    def f1(label):
        hits = pairs.count((label, label))
        precision, recall = (hits and hits / [p[n] for p in pairs].count(label) for n in (1, 0))
        return statistics.harmonic_mean([precision, recall])

    labels = {label for pair in pairs for label in pair}
    assert 0 < result.metrics["eval_macro_f1"] == pytest.approx(statistics.fmean(map(f1, labels)))
    counts = result.metrics["confusion"]
    assert {(a, b): n for a in counts for b, n in counts[a].items()} == {
        pair: pairs.count(pair) for pair in pairs
    }
    assert result.metrics["eval_same"] == result.metrics["eval_accuracy"]
    assert "Confusion matrix" in result.report.read_text()
