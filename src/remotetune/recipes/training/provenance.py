"""Says where an adapter came from: config.json for programs, and a model card for people."""

import contextlib
import os
import platform
from importlib import metadata
from typing import Any

import yaml

from remotetune.recipes.run import Run
from remotetune.recipes.training.output import FORMAT_VERSION
from remotetune.version import __version__

_PACKAGES = {
    "torch": ("torch", "transformers", "peft", "bitsandbytes", "numpy"),
    "jax": ("jax", "flax", "optax", "qwix", "google-tunix", "transformers", "numpy"),
}


def stored_config(run: Run, resolved: dict[str, Any]) -> dict[str, Any]:
    """`resolved` holds, by dotted name, what the run made of settings that were left open."""
    # This file is meant to be shared, and a variable or an index's URL may be private.
    settings = run.config.model_dump(mode="json", exclude={"env", "requirements"})
    for name, value in resolved.items():
        section, _, key = name.rpartition(".")
        (settings[section] if section else settings)[key] = value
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
    base = run.model.base.name
    header: dict[str, Any] = {
        "library_name": "peft",
        "pipeline_tag": "text-generation",
        "tags": ["lora", "remotetune"],
    }
    if not os.path.isabs(base):  # The hub rejects a card whose base model is a folder.
        header["base_model"] = base
    quantize = run.config.model.quantize
    facts = {
        "Data": f"`{run.sources.data.name}`, {summary['train_rows']:,} rows",
        "Steps": f"{summary['steps']:,}, of {run.config.train.batch_size} rows each",
        "Engine": run.engine + ("" if quantize == "none" else f", on {quantize} weights"),
    }
    if summary["eval_loss"] is not None and summary["eval_loss_before"] is not None:
        facts["Eval loss"] = (
            f"{summary['eval_loss_before']:.4f} before, {summary['eval_loss']:.4f} after"
        )
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# LoRA adapter for {os.path.basename(base)}\n\n"
        "Tuned with remotetune. The base model's licence applies.\n\n"
        + "".join(f"- {name}: {value}\n" for name, value in facts.items())
        + "\n```python\nfrom peft import AutoPeftModelForCausalLM\n\n"
        'model = AutoPeftModelForCausalLM.from_pretrained("path/to/adapter")\n```\n'
    )
