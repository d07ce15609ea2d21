"""The building blocks, for a trainer of your own: Tunix's `PeftTrainer`, or one of TRL's."""

import os
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from remotetune.env_vars import rank_and_world_size
from remotetune.errors import ConfigError, ModelError
from remotetune.recipes import engines
from remotetune.recipes.api.inference import Location, Section
from remotetune.recipes.config.tuning_config import (
    TASK_SECTIONS,
    EngineChoice,
    EngineName,
    TuningConfig,
)
from remotetune.recipes.engines.base import DeviceMemory
from remotetune.recipes.files import atomic
from remotetune.recipes.files.temporary import TempFolders
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.lora_targets import LoraTargets
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.notes import Notes
from remotetune.recipes.planning.inputs import find_adapter

# Where each model of `load_model` and `apply_lora` came from.
_origins: weakref.WeakKeyDictionary[Any, Model] = weakref.WeakKeyDictionary()
# An adapted model keeps its parent's files, since `save_adapter` reads the tokenizer from them.
_scratches: weakref.WeakKeyDictionary[Any, TempFolders] = weakref.WeakKeyDictionary()
# It also keeps its parent's notes, which say how it is prompted.
_notes: weakref.WeakKeyDictionary[Any, Notes] = weakref.WeakKeyDictionary()


def build_mesh(
    *,
    dp: int | None = None,
    fsdp: int | None = None,
    tp: int | None = None,
    engine: EngineChoice = "auto",
) -> Any:
    """A mesh with the axes dp, fsdp and tp. Devices that are left over go to fsdp, or else to dp.

    This is a `jax.sharding.Mesh` of the job's devices, or a torch `DeviceMesh` of its processes.
    `auto` is JAX if that is installed. Call it where the devices are.
    """
    config = TuningConfig(mesh={"dp": dp, "fsdp": fsdp, "tp": tp}, engine=engine)
    name = "jax" if engine == "auto" and engines.is_installed("jax") else engine
    return engines.blocks(engines.choose(name)).build_mesh(config.mesh)


def load_model(model: Section, *, engine: EngineChoice = "auto", mesh: Any = None) -> Any:
    """A Flax NNX module with the call of Tunix's models, or a transformers model.

    `model` is a name or that section of the settings, so it may be quantized. A JAX `mesh`
    chooses that engine, and the weights load straight into their shards.
    """
    config = TuningConfig(model=model, engine=engine)
    if config.model.adapter:
        raise ConfigError("load_model() takes no adapter.\n  Pass it to apply_lora(adapter=...).")
    name = engines.choose(_engine_of(mesh) if mesh is not None and engine == "auto" else engine)
    if mesh is not None and (name, _engine_of(mesh)) != ("jax", "jax"):
        raise ConfigError(
            "load_model() shards over a JAX mesh, on the JAX engine.\n"
            "  On torch, give the mesh to fully_shard() after apply_lora()."
        )
    origin = Model.open(config.model)
    if name == "torch":  # PEFT's own layers cannot adapt quantized experts.
        origin = replace(origin, quantizes_experts=False)
    engines.check_supports(name, origin, config)
    loaded = engines.blocks(name).load_model(origin, mesh)
    _origins[loaded] = origin
    return loaded


def load_tokenizer(model: Section) -> Any:
    """The tokenizer of a run: with any added tokens, a chat template and a pad token."""
    engines.choose("auto")
    return _ready_tokenizer(Model.open(TuningConfig(model=model).model))


def apply_lora(
    model: Any,
    *,
    rank: int = 16,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: str | Sequence[str] = "all-linear",
    seed: int = 0,
    adapter: Location | None = None,
) -> Any:
    """Add a LoRA adapter to a model. Returns a module from Qwix on JAX, or a `PeftModel`.

    Args:
        model: What `load_model` returned.
        rank: The adapter's rank, 1 or more.
        alpha: Its scale. The default is twice the rank.
        dropout: Dropout on its input, on torch only.
        targets: `all-linear`, or Hugging Face module names.
        seed: With the same seed, the adapter starts as that of a run on either engine.
        adapter: An adapter to continue from. It sets the rank, alpha and targets.
    """
    lora = {"rank": rank, "alpha": alpha, "dropout": dropout, "targets": targets}
    config = TuningConfig(lora=lora, seed=seed)
    if not config.lora.rank:
        raise ConfigError("rank is 0.\n  To train every weight, give the trainer the model itself.")
    scratch = TempFolders()
    source = find_adapter(adapter, scratch) if adapter else None
    parent = Adapter.load(source) if source else None

    def make(modules: LoraTargets) -> Adapter:
        return parent.fitted_to(modules) if parent else Adapter.new(config.lora, modules, seed)

    origin = _origin(model)
    if parent:
        parent.notes.check_base(origin.settings, origin.base, origin.repository)
    adapted = engines.blocks(_engine_of(model)).apply_lora(model, origin, make, config.lora.dropout)
    # An adapter goes on with its own tokens and template, unless the settings name others.
    keeps_own = source and not origin.settings.add_tokens
    # Marked as named, or the adapter's base would take its place.
    named = origin.settings.model_copy(update={"name": origin.settings.name, "check_base": False})
    own = Model.open(named, source) if keeps_own else origin
    _origins[adapted] = replace(own, quantizes_experts=origin.quantizes_experts)
    _scratches[adapted] = scratch
    _notes[adapted] = parent.notes.to_continue(inherits=True) if parent else Notes()
    return adapted


def save_adapter(model: Any, output: Location, *, overwrite: bool = False) -> Path:
    """Write what `apply_lora` added as a PEFT adapter with its tokenizer, and return the folder.

    With several processes, each has to call this, and the first writes.

    Raises:
        ModelError: `model` is not what `apply_lora` returned.
        OutputError: `output` is not empty, and `overwrite` is false or it holds no earlier model.
    """
    origin = _origin(model)
    save = engines.blocks(_engine_of(model)).save_adapter
    if rank_and_world_size()[0]:
        with tempfile.TemporaryDirectory() as scratch:
            save(model, origin, Path(scratch))  # This may gather the shards of all.
        return Path(os.path.expanduser(output)).resolve()
    inputs = [origin.repository.name]
    with atomic.writing(output, overwrite=overwrite, inputs=inputs) as (partial, final):
        save(model, origin, partial)
        own = dict.fromkeys(["task", *TASK_SECTIONS]) | {"has_reference": False, **origin.notes}
        _notes[model].model_copy(update=own).write(partial)
        _ready_tokenizer(origin).save_pretrained(partial)
    return final


def memory_usage(*, engine: EngineChoice = "auto") -> list[DeviceMemory]:
    """The memory of each of this host's devices. `auto` is the engine that is in use."""
    name = TuningConfig(engine=engine).engine
    if name == "auto" and (used := engines.last_used()):
        name = used
    return engines.blocks(engines.choose(name)).memory_usage()


def _engine_of(value: object) -> EngineName:
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return "torch" if "torch" in packages else "jax"


def _origin(model: Any) -> Model:
    try:
        return _origins[model]
    except (KeyError, TypeError):
        raise ModelError(
            f"This {type(model).__name__} is not from load_model() or apply_lora().\n"
            "  Pass the object that they returned. A trainer updates it in place."
        ) from None


def _ready_tokenizer(model: Model) -> Any:
    model.ensure_padding()
    return model.load_encoder(2).tokenizer
