import numpy as np
import peft
import pytest
import torch

from remotetune import errors, recipes
from remotetune.recipes.engines.torch.engine import TorchEngine
from tests import oracles, tiny
from tests.recipes.curves import column

BATCHES = [tiny.ORDERS[n : n + 3] for n in (0, 3, 6)]
ROWS = BATCHES[0]


@pytest.fixture
def trainer(checkpoint):
    def make(model=(), **settings):
        own = {"name": checkpoint("llama"), "dtype": "float32", **dict(model)}
        return recipes.Trainer(model=own, **{"engine": "torch", **settings})

    return make


def steps(trainer, batches, rate=None):
    return [trainer.forward_backward(rows) | trainer.optim_step(rate) for rows in batches]


def test_three_steps_give_the_losses_and_the_adapter_of_sft(trainer, tune, checkpoint, engine):
    settings = {"engine": engine, "lora": {"dropout": 0.1}, "train": {"steps": 3, "batch_size": 3}}
    data = {"system": "Be brief.", "shuffle": False}
    run = tune(data=data | {"path": tiny.ORDERS[:9]}, **settings)
    lines = steps(own := trainer(data=data, **settings), BATCHES)
    for key in ("step", "loss", "learning_rate", "grad_norm"):
        assert [line[key] for line in lines] == pytest.approx(column(run, key), rel=1e-5)
    saved = own.save("adapter")
    assert (saved / "remotetune.json").read_text() == (run.adapter / "remotetune.json").read_text()
    asking = {"max_new_tokens": 5, "stop": "e"}
    assert own.sample("Hi", **asking) == recipes.sample({}, "Hi", adapter=run.adapter, **asking)
    tokenizer, base = oracles.tokenizer_of(saved), checkpoint("llama")
    losses = (
        oracles.loss(oracles.load(base, x), tokenizer, ROWS).item() for x in (saved, run.adapter)
    )
    assert next(losses) == pytest.approx(next(losses), rel=1e-5)


def test_a_users_loss_over_sampled_tokens_has_the_gradient_that_peft_gives(
    trainer, checkpoint, engine
):
    oracles.train_adapter(folder := checkpoint("llama"), "parent", tiny.ORDERS[:1])
    own = trainer({"adapter": "parent"}, engine=engine, train={"micro_batch_tokens": 24})
    rows = own.sample(["Hi", "Ho ho"], n=2, temperature=0.8, max_new_tokens=5, returns="tokens")
    old = [values - 0.1 * np.arange(len(values)) for values in own.logprobs(rows, temperature=0.8)]
    inputs, power = {"old": old, "advantage": [1, -1, 0.5, -2]}, 1

    def loss(xp, logprobs, old, advantage):
        return -advantage * xp.exp(power * (logprobs - old)) / old

    for power in (1, 2):  # noqa: B007  A compiled step must not keep the first.
        found = own.forward_backward(rows, loss=loss, inputs=inputs, temperature=0.8)
        found |= own.optim_step(0)
    model = peft.PeftModel.from_pretrained(oracles.load(folder), "parent", is_trainable=True)
    values = []
    for row, *given in zip(rows, *inputs.values(), strict=True):
        ids, start = torch.tensor(row["prompt_ids"] + row["completion_ids"]), len(row["prompt_ids"])
        every = (model(input_ids=ids[None]).logits[0, start - 1 : -1] / 0.8).log_softmax(1)
        values.append(
            loss(torch, every.gather(1, ids[start:, None])[:, 0], *map(torch.tensor, given))
        )
    (wanted := torch.cat(values).mean()).backward()
    norm = torch.nn.utils.get_total_norm([x.grad for x in model.parameters() if x.requires_grad])
    assert (found["loss"], found["grad_norm"]) == pytest.approx((wanted.item(), norm.item()), 1e-4)


def test_calls_add_up_also_when_a_later_one_runs_out_of_memory(trainer, monkeypatch):
    def norm(own):
        own.forward_backward(BATCHES[0]), own.forward_backward(BATCHES[1])
        return own.optim_step()["grad_norm"]

    plain, real, calls = norm(trainer()), TorchEngine.forward_backward, iter(range(99))

    def short(*arguments):
        if next(calls) == 1:
            raise RuntimeError("CUDA out of memory")
        return real(*arguments)

    monkeypatch.setattr(TorchEngine, "forward_backward", short)
    assert norm(trainer()) == pytest.approx(plain, rel=1e-5)
    assert plain != pytest.approx(steps(trainer(), BATCHES[1:2])[0]["grad_norm"], rel=0.01)


