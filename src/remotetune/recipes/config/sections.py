"""The sections of `TuningConfig`: each setting with its default and its limits."""

import contextlib
import os
import re
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import PydanticCustomError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TaskName = Literal["sft", "dpo", "classify", "grpo", "kto"]
TASKS: tuple[TaskName, ...] = get_args(TaskName)
Packing = Literal["tree", "concat", "none"]
Role = Literal[
    "messages",
    "prompt",
    "completion",
    "instruction",
    "input",
    "output",
    "text",
    "system",
    "chosen",
    "rejected",
    "label",
    "segments",
    "context",
    "history",
    "tools",
    "reasoning",
    "chat_template_kwargs",
]
MergeDtype = Literal["float32", "bfloat16", "float16"]
OptimizerName = Literal[
    "adamw", "adamw_8bit", "paged_adamw", "paged_adamw_8bit", "sgd", "adafactor"
]

# bitsandbytes' forms of AdamW.
TORCH_OPTIMIZERS = ("adamw_8bit", "paged_adamw", "paged_adamw_8bit")
# Marks a path or URL that only the job's host can read.
ON_HOST = "host:"
# `apply_chat_template` takes these for itself, so they would never reach a template.
_NOT_FOR_TEMPLATES = {
    *("conversation", "conversations", "messages", "tools", "chat_template", "self"),
    *("add_generation_prompt", "continue_final_message", "tokenize", "tokenizer_kwargs"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict"),
    "return_assistant_tokens_mask",
}


def path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _number_or_path(value: object) -> object:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value)
    return path_as_text(value)


def separated(value: object) -> object:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _text_or_off(value: object) -> object:
    return False if value in ("false", "False") else value


def in_utf8(value: object) -> object:
    """Python reads another encoding's bytes as surrogates, which no tokenizer takes."""
    for text in value if isinstance(value, tuple) else [value]:
        if isinstance(text, str) and (found := re.search("[\ud800-\udfff]", text)):
            near = ascii(text[max(0, found.start() - 20) : found.end()])
            message = "should be UTF-8, which it is not at {near}.\n  Convert it with iconv."
            raise PydanticCustomError("not_utf8", message, {"near": near})
    return value


def for_a_template(kwargs: dict[str, Any]) -> dict[str, Any]:
    """A flag or a CSV cell gives `false` as text, which a template would take for true."""
    if taken := sorted(_NOT_FOR_TEMPLATES.intersection(kwargs)):
        raise ValueError(f"cannot hold {taken[0]!r}, which is not the template's to choose")
    switches = {"true": True, "false": False}
    return {
        key: switches.get(value.lower(), value) if isinstance(value, str) else value
        for key, value in kwargs.items()
    }


def _as_source(value: object) -> object:
    return {"path": value} if isinstance(value, str | os.PathLike) else value


def listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _step_numbers(value: object) -> object:
    if isinstance(value, str) and (span := re.fullmatch(r"(\d+)-(\d{1,9})", value.strip())):
        steps = range(int(span[1]), int(span[2]) + 1)
        if not 0 < len(steps) <= 1000:
            raise ValueError("should run upwards, over at most 1,000 steps")
        return list(steps)
    return [value] if isinstance(value, int) else separated(value)


def _interval(value: object, parse: pydantic.ValidatorFunctionWrapHandler) -> object:
    try:
        return parse(value)
    except pydantic.ValidationError:
        raise ValueError("should be a number of steps, or 'epoch'") from None


def seconds_in(text: str) -> float | None:
    """Reads a time such as 90s, 10m or 1.5h."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h)", text)
    return float(found[1]) * {"s": 1, "m": 60, "h": 3600}[found[2][0]] if found else None


def _interval_or_time(value: object, parse: pydantic.ValidatorFunctionWrapHandler) -> object:
    with contextlib.suppress(pydantic.ValidationError):
        parsed = parse(int(value) if isinstance(value, str) and value.isdecimal() else value)
        if not isinstance(parsed, str) or parsed == "epoch" or seconds_in(parsed) is not None:
            return parsed
    raise ValueError("should be a number of steps, 'epoch', or a time such as '90s' or '10m'")


# A validator's second argument is what the JSON Schema allows.
Location = Annotated[str, BeforeValidator(path_as_text), Field(min_length=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(separated, list[str] | str)]
Count = Annotated[int, Field(ge=1)]
Text = Annotated[str, Field(min_length=1)]
_Every = Annotated[int, Field(ge=0)]
_Steps = list[Count] | Count | str
Interval = Annotated[_Every | Literal["epoch"] | None, pydantic.WrapValidator(_interval)]
SaveInterval = Annotated[_Every | str | None, pydantic.WrapValidator(_interval_or_time)]


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle of an earlier release lacks the settings that have been added since."""
        defaults = {name: field.default for name, field in type(self).model_fields.items()}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})


