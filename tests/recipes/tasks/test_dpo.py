import math
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import trl

from remotetune import errors, recipes
from remotetune.recipes.engines.torch.engine import TorchEngine
from tests import oracles, tiny
from tests.recipes.curves import assert_same_curve, column

LOSSES = ["sigmoid", "robust", "hinge", "ipo", "apo_zero", "apo_down"]
TEXTS = tiny.PAIRS[:8]


def turn(role, text):
    return [{"role": role, "content": text}]


MESSAGES = [
    {key: turn("user" if key == "prompt" else "assistant", text) for key, text in row.items()}
    for row in TEXTS
]


def implicit(rows, gap):
    return [{key: row["prompt"] + gap + row[key] for key in ("chosen", "rejected")} for row in rows]


def follows_trl(tune, folder, rows, dpo, *, engine="torch", data=()):
    """Four steps from a parent adapter, which both take as the reference."""
    oracles.train_adapter(folder, "parent", tiny.ORDERS[:2])
    trainer = trl.DPOTrainer(
        peft.PeftModel.from_pretrained(oracles.load(folder), "parent", is_trainable=True),
        args=trl.DPOConfig(
            "trl",
            loss_type=[dpo["loss"]],
            beta=dpo["beta"],
            label_smoothing=dpo.get("label_smoothing", 0),
            max_steps=4,
            per_device_train_batch_size=4,
            learning_rate=3e-4,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            gradient_checkpointing=False,
            logging_steps=1,
            use_cpu=True,
            bf16=False,
            save_strategy="no",
            report_to=[],
        ),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=oracles.tokenizer_of(folder),
    )
    trainer.train()
    ours = tune(
        task="dpo",
        engine=engine,
        model={"adapter": "parent"},
        data={
            "path": tiny.write_rows("pairs.jsonl", rows),
            "shuffle": False,
            "eval": 0,
            **dict(data),
        },
        dpo=dpo,
        train={
            **{"steps": 4, "batch_size": 4, "micro_batch_tokens": 200},
            **{"learning_rate": 3e-4, "schedule": "constant", "warmup": 0},
        },
    )
    theirs = trainer.state.log_history[:4]
    for key, name in (("loss", "loss"), ("reward_margin", "rewards/margins")):
        np.testing.assert_allclose(column(ours, key), [t[name] for t in theirs], atol=1e-4, rtol=0)
    np.testing.assert_allclose(column(ours, "grad_norm"), [t["grad_norm"] for t in theirs], 1e-3)
    assert column(ours, "reward_accuracy")[1:] == [t["rewards/accuracies"] for t in theirs[1:]]
    assert column(ours, "reward_margin")[-1] > 0.05, "the policy has to move"
    return ours


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_is_trls(tune, checkpoint, loss):
    dpo = {"loss": loss, "beta": 0.2, "label_smoothing": 0.2}
    ours = follows_trl(tune, checkpoint("llama"), MESSAGES, dpo)
    if loss == "sigmoid":
        assert column(ours)[0] == pytest.approx(math.log(2), abs=1e-7)


@pytest.mark.parametrize(
    ("rows", "data"),
    [
        (TEXTS, {"template": False}),
        (implicit(TEXTS, " "), {}),
        (implicit(MESSAGES, []), {"packing": "none"}),
    ],
    ids=["text", "implicit text", "implicit messages"],
)
def test_each_shape_of_pair_is_read_as_trl_reads_it(tune, checkpoint, rows, data):
    follows_trl(tune, checkpoint("llama"), rows, {"loss": "sigmoid", "beta": 0.1}, data=data)


# A loss is one formula for both engines.
@pytest.mark.parametrize(
    "loss", [LOSSES[0], *(pytest.param(loss, marks=pytest.mark.thorough) for loss in LOSSES[1:])]
)
@pytest.mark.jax
def test_the_engines_agree_over_ten_steps(tune, loss):
    settings = {
        "dpo": {"loss": loss, "label_smoothing": 0.1},
        "train": {"steps": 10, "batch_size": 2, "learning_rate": 1e-3, "micro_batch_tokens": 64},
        "data": {"max_length": 64},
    }
    first, second = (tune(task="dpo", engine=name, **settings) for name in ("torch", "jax"))
    assert_same_curve(first, second, 1e-3, keys=("loss", "reward_margin"))
    assert first.metrics["eval_accuracy"] == second.metrics["eval_accuracy"] == 1


