"""Reads data as a run would, to be looked at. A model is needed only for its tokenizer."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from remotetune.errors import missing_extra
from remotetune.recipes import tasks
from remotetune.recipes.config.loading import resolve
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data import sampling
from remotetune.recipes.data.dataset import RowDataset
from remotetune.recipes.data.labels import choose_labels
from remotetune.recipes.data.loading import fitting_task
from remotetune.recipes.data.tokenized_dataset import TokenizedDataset
from remotetune.recipes.data.tokens import Tokens
from remotetune.recipes.models.standalone_tokenizer import without_transformers
from remotetune.recipes.planning.inputs import Inputs


@dataclass(frozen=True)
class Preview:
    config: TuningConfig
    rows: RowDataset
    # The parts of `rows` and of any other data, as the run would divide them.
    train_rows: RowDataset
    eval_rows: RowDataset
    # These are there if the settings name a model.
    examples: TokenizedDataset | None = None
    tokenizer: Any = None
    labels: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        config = resolve(None, settings)
        if "task" not in settings:
            task = fitting_task(config.data, ["dpo", "classify", "sft"])
            config = config.model_copy(update={"task": task})
        sources = Inputs.of(config)
        config = sources.notes.applied_to(config)
        assert sources.data
        parts = sampling.divided(sources.data, sources.eval, config.data, config.seed)
        if "model" not in settings:
            return cls(config, sources.data, *parts)
        if not (model := without_transformers(sources.open_model(config.model))):
            raise missing_extra("torch", "transformers, for a tokenizer with no tokenizer.json,")
        classifies = tasks.task_class(config.task).is_classifier
        labels = choose_labels(sources.data, parts[1], (), model.config) if classifies else ()
        examples = tasks.create(
            config, model, sources.data, RowDataset(), labels, sources.code
        ).training
        return cls(config, sources.data, *parts, examples, model.tokenizer, labels)

    def spans(self, sequence: Tokens) -> Iterator[tuple[str, bool]]:
        """The text of a sequence in pieces, each with whether it is learned."""
        ids, read, end = sequence.ids.tolist(), "", 0
        for is_learned, group in itertools.groupby(sequence.learned.tolist()):
            end += len(list(group))
            if self.labels and is_learned:
                yield f" {self.labels[ids[-1]]}", True
                return
            # From the start each time, since a token's text depends on what is before it.
            text = self.tokenizer.decode(ids[:end], skip_special_tokens=False)
            yield text[len(read) :], is_learned
            read = text
