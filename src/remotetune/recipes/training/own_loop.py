"""What a `Trainer` needs where no task drives it: its settings, and its rows and prompts."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

from remotetune.errors import ConfigError, DataError
from remotetune.recipes.config.loading import ConfigSource, as_given
from remotetune.recipes.data import given_rows, prompt_rows
from remotetune.recipes.data.schemas.row_schemas import Row, question
from remotetune.recipes.data.templates.dialect import QUESTION, said
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.engines import generation, sampler
from remotetune.recipes.engines.base import Engine
from remotetune.recipes.engines.decoding import Decoding
from remotetune.recipes.engines.prompts import PromptStyle
from remotetune.recipes.messages.library_logs import quiet
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models.notes import Notes
from remotetune.recipes.models.tuned import Tuned
from remotetune.recipes.planning.inputs import Inputs
from remotetune.recipes.planning.run_spec import RunSpec
from remotetune.recipes.training import provenance

Returns = Literal[generation.Returns, "tokens"]

_FOR_A_WHOLE_RUN = (
    *("output", "rewards", "tools", "metrics", "callbacks"),
    *("track", "samples", "merge", "push_to_hub"),
)


def run_spec(source: ConfigSource, settings: Mapping[str, Any]) -> RunSpec:
    """A run's own file of settings will do, so what only a run has a use for is set aside."""
    config = as_given(source, settings)
    if config.task != "sft":
        raise ConfigError(
            f"A Trainer has no task, and the settings have task={config.task!r}.\n"
            f"  Leave it out and give forward_backward a loss, or call recipes.{config.task}()."
        )
    unused = [name for name in _FOR_A_WHOLE_RUN if getattr(config, name)]
    if unused := unused + ["data.path"] * bool(config.data.sources):
        notice(f"Warning: a Trainer makes no use of {', '.join(unused)}.")
    fields = type(config).model_fields
    config = config.model_copy(update={name: fields[name].default for name in _FOR_A_WHOLE_RUN})
    no_rows = {"data.path": None, "data.mix": (), "data.eval": None, "train.best_by": None}
    with quiet(config.verbose):
        return RunSpec.check(config := config.changed(no_rows), Inputs.of(config))


class Rows:
    """Makes tokens of rows and prompts. The first rows show how a bare prompt is to be put."""

    def __init__(self, run: RunSpec) -> None:
        self._run, data = run, run.config.data
        self._encoder = run.model.load_encoder(data.max_length, data.chat_template_kwargs)
        parent = run.inputs.notes
        form = parent.prompt_format if data.template else "text"
        system = parent.prompt_system if data.system == parent.system else data.system
        self._asking = PromptStyle(form, system, data.chat_template_kwargs)
        self._has_seen_rows = False
        self._told: set[str] = set()

    @property
    def notes(self) -> Notes:
        own = self._asking.notes(self._encoder) | {"system": self._asking.system}
        return provenance.notes(self._run, own)

    def go_on_from(self, notes: Notes) -> None:
        """Those of a state that has been trained."""
        kept = notes.prompt_format, notes.prompt_system, notes.chat_template_kwargs
        self._asking, self._has_seen_rows = PromptStyle(*kept), True

    def among(self, tokens: Collection[int]) -> Collection[int]:
        """Those that the template writes in any conversation."""
        if not self._run.config.data.template:
            return []
        turns = (*question(QUESTION, self._asking.system), said("assistant", QUESTION))
        example = self._encoder.example(
            Row("A conversation", messages=turns, answers=(len(turns) - 1,))
        )
        return {int(token) for seq in example.sequences for token in seq.ids} & set(tokens)

    def examples(
        self, rows: Iterable[Any], temperature: float, *, keeps_all: bool
    ) -> list[Example]:
        """With `keeps_all`, the caller counts on an example for each row."""
        if not 0 < temperature < math.inf:
            raise ConfigError(f"temperature is {temperature}.\n  Give one above 0, such as 1.")
        records, encoder, data = given_rows.listed(rows), self._encoder, self._run.config.data
        if given_rows.are_tokens(records):
            return given_rows.of_tokens(records, self._run.model.embeddings, encoder.context)
        read, facts = given_rows.read(records, data)
        if keeps_all and len(read) < len(records):
            raise DataError(
                f"Only {len(read)} of the {len(records)} rows are read. {' '.join(facts.notes)}\n"
                "  Leave the others out, so that each row has its own values."
            )
        examples = list(map(encoder.example, read))
        limit = f"max_length={encoder.max_length}"
        if not any(example.sequences for example in examples):
            raise DataError(f"{limit} cuts off the answer of every row.\n  Raise data.max_length.")
        is_cut = any(example.truncated for example in examples)
        for note in (*facts.notes, *[f"A length limit cuts some rows short ({limit})."] * is_cut):
            if note not in self._told:
                self._told.add(note)
                notice(note)
        if not self._has_seen_rows:
            self._asking, self._has_seen_rows = (
                PromptStyle.like(read[0], facts, data, encoder),
                True,
            )
        return examples

    def answers(
        self,
        engine: Engine,
        prompts: Any,
        tools: Sequence[Any] | None,
        n: int,
        decoding: Decoding,
        first: tuple[int, int],
        *,
        as_tokens: bool,
    ) -> list[Any]:
        """`first` is the step and the row by which the first answer is drawn."""
        encoder, asking = self._encoder, self._asking
        rows = prompt_rows.with_tools(prompt_rows.from_prompts(prompts), tools)
        kwargs = asking.template_kwargs | dict(decoding.chat_template_kwargs or {})
        rows = [dataclasses.replace(row, template_kwargs=kwargs) for row in rows]
        notes = Notes(prompt_format=asking.form, prompt_system=asking.system)
        tuned = Tuned(self._run.config, self._run.model, None, notes, None)
        asked = decoding.repeated(decoding.prompts(rows, tuned, encoder), n)
        reader = generation.Reader(encoder, decoding.returns, decoding.stops)
        requests = generation.requests(reader, asked, decoding.max_new_tokens, *first)
        where = decoding.sampling(encoder), encoder.context, sampler.LARGE
        written = (ids for batch in sampler.sample(engine, requests, *where) for ids in batch)
        return [
            {"text": reader.read(prompt, ids), "prompt_ids": prompt.ids, "completion_ids": ids}
            if as_tokens
            else reader.read(prompt, ids)
            for prompt, ids in zip(asked, written, strict=True)
        ]
