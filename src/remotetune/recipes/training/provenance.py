"""Says where an adapter came from: config.json for programs, and a model card for people."""

import contextlib
import os
import platform
from importlib import metadata
from typing import Any

import yaml

from remotetune import urls
from remotetune.recipes.reporting import figures
from remotetune.recipes.run import Run
from remotetune.recipes.training.loop import Loop
from remotetune.recipes.training.output import FORMAT_VERSION
from remotetune.version import __version__

_PACKAGES = {
    "torch": ("torch", "transformers", "peft", "bitsandbytes", "numpy"),
    "jax": ("jax", "flax", "optax", "qwix", "google-tunix", "transformers", "numpy"),
}


def stored_config(run: Run, loop: Loop) -> dict[str, Any]:
    """The settings, with what the run made of those that were left open."""
    # This file is meant to be shared, and a variable or an index's URL may be private.
    settings = run.config.model_dump(mode="json", exclude={"env", "requirements"})
    engine, layout = loop.engine, loop.layout
    settings["engine"] = run.engine
    settings["model"] |= {"dtype": engine.dtype, "revision": run.model.base.revision}
    settings["data"] |= {"max_length": loop.task.max_length, "packing": layout.packing}
    if engine.initial:
        settings["lora"] |= {"rank": engine.initial.rank, "alpha": engine.initial.alpha}
    settings["train"] |= {
        "steps": loop.schedule.steps,
        "epochs": None,
        "micro_batch_tokens": layout.bin_tokens,
    }
    for section, key in (("data", "path"), ("data", "eval"), ("model", "adapter")):
        if "://" in str(settings[section][key]):
            settings[section][key] = urls.shown(settings[section][key])
    if "://" in str(settings["output"]):
        settings["output"] = urls.shown(settings["output"])
    versions = {"python": platform.python_version(), "remotetune": __version__}
    for package in _PACKAGES[run.engine]:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "format_version": FORMAT_VERSION,
        **settings,
        "versions": versions,
        "identity": run.identity,
        "held_out_rows": run.held_out_rows,
    }


def model_card(run: Run, summary: dict[str, Any]) -> str:
    base, config = run.model.base.name, run.config
    is_adapter = config.lora.rank > 0
    header: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if run.labels else "text-generation",
        "tags": [*["lora"] * is_adapter, config.task, "remotetune"],
    }
    if not os.path.isabs(base):  # The hub rejects a card whose base model is a folder.
        header["base_model"] = base
    quantize = run.config.model.quantize
    facts = {
        "Data": f"`{run.train_rows.facts.name}`, {summary['train_rows']:,} rows",
        "Steps": f"{summary['steps']:,}, of {run.config.train.batch_size} rows each",
        "Engine": run.engine + ("" if quantize == "none" else f", on {quantize} weights"),
    }
    facts.update(figures.evaluation(summary))
    title = "LoRA adapter for" if is_adapter else "Tuned from"
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {title} {os.path.basename(base)}\n\n"
        "Tuned with remotetune. The base model's licence applies.\n\n"
        + "".join(f"- {name}: {value}\n" for name, value in facts.items())
        + f"\n```python\n{_loading_code(run, is_adapter)}\n```\n"
    )


def _loading_code(run: Run, is_adapter: bool) -> str:
    kind = "SequenceClassification" if run.labels else "CausalLM"
    package, name = (
        ("peft", f"AutoPeftModelFor{kind}")
        if is_adapter
        else ("transformers", f"AutoModelFor{kind}")
    )
    arguments, padding = '"path/to/this/folder"', ""
    if run.labels and is_adapter:
        arguments = f"\n    {arguments},\n    id2label={dict(enumerate(run.labels))!r},\n"
        pad = run.model.tokenizer.pad_token_id
        padding = f"\nmodel.config.get_text_config().pad_token_id = {pad}"
    return f"from {package} import {name}\n\nmodel = {name}.from_pretrained({arguments}){padding}"
