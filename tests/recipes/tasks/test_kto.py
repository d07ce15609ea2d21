import datasets
import numpy as np
import peft
import pytest
import trl

from remotetune import errors, plan, recipes
from tests import oracles, templates, tiny
from tests.recipes.curves import assert_same_curve, column

ROWS = [
    row
    | {"prompt": [templates.user(row["prompt"])], "completion": [templates.bot(row["completion"])]}
    for row in tiny.JUDGED[:8]
]
KTO = {"beta": 0.2, "desirable_weight": 0.8, "undesirable_weight": 1.5}
TRAIN = {"steps": 4, "batch_size": 4, "learning_rate": 1e-3, "schedule": "constant", "warmup": 0}


def test_the_loss_and_its_gradient_are_trls(tune, checkpoint):
    oracles.train_adapter(folder := checkpoint("llama"), "parent", tiny.ORDERS[:2])
    trainer = trl.KTOTrainer(
        peft.PeftModel.from_pretrained(oracles.load(folder), "parent", is_trainable=True),
        args=trl.KTOConfig(
            "trl",
            **KTO,
            **{"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-3},
            **{"lr_scheduler_type": "constant", "gradient_checkpointing": False},
            **{"use_cpu": True, "bf16": False, "logging_steps": 1},
            **{"save_strategy": "no", "report_to": []},
        ),
        train_dataset=datasets.Dataset.from_list(ROWS),
        processing_class=oracles.tokenizer_of(folder),
    )
    trainer.train()
    order = trainer.train_dataset.select_columns(list(ROWS[0])).to_list()  # It has shuffled them.
    data, train = {"path": order, "shuffle": False}, TRAIN | {"micro_batch_tokens": 100}
    ours = tune(task="kto", model={"adapter": "parent"}, data=data, kto=KTO, train=train)
    theirs = trainer.state.log_history[:4]
    names = {"reward_good": "rewards/chosen", "reward_bad": "rewards/rejected"}
    for key in ("loss", "grad_norm", "kl", *names):
        wanted = [line[names.get(key, key)] for line in theirs]
        np.testing.assert_allclose(column(ours, key), wanted, 0, 1e-4, err_msg=key)
    assert max(column(ours, "kl")) > 0.1, "the policy has to move"
    scored = recipes.evaluate({}, "eval.jsonl", adapter=ours.adapter)
    assert scored["eval_loss"] == pytest.approx(ours.metrics["eval_loss"], abs=1e-6)


def test_jax_gives_the_curve_of_torch(tune):
    assert_same_curve(*(tune(task="kto", engine=x, train=TRAIN) for x in ("torch", "jax")), 1e-3)


def test_a_resumed_run_keeps_its_reference(tune, interrupt):
    settings = {"task": "kto", "train": TRAIN | {"save_every": 1}}
    interrupt(3, output="run", **settings)
    assert_same_curve(tune(output="run", **settings), tune(**settings), 0)


def test_other_trainers_rows_and_labels_as_typed_are_the_same_rows():
    wanted = templates.read(*tiny.JUDGED[:2], task="kto")
    turns = ([*x["prompt"], *x["completion"]] for x in ROWS[:2])
    given = [{"messages": x, "KTO_tag": tag} for x, tag in zip(turns, (" FALSE", 1), strict=True)]
    assert list(templates.read(*given, task="kto")) == list(wanted)
    assert [row.label for row in wanted] == ["false", "true"]


def test_only_the_last_answer_is_judged_and_only_good_ones_are_references(tune):
    turns = [
        *ROWS[0]["prompt"],
        templates.bot("Hm."),
        templates.user("Well?"),
        templates.bot("No."),
    ]
    assert templates.read({"messages": turns, "label": False}, task="kto")[0].answers == (3,)
    seen = []
    tune(task="kto", metrics=[lambda label: seen.append(label) or [0] * len(label)])
    assert seen[-1] == [True] * 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": [ROWS[0] | {"label": "so-so"}]}, "'label' is 'so-so', not true or false"),
        ({"data": [ROWS[0] | {"label": None}]}, "'label' is missing"),
        ({"data": tiny.PAIRS}, "task='dpo'"),
        ({"data": tiny.ORDERS}, "--data.columns.label COLUMN"),
        ({"train": {"batch_size": 1}}, "another row's answer"),
    ],
)
def test_what_cannot_work_is_refused(checkpoint, settings, message):
    with pytest.raises(errors.InputError, match=message):
        plan(**{"task": "kto", "model": checkpoint("llama"), "data": ROWS} | settings)


def test_an_imbalance_is_told_with_the_weight_that_evens_it(checkpoint):
    rows = [row | {"label": n > 1} for n, row in enumerate(ROWS)]
    [note] = plan(task="kto", model=checkpoint("llama"), data=rows).notes
    assert note.endswith("set kto.undesirable_weight to 3.")
