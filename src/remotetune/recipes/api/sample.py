"""A model's answers to prompts."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from remotetune.errors import ConfigError
from remotetune.recipes.api.inference import Inference, Location, Section
from remotetune.recipes.config.sections import DataConfig
from remotetune.recipes.config.tuning_config import EngineChoice, TuningConfig
from remotetune.recipes.data import prompt_rows
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.engines import generation
from remotetune.recipes.engines.decoding import Decoding
from remotetune.recipes.engines.generation import Returns
from remotetune.recipes.messages.library_logs import quietly
from remotetune.recipes.messages.notices import notice, progress
from remotetune.recipes.messages.oom import explaining_memory_errors
from remotetune.recipes.models import fingerprints
from remotetune.recipes.models.notes import Notes
from remotetune.recipes.models.tuned import Tuned
from remotetune.recipes.output.answer_files import AnswerFile, Journal

Prompts = str | Sequence[str | Sequence[Mapping[str, Any]]]


@quietly
def sample(
    model: Section,
    prompts: Prompts | None = None,
    *,
    data: Section | Iterable[Any] | None = None,
    output: Location | None = None,
    overwrite: bool = False,
    adapter: Location | None = None,
    engine: EngineChoice = "auto",
    device: str = "auto",
    system: str | None = None,
    tools: Sequence[Any] | None = None,
    template: bool | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    returns: Returns = "text",
    n: int = 1,
    stop: str | Sequence[str] | None = None,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
) -> list[Any]:
    """Generate an answer to each prompt, and return the answers in order.

    Args:
        model: A name, a folder or the `model` section of the settings. `{}` is the adapter's own.
        prompts: Each is a user's text, or a list of messages.
        data: In place of `prompts`: a path, rows, or the `data` section of the settings.
        output: A `.jsonl`, `.json`, `.csv` or `.tsv` file for the rows with their answers.
        overwrite: Replace that file.
        adapter: An adapter, a checkpoint or a run's output: a folder, Hub name, URL or `.tar.gz`.
        engine: As in the settings.
        device: As in the settings.
        system: For prompts that have none. The default is the run's, and `""` is none.
        tools: JSON Schemas or Python functions, which the model is told of. None is called.
        template: False continues each prompt with no chat template. The default is the run's.
        chat_template_kwargs: The template's arguments, over those of the run.
        returns: `text` is the answer alone, and `raw` keeps its reasoning and special tokens.
            `message` is a dictionary with `content`, and any `reasoning_content` and `tool_calls`.
        n: How many answers each prompt gets. They follow one another in the list.
        stop: Texts before which an answer ends.
        max_new_tokens: The longest answer.
        temperature: 0 is greedy.
        top_p: Draw from the likeliest tokens that together have this probability.
        top_k: Draw from this many of the likeliest tokens.
        seed: The same seed gives the same answers on either engine, except at near ties.

    Raises:
        ModelError: The model or the adapter cannot be loaded, or is a classifier.
    """
    decoding = Decoding(
        system=system,
        template=template,
        chat_template_kwargs=chat_template_kwargs,
        returns=returns,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        stop=stop,
    )
    decoding, data_config = with_data(decoding, data)
    config = TuningConfig(model=model, engine=engine, device=device, **decoding.settings)
    file = AnswerFile.checked(output, overwrite=overwrite) if output else None
    inference = Inference.open(config, adapter)
    request = SampleRequest.of(prompts, data_config, tools, n, decoding, inference.notes)
    if not file:
        return request.answer(inference, None)
    journal = request.journal(inference, file.path)
    file.write(request.records, answers := request.answer(inference, journal))
    journal.remove()
    return answers


def with_data(
    decoding: Decoding, data: Section | Iterable[Any] | None
) -> tuple[Decoding, DataConfig | None]:
    """What that section says of the prompts holds, unless an argument says otherwise."""
    if data is None:
        return decoding, None
    settings = TuningConfig(data=data).data
    own = {
        key: getattr(settings, key) for key in settings.model_fields_set & {"system", "template"}
    }
    own = {key: value for key, value in own.items() if getattr(decoding, key) is None}
    own["chat_template_kwargs"] = settings.chat_template_kwargs | dict(
        decoding.chat_template_kwargs or {}
    )
    return replace(decoding, **own), settings.model_copy(update={"system": None, "template": True})


@dataclass(frozen=True)
class SampleRequest:
    """What is asked, once it has been read and checked."""

    # Each is here once for every answer that it is to get.
    rows: list[Row]
    decoding: Decoding

    @classmethod
    def of(
        cls,
        prompts: Prompts | None,
        data: DataConfig | None,
        tools: Sequence[Any] | None,
        n: int,
        decoding: Decoding,
        notes: Notes,
    ) -> Self:
        if (prompts is None) == (data is None):
            raise ConfigError("sample() takes prompts or data.\n  Give one of the two.")
        if data is None:
            rows = prompt_rows.from_prompts(() if prompts is None else prompts)
        else:
            rows = prompt_rows.from_data(data, notes.answer_marker)
        return cls(decoding.repeated(prompt_rows.with_tools(rows, tools), n), decoding)

    @property
    def records(self) -> list[dict[str, Any]]:
        """JSON has no NaN."""
        return [json.loads(row.record or "{}", parse_constant=lambda _: None) for row in self.rows]

    def journal(self, tuned: Tuned, output: Path) -> Journal:
        """The same for a call here and on a target, since it takes no tokenizer to find it."""
        model, adapter = tuned.model, tuned.adapter
        sources = (
            fingerprints.sampled(model.repository) or model.repository,
            fingerprints.of_tokenizer(model.vocabulary) or model.vocabulary,
            model.settings.model_dump(exclude={"name"}),
            model.chat_template,
            adapter and adapter.digest(),
            tuned.notes,
        )
        rows = [replace(row, place="", record=None) for row in self.rows]
        return Journal.beside(output, (sources, rows, self.decoding))

    def answer(self, inference: Inference, journal: Journal | None) -> list[Any]:
        """Goes on from the answers in the journal, and adds the others as they come."""
        reader, group = self.decoding.reader(inference), inference.group
        asked = self.decoding.prompts(self.rows, inference, reader.encoder)
        sampling = self.decoding.sampling(reader.encoder)
        written: list[list[int]] = group.on_main(lambda: journal.read() if journal else [])
        if written:
            notice(f"Going on after the {len(written):,} answers that an earlier call has made.")
        if len(written) < len(asked):
            with explaining_memory_errors(), progress("answering", len(asked)) as show:
                engine = inference.load_engine()
                rest = self.decoding.max_new_tokens, len(written)
                for batch in generation.generate(engine, reader, asked, sampling, *rest):
                    written += batch
                    if journal and group.is_main:
                        journal.add(batch)
                    show(len(written))
        return list(map(reader.read, asked, written))