def test_the_prompt_is_computed_once_and_the_reference_once_for_all_epochs(tune, monkeypatch):
    seen = {"forward": [], "forward_backward": []}
    for name, microbatches in seen.items():
        real = getattr(TorchEngine, name)

        def counted(self, rounds, *rest, real=real, microbatches=microbatches):
            microbatches.extend(batch for [batch] in rounds)
            return real(self, rounds, *rest)

        monkeypatch.setattr(TorchEngine, name, counted)
    rows = [{"prompt": "~" * 200, "chosen": "a", "rejected": "b"}]
    data = {"path": tiny.write_rows("long.jsonl", rows), "eval": 0}
    tune(task="dpo", data=data, train={"epochs": 3, "micro_batch_tokens": 8})
    assert [len(microbatches) for microbatches in seen.values()] == [1, 3]
    assert 200 < seen["forward_backward"][0].tokens.size < 230


def sums(model, prompt, answers):
    scores = []
    for answer in answers:
        logits = oracles.logits(model, [prompt + answer])[0, len(prompt) - 1 : -1]
        logits -= np.log(np.exp(logits).sum(1, keepdims=True))
        scores.append(logits[range(len(answer)), answer].sum())
    return scores


def test_with_no_reference_the_limits_keep_the_prompts_end_and_the_answers_start(tune, checkpoint):
    folder, row = checkpoint("llama"), tiny.PAIRS[20]
    data = tiny.write_rows("one.jsonl", [row])
    dpo = {"reference_free": True, "max_prompt_length": 10, "max_completion_length": 4, "beta": 0.3}
    result = tune(task="dpo", data={"path": data, "eval": data}, dpo=dpo, train={"steps": 1})
    tokenizer = oracles.tokenizer_of(folder)
    prompt = oracles.prompt_ids(tokenizer, row["prompt"])
    answers = [
        tokenizer.encode(row[key], add_special_tokens=False)[:4] for key in ("chosen", "rejected")
    ]
    chosen, rejected = sums(oracles.load(folder), prompt[:1] + prompt[-9:], answers)
    expected = np.logaddexp(0, -0.3 * (chosen - rejected))
    assert [column(result)[0], result.metrics["eval_loss_before"]] == pytest.approx(
        [expected] * 2, abs=1e-5
    )
    assert result.metrics["truncated_rows"] == 1


def test_evaluate_gives_the_runs_own_scores_against_the_parent(tune, checkpoint):
    oracles.train_adapter(checkpoint("llama"), "parent", tiny.ORDERS[:2])
    result = tune(task="dpo", model={"adapter": "parent"}, dpo={"beta": 0.5})
    scores = recipes.evaluate(
        {"dtype": "float32"},
        "eval.jsonl",
        adapter=result.adapter,
        reference="parent",
        dpo={"beta": 0.5},
    )
    assert scores == pytest.approx({key: result.metrics[key] for key in scores}, abs=1e-5)
    assert {"eval_loss", "eval_accuracy", "eval_reward_margin"} < scores.keys()


def test_evaluate_says_when_it_has_no_use_for_a_reference(checkpoint, capsys):
    for rows, dpo, said in (
        (tiny.ORDERS, None, "since the task is sft"),
        (tiny.PAIRS, {"reference_free": True}, "no effect with dpo.reference_free"),
    ):
        recipes.evaluate(checkpoint("llama"), rows[:1], dpo=dpo, reference="parent")
        assert said in capsys.readouterr().err


def test_full_tuning_starts_at_ln_2_and_learns(tune, checkpoint):
    result = tune(task="dpo", lora={"rank": 0}, train={"steps": 5, "learning_rate": 1e-4})
    assert column(result)[0] == pytest.approx(math.log(2))
    assert result.metrics["eval_loss"] < 0.5
    assert Path(result.adapter, "model.safetensors").exists()
    scores = recipes.evaluate(checkpoint("llama"), "eval.jsonl", adapter=result.adapter)
    assert scores["eval_loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-4)
    assert recipes.evaluate({}, "eval.jsonl", adapter=result.adapter) == scores
    (result.adapter / "remotetune.json").unlink()
    with pytest.raises(errors.ConfigError, match="tuned from"):
        recipes.evaluate({}, "eval.jsonl", adapter=result.adapter.rename("alone"))


def test_what_cannot_be_dpo_is_refused():
    with pytest.raises(errors.ConfigError, match=r"data\.path is missing"):
        recipes.dpo()
    with pytest.raises(errors.ConfigError, match=r"Call recipes\.dpo"):
        recipes.sft(task="dpo", data="a.jsonl")
    with pytest.raises(errors.DataError, match="task='dpo'"):
        recipes.sft(data=tiny.write_rows("pairs.jsonl", TEXTS))
