"""What is learned: answers, preferences or labels. The loop and the engines serve all three."""

from collections.abc import Sequence

from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.dataset import RowDataset
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.tasks.base import Task
from remotetune.recipes.tasks.classify import Classify
from remotetune.recipes.tasks.dpo import Dpo
from remotetune.recipes.tasks.sft import Sft


def create(
    config: TuningConfig,
    model: Model,
    train_rows: RowDataset,
    eval_rows: RowDataset,
    labels: Sequence[str],
) -> Task:
    if config.task == "classify":
        return Classify(config, model, train_rows, eval_rows, labels)
    return (Dpo if config.task == "dpo" else Sft)(config, model, train_rows, eval_rows)