class ModelConfig(Section):
    name: Location = setting(DEFAULT_MODEL, "a Hugging Face name or a folder")
    revision: str | None = setting(None, "a branch, tag or commit")
    tokenizer: Location | None = setting(None, "another name or folder for the tokenizer")
    chat_template: Location | None = setting(
        None, "a .jinja file, or the model whose template to take"
    )
    add_tokens: Annotated[tuple[Text, ...], BeforeValidator(listed, list[Text] | Text)] = setting(
        (), "tokens to add to the vocabulary, whose embeddings are trained"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto",
        "auto is bfloat16 where a chip has it, float16 on a T4 or V100 if the family bears it, "
        "else float32",
    )
    quantize: Literal["none", "nf4", "int8"] = setting("none", "how to store the frozen weights")
    adapter: Location | None = setting(
        None, "a PEFT adapter to continue from: a folder, Hub name, URL or .tar.gz"
    )
    check_base: bool = setting(True, "refuse an adapter whose base's local weights have changed")
    trust_remote_code: bool = setting(False, "run the model's own Python code")


class MixSource(Section):
    """One of `data.mix`. What it leaves out, it takes from `data`."""

    path: Location
    weight: float | None = Field(default=None, gt=0)
    config: Text | None = None
    split: Text | None = None
    columns: dict[Role, str] | None = None
    system: Annotated[str | None, AfterValidator(in_utf8)] = None


class DataConfig(Section):
    path: Location | None = setting(
        None, "a file, folder, pattern, URL or Hub dataset; none is the built-in example"
    )
    mix: tuple[Annotated[MixSource, BeforeValidator(_as_source, MixSource | str)], ...] = setting(
        (), "instead of path, sources with path, weight, columns, config, split and system"
    )
    eval: Annotated[float | str | None, BeforeValidator(_number_or_path)] = setting(
        None, "other data, or a fraction to hold out; by default a tenth, up to 100 rows"
    )
    config: Text | None = setting(None, "which of a dataset's configs")
    split: Text | None = setting(None, "train by default; may have a slice, as in train[:1000]")
    eval_split: Text | None = setting(None, "the split to evaluate on")
    sheet: Text | None = setting(None, "which of a workbook's sheets")
    encoding: Text | None = setting(None, "such as cp1251; detected by default")
    text_rows: Literal["line", "paragraph", "file"] | None = setting(
        None, "a row of a .txt file: a line (the default), paragraph or file"
    )
    skip_bad_rows: bool = setting(False, "count bad rows, and go on without them")
    columns: dict[Role, str] = setting({}, "role to column, as in data.columns.prompt")
    system: Annotated[str | None, AfterValidator(in_utf8)] = setting(
        None, "the system prompt of rows that have none"
    )
    answer_marker: Annotated[Text | Literal[False] | None, BeforeValidator(_text_or_off)] = setting(
        None, "in text rows, only what follows this is learned; false for no marker"
    )
    template: bool = setting(
        True, "false joins a text prompt and its answer without the chat template"
    )
    chat_template_kwargs: Annotated[
        dict[str, pydantic.JsonValue], AfterValidator(for_a_template)
    ] = setting({}, "the template's arguments, such as enable_thinking")
    max_length: int | None = setting(
        None, "tokens kept of each row; the model's own limit by default", ge=2
    )
    shuffle: bool = setting(True, "draw a new row order for each epoch")
    packing: Packing = setting("tree", "how the rows of a step are laid out")

    @pydantic.field_validator("eval")
    @classmethod
    def _is_fraction(cls, value: float | str | None) -> float | str | None:
        if isinstance(value, float) and not 0 <= value < 1:
            raise ValueError("should be a file, or a fraction from 0 to below 1")
        return value

    @pydantic.field_validator("encoding")
    @classmethod
    def _is_encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except LookupError:
            raise ValueError("should be an encoding, such as utf-8 or cp1252") from None
        return value

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.eval_split and isinstance(self.eval, float):
            raise ValueError("give eval_split or a fraction in eval, not both")
        if self.path and self.mix:
            raise ValueError("give path or mix, not both")
        if len({source.path.startswith(ON_HOST) for source in self.mix}) > 1:
            raise ValueError(f"a mix is read in one place, so write {ON_HOST} before all or none")
        return self

    @property
    def sources(self) -> list[Self]:
        """The settings by which each source of the training rows is read."""
        return [
            self.model_copy(
                update={"mix": ()} | one.model_dump(exclude_none=True, exclude={"weight"})
            )
            for one in self.mix
        ] or [self] * bool(self.path)

    @property
    def eval_sources(self) -> list[Self]:
        """The same for the eval rows, unless they are held out."""
        if isinstance(self.eval, str):
            found = [self.model_copy(update={"path": self.eval, "mix": ()})]
        else:
            found = self.sources if self.eval_split else []
        return [source.model_copy(update={"split": self.eval_split}) for source in found]


