"""What is learned. The task NAME is the class `Name` in the module NAME, and needs no listing."""

import importlib
from collections.abc import Sequence

from remotetune.recipes.config.sections import TaskName
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.dataset import RowDataset
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.scoring.functions import UserCode
from remotetune.recipes.tasks.base import Task, TaskSetup


def task_class(name: TaskName) -> type[Task]:
    module = importlib.import_module(f"{__name__}.{name}")
    found: type[Task] = getattr(module, name.title().replace("_", ""))
    return found


def create(
    config: TuningConfig,
    model: Model,
    train: RowDataset,
    held: RowDataset,
    labels: Sequence[str],
    code: UserCode,
) -> Task:
    return task_class(config.task)(TaskSetup(config, model, train, held, labels, code))
