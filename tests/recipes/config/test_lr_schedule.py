import pytest
import torch
import transformers

from remotetune import TuningConfig
from remotetune.recipes.config.lr_schedule import Schedule
from remotetune.recipes.config.sections import ModelConfig, TrainConfig
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.tasks import task_class


def rates(rows=80, **settings):
    schedule = Schedule(TrainConfig(learning_rate=1.0, **settings), rows)
    return [schedule.learning_rate(step) for step in range(1, schedule.steps + 1)]


def follow(make):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, seen = make(optimizer), []
    for _ in range(30):
        seen += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return seen


@pytest.mark.parametrize("warmup", [3, 0.1])
@pytest.mark.parametrize(
    ("ours", "theirs"), [("cosine",) * 2, ("linear",) * 2, ("constant", "constant_with_warmup")]
)
def test_after_the_warm_up_the_rates_are_those_of_transformers(ours, theirs, warmup):
    expected = follow(lambda optimizer: transformers.get_scheduler(theirs, optimizer, 3, 30))
    assert rates(steps=30, schedule=ours, warmup=warmup) == pytest.approx(
        [1 / 3, 2 / 3, 1, *expected[3:]]
    )


def test_the_step_schedule_drops_each_epoch_like_torchs():
    expected = follow(lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.5))
    assert rates(epochs=3, schedule="step", decay_factor=0.5, warmup=0) == pytest.approx(expected)


def test_a_single_step_learns():
    assert rates(rows=3) == [1.0]


def test_the_default_rate_falls_with_the_models_width():
    widths = (576, 2048, 4096, 16384, None)
    rates = [task_class("sft").default_learning_rate(width, TuningConfig()) for width in widths]
    assert rates == [1e-3, 4e-4, 2e-4, 1e-4, 2e-4]
    gentler = ({"task": "dpo"}, {"lora": {"rank": 0}}, {"task": "dpo", "lora": {"rank": 0}})
    configs = [TuningConfig(**settings) for settings in gentler]
    rates = [task_class(config.task).default_learning_rate(4096, config) for config in configs]
    assert rates == pytest.approx([2e-5, 2e-5, 2e-6])


def test_distilberts_width_is_read_under_its_own_name(checkpoint):
    folder = checkpoint("distilbert")
    model = Model.open(ModelConfig(name=folder))
    assert model.width == model.load_config().hidden_size
