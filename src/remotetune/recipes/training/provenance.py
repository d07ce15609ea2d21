"""Says where an adapter came from: its run's config.json, and its own notes."""

import contextlib
import platform
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

from remotetune import urls
from remotetune.recipes.config.tuning_config import TASK_SECTIONS
from remotetune.recipes.distributed.hardware import DeviceSpec
from remotetune.recipes.engines.base import Engine
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.models.notes import FORMER_MAX_LENGTH, Notes
from remotetune.recipes.output.directory import FORMAT_VERSION
from remotetune.recipes.output.run_identity import is_legacy
from remotetune.recipes.planning.layout import hardware_record
from remotetune.recipes.planning.run_spec import RunSpec
from remotetune.recipes.tasks import task_class
from remotetune.version import __version__

_PACKAGES = {
    "torch": ("torch", "transformers", "peft", "bitsandbytes", "numpy"),
    "jax": ("jax", "flax", "optax", "qwix", "google-tunix", "transformers", "numpy"),
}


def stored_config(
    run: RunSpec,
    engine: Engine,
    microbatcher: Microbatcher,
    device: DeviceSpec,
    steps: int,
    eval_steps: Sequence[int],
) -> dict[str, Any]:
    """The settings, with what the run made of those that were left open."""
    # This file is for sharing, and an environment variable or an index's URL may be private.
    settings = run.config.model_dump(mode="json", exclude={"env", "requirements"})
    settings["engine"] = run.engine
    settings["model"] |= {"dtype": engine.dtype, "revision": run.model.base.revision}
    settings["data"]["packing"] = microbatcher.packing
    if engine.initial:
        settings["lora"] |= {"rank": engine.initial.rank, "alpha": engine.initial.alpha}
    settings["train"] |= {
        "steps": steps,
        "epochs": None,
        "micro_batch_tokens": microbatcher.budget.micro_batch_tokens,
        "gradient_checkpointing": microbatcher.budget.is_checkpointing,
    }
    locations = [(settings, "output"), (settings["model"], "adapter"), (settings["data"], "eval")]
    locations += [(source, "path") for source in (settings["data"], *settings["data"]["mix"])]
    for section, key in locations:
        if "://" in str(section[key]):
            section[key] = urls.redacted(section[key])
    versions = {"python": platform.python_version(), "remotetune": __version__}
    for package in _PACKAGES[run.engine]:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "format_version": FORMAT_VERSION,
        **settings,
        "versions": versions,
        "identity": run.identity,
        "hardware": hardware_record(device) | {"mesh": engine.mesh._asdict()},
        "held_out_rows": run.held_out_rows,
        "eval_steps": list(eval_steps),
        "data_rows": len(run.train_rows.whole),
        "template_date": run.model.template_date,
        "quantizes_experts": run.model.quantizes_experts,
        "trained_tokens": list(engine.initial.tokens) if engine.initial else [],
    }


def notes(run: RunSpec, of_task: Mapping[str, Any]) -> Notes:
    """To be taken as the run starts, since the base's files may change while it trains."""
    config = run.config
    own: dict[str, Any] = {
        "task": config.task,
        "labels": run.labels,
        "template": config.data.template,
        "template_date": run.model.template_date,
        "answer_marker": config.data.answer_marker,
        "max_length": config.data.max_length,
        **{name: getattr(config, name) for name in TASK_SECTIONS if name == config.task},
        "has_reference": bool(run.parent) and task_class(config.task).uses_reference(config),
    }
    if run.begun:  # A resume has resolved it, and `auto` is to stay open for other hardware.
        own["dtype"] = (identity := run.begun["identity"])["model.dtype"]
        had_default = identity["data.max_length"] == FORMER_MAX_LENGTH
        own["max_length_was_default"] = is_legacy(identity) and had_default
    return Notes(**run.model.notes | own | dict(of_task))