class LoraConfig(Section):
    rank: int = setting(16, "the adapter's rank; 0 trains every weight", ge=0)
    alpha: float | None = setting(None, "the adapter's scale; twice the rank by default", gt=0)
    dropout: float = setting(0.0, "dropout on the adapter's input", ge=0, lt=1)
    targets: Names = setting(
        ("all-linear",), "all-linear, or Hugging Face module names", min_length=1
    )

    @property
    def resolved_alpha(self) -> float:
        return self.alpha or 2 * self.rank


class TrainConfig(Section):
    steps: Count | None = setting(None, "optimizer steps, instead of epochs")
    epochs: float | None = setting(None, "passes over the rows; one by default", gt=0, le=1e6)
    batch_size: Count = setting(8, "rows per optimizer step; for grpo, prompts")
    micro_batch_tokens: Count | None = setting(
        None, "tokens per forward pass; by default the fastest that fits"
    )
    learning_rate: float | None = setting(
        None, "the peak rate; by default it follows the task and the model's width", ge=0
    )
    schedule: Literal["cosine", "linear", "constant", "step"] = setting(
        "cosine", "how the rate falls after the warm-up"
    )
    warmup: float = setting(0.05, "steps, or below 1 a fraction of the run", ge=0)
    decay_every: Count | None = setting(
        None, "steps between the step schedule's drops; an epoch by default"
    )
    decay_factor: float = setting(0.85, "the size of those drops", gt=0, le=1)
    weight_decay: float = setting(0.0, "decoupled weight decay, except on norms and biases", ge=0)
    max_grad_norm: float | None = setting(
        1.0, "the gradient is clipped to this; 0 for no clipping", ge=0
    )
    optimizer: OptimizerName = setting("adamw", "the paged and 8-bit ones need torch")
    gradient_checkpointing: bool | None = setting(
        None, "recompute each layer to save memory; by default where the run needs it"
    )
    eval_every: Interval = setting(
        None, "steps between evaluations, or epoch; by default what a tenth of the work allows"
    )
    best_by: Text | None = setting(
        None, "the metric that decides best/; eval_loss by default, or eval_reward"
    )
    patience: Count | None = setting(None, "evaluations with no new best, after which the run ends")
    save_every: SaveInterval = setting(
        None, "steps between checkpoints, epoch, or a time such as 90s; 10m by default"
    )
    keep: Count = setting(2, "how many checkpoints are kept")
    deterministic: bool = setting(False, "on a GPU, use only kernels that repeat their results")
    profile_steps: Annotated[tuple[Count, ...], BeforeValidator(_step_numbers, _Steps)] = setting(
        (), "steps to trace with the profiler, as in 3,5 or 3-5"
    )

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        if self.warmup >= 1 and self.warmup % 1:
            raise ValueError("warmup should be a whole number of steps, or a fraction below 1")
        return self


class DpoConfig(Section):
    beta: float = setting(0.1, "higher stays closer to the reference", gt=0)
    loss: Literal["sigmoid", "robust", "hinge", "ipo", "apo_zero", "apo_down"] = setting(
        "sigmoid", "the preference loss"
    )
    label_smoothing: float = setting(
        0.0, "the share of flipped pairs that robust allows for", ge=0, lt=0.5
    )
    reference_free: bool = setting(False, "compare with no reference model")
    max_prompt_length: Count | None = setting(None, "tokens kept of a prompt, from its end")
    max_completion_length: Count | None = setting(
        None, "tokens kept of each answer, from its start"
    )


class MeshConfig(Section):
    dp: Count | None = setting(None, "copies of the model, each with its own rows")
    fsdp: Count | None = setting(None, "devices that split the weights, each with its own rows")
    tp: Count | None = setting(None, "devices that split each matrix product")
    pp: Count | None = setting(None, "stages that split the layers, on torch")


class WandbConfig(Section):
    project: Text | None = setting(None, "WANDB_PROJECT or remotetune by default")


class MlflowConfig(Section):
    tracking_uri: Text | None = setting(None, "MLFLOW_TRACKING_URI by default")
    experiment: Text | None = setting(None, "MLFLOW_EXPERIMENT_NAME or remotetune by default")
    system_metrics: bool = setting(True, "log each host's load and memory")
    register_as: Text | None = setting(None, "register the result as a version of this model")

    @pydantic.model_validator(mode="after")
    def _holds_no_password(self) -> Self:
        if urlsplit(self.tracking_uri or "").password:
            raise ValueError(
                "tracking_uri holds a password, and settings are stored. "
                "Put it in MLFLOW_TRACKING_URI"
            )
        return self