@pytest.mark.parametrize("rank", [16, 0])
def test_a_state_goes_on_exactly_with_the_same_draws_and_serves_as_an_adapter(trainer, rank):
    def rest(own):
        return own.sample("Hi", temperature=1, max_new_tokens=4), steps(own, BATCHES[1:], 1e-2)

    first, second = trainer(lora={"rank": rank}), trainer(lora={"rank": rank})
    first.save_state("state")
    steps(first, BATCHES[:1], 1e-2)
    earlier, greedy = first.sample("Hi", temperature=1, max_new_tokens=4), first.sample("Hi")
    second.load_state(first.save_state("state"))
    assert second.step == 1
    assert (later := rest(first)) == rest(second)
    assert later[0] != earlier
    assert recipes.sample({}, "Hi", adapter="state") == greedy


def test_a_state_keeps_the_system_prompt_of_its_rows(trainer):
    first, second = trainer(), trainer()
    steps(first, [[row | {"system": "Be a pirate."} for row in ROWS]])
    second.load_state(first.save_state("state"))
    assert second.sample("Hi", max_new_tokens=1, returns="tokens") == first.sample(
        "Hi", max_new_tokens=1, returns="tokens"
    )
    assert "Be a pirate." in (second.save("adapter") / "remotetune.json").read_text()


def test_after_an_overflow_each_loss_is_computed_with_the_values_that_it_had(trainer):
    own, changing = trainer({"dtype": "float16"}), [50.0]
    for weight in (50.0, -50.0):
        own.forward_backward(ROWS, loss=lambda xp, logprobs: weight * logprobs)  # noqa: B023
    line = own.optim_step()
    assert (line["loss_scale"] < 2**16, line["grad_norm"]) == (True, pytest.approx(0, abs=1e-3))
    own = trainer({"dtype": "float16"})
    own.forward_backward(ROWS, loss=lambda xp, logprobs: changing[0] * logprobs)
    changing[0] = 1.0
    with pytest.raises(errors.TrainingError, match="now gives other values"):
        own.optim_step()


def test_a_runs_checkpoint_goes_on_in_a_trainer(trainer, tune):
    train = {"steps": 3, "batch_size": 3, "save_every": 1}
    run = tune(data={"path": tiny.ORDERS[:9], "shuffle": False}, train=train)
    (own := trainer(train=train)).load_state(saved := run.output / "checkpoints/step-000002")
    assert steps(own, BATCHES[2:])[0]["loss"] == pytest.approx(run.history[2]["loss"], rel=1e-6)
    for other in ({"rank": 4}, {"alpha": 1}):
        with pytest.raises(errors.ModelError, match=f"another .*lora.{next(iter(other))}"):
            trainer(lora=other).load_state(saved)


def test_bad_input_is_refused_and_the_gradient_is_kept(trainer, tmp_path):
    own = trainer()
    with pytest.raises(errors.ConfigError, match="Call forward_backward first"):
        own.optim_step()
    own.forward_backward(ROWS)
    (tmp_path / "mine").mkdir(), (tmp_path / "mine/notes.txt").touch()
    learn = own.forward_backward
    refused = {
        "The trainer takes the mean": lambda: learn(ROWS, loss=lambda xp, x: -x.mean()),
        "depends on other tokens": lambda: learn(ROWS, loss=lambda xp, x: x - x.mean()),
        "tried with xp as NumPy": lambda: learn(ROWS, loss=lambda xp, x: x.detach()),
        "tried on the engine": lambda: learn(ROWS, loss=lambda xp, x: xp.maximum(x, -5.0)),
        "has 2 items for 3 rows": lambda: learn(ROWS, inputs={"a": [1, 2]}),
        "has 2 values for row 1": lambda: learn(ROWS, inputs={"a": [[1, 2], 1, 1]}),
        "not finite for row 3": lambda: learn(ROWS, inputs={"a": [1, 1, np.nan]}),
        "one dictionary": lambda: learn(ROWS[0]),
        "There are no rows": lambda: learn([]),
        "--data.columns.prompt": lambda: learn([{"a": "b"}]),
        "not a list of tokens": lambda: learn([{"prompt_ids": [1], "completion_ids": [10**6]}]),
        "Only 1 of the 2 rows": lambda: own.logprobs(tiny.JUDGED[:2]),
        "temperature is 0": lambda: own.logprobs(ROWS, temperature=0),
        "learning_rate is -1": lambda: own.optim_step(-1),
        "Call optim_step first": lambda: own.save_state("state"),
        "is no checkpoint": lambda: own.load_state("mine"),
        "not just an earlier model": lambda: own.save("mine", overwrite=True),
        "has no task": lambda: trainer(task="dpo"),
    }
    for message, call in refused.items():
        with pytest.raises(errors.InputError, match=message):
            call()
    assert own.optim_step()["grad_norm"] == steps(trainer(), [ROWS])[0]["grad_norm"]
