"""`TuningConfig`: every setting of a run, with its default and its limits."""

import contextlib
import os
from typing import Annotated, Any, Literal, Self, get_args

import pydantic
from pydantic import BeforeValidator, Field

from remotetune.errors import ConfigError, suggestion

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The key that a bare value stands for: `model="gpt2"` is `model={"name": "gpt2"}`.
SHORTHANDS = {"model": "name", "data": "path"}

EngineName = Literal["jax", "torch"]
Packing = Literal["tree", "concat", "none"]
Role = Literal[
    "messages", "prompt", "completion", "instruction", "input", "output", "text", "system"
]


def written_out(name: str, value: object) -> object:
    """A setting's value, with a shorthand replaced by the section that it stands for."""
    is_shorthand = name in SHORTHANDS and isinstance(value, str | os.PathLike)
    return {SHORTHANDS[name]: value} if is_shorthand else value


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _number_or_path(value: object) -> object:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value)
    return _path_as_text(value)


def _names(value: object) -> object:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


Location = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
Count = Annotated[int, Field(ge=1)]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelConfig(_Section):
    name: Location = Field(default=DEFAULT_MODEL, description="a Hugging Face name or a folder")
    revision: str | None = Field(default=None, description="a branch, tag or commit")
    tokenizer: Location | None = Field(
        default=None, description="another name or folder for the tokenizer"
    )
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        default="auto", description="auto is bfloat16 on accelerators that have it, else float32"
    )
    quantize: Literal["none", "nf4", "int8"] = Field(
        default="none", description="how to store the frozen weights"
    )
    adapter: Location | None = Field(default=None, description="a PEFT adapter to continue from")
    trust_remote_code: bool = Field(default=False, description="run the model's own Python code")


class DataConfig(_Section):
    path: Location | None = Field(
        default=None, description="a JSON, JSON Lines or CSV file; none is the built-in example"
    )
    eval: Annotated[float | str | None, BeforeValidator(_number_or_path)] = Field(
        default=None,
        description="a file, or a fraction to hold out; by default a tenth, up to 100 rows",
    )
    columns: dict[Role, str] = Field(
        default={}, description="role to column, as in data.columns.prompt"
    )
    system: str | None = Field(default=None, description="the system prompt of rows that have none")
    max_length: int = Field(default=2048, ge=2, description="tokens kept of each row")
    shuffle: bool = Field(default=True, description="draw a new row order for each epoch")
    packing: Packing = Field(default="tree", description="how the rows of a step are laid out")

    @pydantic.field_validator("eval")
    @classmethod
    def _is_fraction(cls, value: float | str | None) -> float | str | None:
        if isinstance(value, float) and not 0 <= value < 1:
            raise ValueError("should be a file, or a fraction from 0 to below 1")
        return value


class LoraConfig(_Section):
    rank: Count = Field(default=16, description="the adapter's rank")
    alpha: float | None = Field(
        default=None, gt=0, description="the adapter's scale; twice the rank by default"
    )
    dropout: float = Field(default=0.0, ge=0, lt=1, description="dropout on the adapter's input")
    targets: Names = Field(
        default=("all-linear",),
        min_length=1,
        description="all-linear, or Hugging Face module names",
    )

    @property
    def resolved_alpha(self) -> float:
        return self.alpha or 2 * self.rank


class TrainConfig(_Section):
    steps: Count | None = Field(default=None, description="optimizer steps, instead of epochs")
    epochs: float | None = Field(
        default=None, gt=0, description="passes over the rows; one by default"
    )
    batch_size: Count = Field(default=8, description="rows per optimizer step")
    micro_batch_tokens: Count | None = Field(
        default=None,
        description="tokens per forward pass; 512 on a CPU and 2048 elsewhere by default",
    )
    learning_rate: float | None = Field(
        default=None,
        ge=0,
        description="the peak rate; by default from 1e-3 for narrow models to 1e-4 for wide ones",
    )
    schedule: Literal["cosine", "linear", "constant", "step"] = Field(
        default="cosine", description="how the rate falls after the warm-up"
    )
    warmup: float = Field(default=0.05, ge=0, description="steps, or below 1 a fraction of the run")
    decay_every: Count | None = Field(
        default=None, description="steps between the step schedule's drops; an epoch by default"
    )
    decay_factor: float = Field(default=0.85, gt=0, le=1, description="the size of those drops")
    weight_decay: float = Field(default=0.0, ge=0, description="decoupled weight decay")
    max_grad_norm: float | None = Field(
        default=1.0, ge=0, description="the gradient is clipped to this; 0 for no clipping"
    )
    optimizer: Literal["adamw"] = Field(default="adamw", description="the optimizer")
    gradient_checkpointing: bool = Field(
        default=False, description="recompute each layer to save memory"
    )
    eval_every: int | None = Field(
        default=None, ge=0, description="steps between evaluations, besides the first and last"
    )

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        if self.warmup >= 1 and self.warmup % 1:
            raise ValueError("warmup should be a whole number of steps, or a fraction below 1")
        return self


