"""A classifier's labels for texts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from remotetune.errors import ModelError
from remotetune.recipes.api.inference import Inference, Location, Section
from remotetune.recipes.config.tuning_config import EngineChoice, TuningConfig
from remotetune.recipes.data.dataset import RowDataset
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.messages.library_logs import quietly
from remotetune.recipes.messages.notices import collected
from remotetune.recipes.messages.oom import explaining_memory_errors
from remotetune.recipes.models.tuned import Tuned
from remotetune.recipes.tasks.base import TaskSetup
from remotetune.recipes.tasks.classify import Classify


@dataclass(frozen=True)
class Prediction:
    """The likeliest label with its probability, and every label's."""

    __module__ = "remotetune.recipes"

    label: str
    probability: float
    probabilities: dict[str, float] = field(repr=False)


@quietly
def predict(
    model: Section,
    texts: Sequence[str],
    *,
    adapter: Location | None = None,
    engine: EngineChoice = "auto",
    device: str = "auto",
    max_length: int | None = None,
) -> list[Prediction]:
    """Classify each text, and return the predictions in order.

    Args:
        model: As in `sample`. With no adapter, it has to be a whole classifier.
        texts: The texts to classify.
        adapter: The adapter or the output of a `classify` run.
        engine: As in the settings.
        device: As in the settings.
        max_length: Tokens kept of each text. The default is the run's.

    Raises:
        ModelError: Neither the model nor the adapter has labels.
    """
    config = TuningConfig(model=model, engine=engine, device=device, **settings(texts, max_length))
    return classify_texts(Inference.open(config, adapter))


def settings(texts: Sequence[str], max_length: int | None) -> dict[str, Any]:
    listed = texts if isinstance(texts, str) else list(texts)
    return {"samples": listed, "data": {"max_length": max_length}}


def check_has_labels(tuned: Tuned) -> None:
    if not tuned.labels:
        raise ModelError(
            f"Neither {tuned.model.settings.name} nor an adapter has labels.\n"
            "  Pass the adapter of a run with task='classify', or use sample() for answers."
        )


def classify_texts(inference: Inference) -> list[Prediction]:
    """Those that its settings have as samples."""
    check_has_labels(inference)
    config, labels = inference.config, inference.labels
    task = Classify(TaskSetup(config, inference.model, RowDataset(), RowDataset(), labels))
    if not (examples := task.prompt_examples):
        return []
    with explaining_memory_errors():
        loaded = inference.load_engine()
        with collected():  # Whether the texts are packed is of no interest here.
            lengths = [one.tokens for one in examples]
            microbatcher = Microbatcher.choose(loaded, config, lengths, inference.group)
        probs = np.exp(task.logprobs(loaded, microbatcher, examples))
    return [
        Prediction(labels[p.argmax()], float(p.max()), dict(zip(labels, p.tolist(), strict=True)))
        for p in probs
    ]
