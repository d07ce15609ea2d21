"""remotetune.json: how an adapter or a model was trained, which every use takes as its default."""

import json
import os
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from remotetune.errors import ModelError
from remotetune.recipes.config.sections import DpoConfig, ModelConfig
from remotetune.recipes.config.tuning_config import TASK_SECTIONS, TuningConfig
from remotetune.recipes.files.hub import Repository
from remotetune.recipes.messages.error_text import in_one_line
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models import fingerprints

FILE = "remotetune.json"
FORMAT_VERSION = 1
PEFT_CONFIG = "adapter_config.json"
# What `data.max_length` was, if nobody set it, in the runs whose identity has no `model.weights`.
FORMER_MAX_LENGTH = 2048

# `templated` is text to which the model's own template had been applied.
PromptFormat = Literal["chat", "text", "templated"]


class Notes(pydantic.BaseModel):
    """The template itself is saved with the tokenizer."""

    # The extras are the settings sections of other tasks than dpo, each under its task's name.
    model_config = pydantic.ConfigDict(frozen=True, extra="allow")

    task: str | None = None
    labels: tuple[str, ...] = ()
    quantize: Literal["none", "nf4", "int8"] = "none"
    quantizes_experts: bool = False
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    system: str | None = None
    # The one that a bare prompt gets, which all training rows had, though the eval rows may not.
    prompt_system: str | None = None
    template: bool = True
    answer_marker: str | Literal[False] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    template_date: str | None = pydantic.Field(default=None, pattern=r"^\d{4}-\d\d-\d\d$")
    max_length: int | None = None
    # Whether that is `FORMER_MAX_LENGTH` because nobody set it.
    max_length_was_default: bool = False
    dpo: DpoConfig | None = None
    # Whether DPO's reference had a parent adapter.
    has_reference: bool = False
    prompt_format: PromptFormat = "chat"
    end_tokens: tuple[int, ...] = ()
    base_model: str | None = None
    base_revision: str | None = None
    base_weights: str | None = None
    # From the config.json of a run that noted only task, labels and quantize.
    base_sampled: str | None = pydantic.Field(default=None, exclude=True)
    # False in those that a run has set aside, since it began before runs took their parent's.
    is_inherited: bool = pydantic.Field(default=True, exclude=True)

    @classmethod
    def read(cls, source: Repository, *, is_adapter: bool = True) -> Self:
        """Hardly any whole model has notes, so a hub that does not answer is no error for one."""
        stored = source.json(FILE, needed=is_adapter)
        if stored.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ModelError(
                f"{FILE} of {source.name} is in format {stored['format_version']}, and this "
                f"remotetune reads {FORMAT_VERSION}.\n  Upgrade remotetune."
            )
        if "prompt_format" not in stored:
            stored = _from_run(source) | stored
        # Users edit this one when they move a base.
        if is_adapter and (peft := source.json(PEFT_CONFIG)):
            base = peft.get("base_model_name_or_path"), peft.get("revision")
            stored |= dict(zip(("base_model", "base_revision"), base, strict=True))
        try:
            known = {key: value for key, value in stored.items() if key in cls.model_fields}
            others = (name for name in TASK_SECTIONS if stored.get(name) and name not in known)
            known |= {name: TASK_SECTIONS[name].model_validate(stored[name]) for name in others}
            return cls(**known)
        except pydantic.ValidationError as error:
            raise ModelError(
                f"{FILE} of {source.name} is damaged: {in_one_line(error)}\n  Copy it again."
            ) from None

    @classmethod
    def of_adapter(cls, name: str) -> Self:
        return cls.read(Repository.open(name, None, holding=PEFT_CONFIG))

    @classmethod
    def of_model(cls, settings: ModelConfig) -> Self:
        """Those of a merged or fully tuned model."""
        source = Repository.open(settings.name, settings.revision, holding="config.json")
        return cls.read(source, is_adapter=False)

    def write(self, folder: Path) -> None:
        values = {"format_version": FORMAT_VERSION, **self.model_dump(mode="json")}
        (folder / FILE).write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", "utf-8")

    def applied_to(self, config: TuningConfig) -> TuningConfig:
        """These notes in place of every default that `config` has kept."""
        model, data = config.model, config.data
        given = {f"model.{key}" for key in model.model_fields_set}
        given |= {f"data.{key}" for key in data.model_fields_set if getattr(data, key) is not None}
        stored: dict[str, Any] = {"model.quantize": self.quantize, "model.dtype": self.dtype}
        stored["data.max_length"] = self.max_length
        # A system prompt needs the template, so asking for one of the two decides the other.
        stored |= {"data.system": self.system} if data.template else {}
        stored |= {} if data.system else {"data.template": self.template}
        if section := getattr(self, task := config.task, None):
            given |= {f"{task}.{key}" for key in getattr(config, task).model_fields_set}
            stored |= {f"{task}.{key}": value for key, value in section}
        changes = {name: value for name, value in stored.items() if name not in given}
        changes["data.chat_template_kwargs"] = self.chat_template_kwargs | data.chat_template_kwargs
        if model.name == self.base_model and not model.revision:
            changes["model.revision"] = self.base_revision
        return config.changed(changes)

    def to_continue(self, *, inherits: bool) -> Self:
        """For a run that goes on from this result. A limit that nobody chose cuts no new row."""
        if not inherits:
            return type(self)(task=self.task, labels=self.labels, is_inherited=False)
        return self.model_copy(update={"max_length": None}) if self.max_length_was_default else self

    def check_base(self, settings: ModelConfig, base: Repository, files: Repository) -> None:
        """`files` is `base`, or a copy of it."""
        trained_on = self.base_weights or self.base_sampled
        if not (settings.check_base and files.is_local and trained_on):
            return
        now = fingerprints.of_weights(files) if self.base_weights else fingerprints.sampled(files)
        if now == trained_on:
            return
        if os.path.realpath(base.name) != os.path.realpath(self.base_model or ""):
            notice(f"Warning: the adapter was trained on {self.base_model}, with other weights.")
            return
        raise ModelError(
            f"The weights in {base.name} have changed since the adapter was trained on them.\n"
            "  Put the old ones back, or name their folder as the model. To put the adapter on "
            "these on purpose, set model.check_base to false."
        )


def _from_run(source: Repository) -> dict[str, Any]:
    """What the config.json beside an adapter's folder says, if that is its run's."""
    folder = Path(source.name)
    is_of_a_run = source.is_local and folder.name in ("adapter", "model")
    return notes_of_run(folder.parent) if is_of_a_run else {}


def notes_of_run(output: Path) -> dict[str, Any]:
    """Empty unless that folder has a run's config.json."""
    try:
        run = json.loads((output / "config.json").read_bytes())
        identity, data = run["identity"], run["data"]
        return {
            "task": run["task"],
            "quantize": run["model"]["quantize"],
            "dtype": identity["model.dtype"],
            "system": data["system"],
            "template": data["template"],
            "answer_marker": data["answer_marker"],
            "max_length": data["max_length"],
            "dpo": run["dpo"] if run["task"] == "dpo" else None,
            "has_reference": run["task"] == "dpo" and bool(run["model"]["adapter"]),
            "prompt_format": "chat" if data["template"] else "text",
            "base_model": identity["model.name"],
            "base_revision": run["model"]["revision"],
            "base_sampled": identity.get("model.files"),
            "max_length_was_default": identity["data.max_length"] == FORMER_MAX_LENGTH,
        }
    except (OSError, ValueError, KeyError, TypeError):
        return {}