class Placement(_Section):
    """The options of `@remote`. `run_tuning` uses them; recipes run where they are called."""

    accelerator: str = Field(default="auto", description="a name from `remotetune accelerators`")
    target: str | None = Field(
        default=None, description="local, simulate, or an ssh://, ray://, slurm:// or gke:// URL"
    )
    hosts: Count | None = Field(default=None, description="hosts that run the job together")
    capture_env_vars: Names = Field(default=(), description="names or PREFIX_* patterns to pass on")
    env: dict[str, Annotated[str, Field(coerce_numbers_to_str=True)]] = Field(
        default={}, description="literal variables, as in env.NAME"
    )
    requirements: Annotated[tuple[str, ...] | str | None, BeforeValidator(_path_as_text)] = Field(
        default=None, description="packages beside the engine's: a list or a file"
    )
    retries: int = Field(default=0, ge=0, description="new attempts after a lost host")
    timeout: float | None = Field(
        default=None, gt=0, description="seconds for which the job may run"
    )
    spot: bool = Field(default=False, description="ask for preemptible capacity")


class TuningConfig(Placement):
    """The settings of a tuning run. Sections may be given as dictionaries."""

    task: Literal["sft"] = Field(default="sft", description="what to train")
    engine: Literal["auto", "jax", "torch"] = Field(
        default="auto", description="auto is JAX on TPUs, else torch if installed"
    )
    output: Location | None = Field(
        default=None, description="a folder; by default a new one under outputs/"
    )
    seed: int = Field(
        default=0,
        ge=0,
        lt=2**31,
        description="decides row order, held-out rows and the initial adapter",
    )
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    lora: LoraConfig = LoraConfig()
    train: TrainConfig = TrainConfig()
    samples: tuple[str, ...] | None = Field(
        default=None,
        description="prompts to answer before and after; three eval rows by default, [] for none",
    )
    sample_tokens: Count = Field(default=64, description="the longest answer to a sample")

    def __init__(self, /, **settings: Any) -> None:
        settings = {name: written_out(name, value) for name, value in settings.items()}
        if isinstance(settings.get("samples"), str):
            settings["samples"] = [settings["samples"]]
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            problems = dict.fromkeys(_explain(problem) for problem in error.errors())
            raise ConfigError("\n".join(problems)) from None


def setting_fields() -> dict[str, pydantic.fields.FieldInfo]:
    """Every setting by its dotted name."""
    fields: dict[str, pydantic.fields.FieldInfo] = {}
    for name, field in TuningConfig.model_fields.items():
        if isinstance(field.default, _Section):
            inner = type(field.default).model_fields
            fields |= {f"{name}.{key}": value for key, value in inner.items()}
        else:
            fields[name] = field
    return fields


def _explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return _unknown(key)
    if key.startswith("data.columns.") and key.endswith("[key]"):
        return (
            f"data.columns has no role {problem['input']!r}.\n"
            f"  It maps a role to your column's name. The roles: {', '.join(get_args(Role))}"
        )
    if problem["type"] == "model_type" and key in TuningConfig.model_fields:
        keys = [name for name in setting_fields() if name.startswith(f"{key}.")]
        return f"{key} is a section, not {problem['input']!r}.\n  Its keys: {', '.join(keys)}"
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    # A section's whole input would be noise, and a variable's value may be a secret.
    hidden = isinstance(problem["input"], dict) or key.startswith(("env", "capture_env_vars"))
    return f"{key}: {message}{'' if hidden else ', not ' + repr(problem['input'])}."


def _unknown(key: str) -> str:
    known = [*setting_fields(), *TuningConfig.model_fields]
    section, _, leaf = key.rpartition(".")
    if key in known:
        return f"{key!r} goes inside its section: {section}={{{leaf!r}: ...}}"
    elsewhere = [name for name in known if name.rpartition(".")[2] == leaf]
    hint = f" Did you mean {elsewhere[0]!r}?" if elsewhere else suggestion(key, known)
    siblings = dict.fromkeys(
        name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == section
    )
    listing = f"{section or 'The top level'} has: {', '.join(siblings)}"
    return f"There is no setting {key!r}.{hint}\n  {listing}"
