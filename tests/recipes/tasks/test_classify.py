import json

import numpy as np
import peft
import pytest
import torch
import transformers

from remotetune import errors, recipes
from tests import oracles, tiny
from tests.recipes.curves import assert_same_curve

HELD_OUT = tiny.LABELLED[20:24]
TEXTS = [row["text"] for row in HELD_OUT]
DAYS = sorted({row["label"] for row in tiny.LABELLED[:20]})
TRAIN = {"steps": 6, "batch_size": 5, "learning_rate": 3e-3, "weight_decay": 0.1}


def chances(model, folder):
    """Each text alone, as transformers' pipeline runs it."""
    tokenizer = oracles.tokenizer_of(folder)
    with torch.no_grad():
        logits = [model.eval()(torch.tensor([tokenizer.encode(text)])).logits[0] for text in TEXTS]
    return torch.stack(logits).softmax(1).numpy()


def check_scores(result, expected):
    wanted = [DAYS.index(row["label"]) for row in HELD_OUT]
    loss = -np.log(expected[range(4), wanted]).mean()
    assert result.metrics["eval_loss"] == pytest.approx(loss, abs=1e-4)
    assert result.metrics["eval_accuracy"] == (expected.argmax(1) == wanted).mean()


@pytest.mark.parametrize(
    ("name", "engine"),
    [("distilbert", "torch"), ("bert", "torch"), ("gpt2", "torch"), ("gemma3_text-unusual", "jax")],
)
def test_peft_the_merged_model_and_predict_all_give_the_runs_classifier(
    tune, checkpoint, name, engine
):
    result = tune(name, task="classify", engine=engine, train=TRAIN, samples=TEXTS[:1])
    assert json.loads((result.adapter / "remotetune.json").read_text())["labels"] == DAYS
    card = (result.adapter / "README.md").read_text().partition("```python")[2].rstrip("`\n")
    exec(card.replace("path/to/this/folder", str(result.adapter)), loaded := {})
    assert isinstance(loaded["model"], peft.PeftModelForSequenceClassification)
    expected = chances(loaded["model"], result.adapter)
    check_scores(result, expected)

    predictions = recipes.predict(checkpoint(name), TEXTS, adapter=result.adapter, engine=engine)
    ours = [[prediction.probabilities[day] for day in DAYS] for prediction in predictions]
    np.testing.assert_allclose(ours, expected, atol=1e-4)
    assert [p.label for p in predictions] == [DAYS[i] for i in expected.argmax(1)]
    assert result.samples[0].after == predictions[0].label

    merged = recipes.merge(checkpoint(name), result.adapter, "merged")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(merged)
    np.testing.assert_allclose(chances(model, merged), expected, atol=1e-4)
    assert list(model.config.id2label.values()) == DAYS
    check = recipes.evaluate(merged, "eval.jsonl")
    assert check["eval_loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-4)


@pytest.mark.parametrize("rank", [4, pytest.param(0, marks=pytest.mark.thorough)])
@pytest.mark.jax
def test_the_engines_agree_on_a_decoder(tune, rank):
    settings = {
        "task": "classify",
        "lora": {"rank": rank},
        "train": TRAIN | {"learning_rate": 3e-4},
    }
    results = [tune("qwen2", engine=engine, **settings) for engine in ("torch", "jax")]
    assert_same_curve(*results, 1e-3)
    for result in results if rank == 0 else ():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(result.adapter)
        check_scores(result, chances(model, result.adapter))


def test_a_quantised_encoder_learns_its_rows(tune):
    data = {"eval": "train.jsonl"}
    train = {"steps": 80, "batch_size": 20, "learning_rate": 1e-2}
    result = tune("distilbert", task="classify", model={"quantize": "nf4"}, data=data, train=train)
    assert result.metrics["eval_accuracy"] >= 0.9


def test_a_parent_keeps_its_head_and_labels(tune):
    parent = tune("distilbert", task="classify", train=TRAIN)
    fewer = tiny.write_rows("fewer.jsonl", [r for r in tiny.LABELLED[:20] if r["label"] != DAYS[0]])
    child = tune(
        "distilbert", task="classify", model={"adapter": parent.adapter}, data={"path": fewer}
    )
    assert child.metrics["eval_loss_before"] == pytest.approx(parent.metrics["eval_loss"], abs=1e-6)
    other = tiny.write_rows("other.jsonl", [{"text": "a", "label": "Someday"}])
    with pytest.raises(errors.DataError, match=r"other\.jsonl, line 1 has the label 'Someday'"):
        tune("distilbert", task="classify", model={"adapter": parent.adapter}, data={"path": other})
    with pytest.raises(errors.ModelError, match="is a classifier"):
        tune("distilbert", model={"adapter": parent.adapter})
    with pytest.raises(errors.ModelError, match="Use predict"):
        recipes.sample({}, ["a"], adapter=parent.adapter)


@pytest.mark.jax
def test_what_cannot_classify_is_refused(tune, checkpoint):
    with pytest.raises(errors.ModelError, match="engine='torch'"):
        tune("distilbert", task="classify", engine="jax")
    with pytest.raises(errors.DataError, match="Every row has the label 'a'"):
        tune(
            task="classify",
            data={"path": tiny.write_rows("a.jsonl", [{"text": "x", "label": "a"}])},
        )
    with pytest.raises(errors.ModelError, match="has labels"):
        recipes.predict(checkpoint("llama"), ["a"])


def test_a_forgotten_task_or_tracker_is_pointed_out(tune, capsys):
    with pytest.raises(errors.ModelError, match=r"(?s)an encoder.*task='classify'"):
        tune("distilbert")
    data = {"path": tiny.write_rows("labelled.jsonl", tiny.LABELLED[:4])}
    tune(data=data, dpo={"beta": 0.3}, mlflow={"register_as": "x"})
    said = capsys.readouterr().err
    assert all(cure in said for cure in ("task='classify'", "task='dpo'", "track='mlflow'"))
    assert "wandb" not in said
