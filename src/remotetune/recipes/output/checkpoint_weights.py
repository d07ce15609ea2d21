"""Makes of a checkpoint what its run would have left at that step: an adapter, or a whole model."""

import json
import shutil
from pathlib import Path

from remotetune.errors import ModelError
from remotetune.recipes.config.sections import ModelConfig
from remotetune.recipes.files import archive
from remotetune.recipes.files.hub import Repository
from remotetune.recipes.models import export, lora, tensors
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.notes import FILE, Notes, notes_of_run
from remotetune.recipes.models.sharded_weights import Shards
from remotetune.recipes.models.template_files import TOKENIZER_CONFIG
from remotetune.recipes.output import checkpoint
from remotetune.recipes.output.directory import CONFIG
from remotetune.recipes.output.result import ADAPTER


def is_checkpoint(path: Path) -> bool:
    return all((path / name).is_file() for name in (checkpoint.STATE, checkpoint.WEIGHTS))


def unpack_checkpoint(path: Path, folder: Path) -> Path:
    """Into `folder`, which is returned."""
    weights = tensors.read(checkpoint.verified_weights(path))
    if (path / checkpoint.CONTEXT).is_file():
        archive.unpack(path / checkpoint.CONTEXT, folder)
    elif not _take_from_run(path.resolve().parent.parent, folder):
        raise ModelError(
            f"The checkpoint {path} has no {checkpoint.CONTEXT}, which says how it was trained.\n"
            "  Make its run's call again. The checkpoints that it saves from there on have one."
        )
    if (folder / lora.CONFIG_FILE).is_file():
        lora.write_weights(weights, folder)
    else:
        _write_model(weights, folder)
    return folder


def _take_from_run(output: Path, folder: Path) -> bool:
    """A checkpoint of 0.1.0 has no context. Says whether its run's output makes up for that."""
    if (output / ADAPTER / FILE).is_file():
        shutil.copytree(output / ADAPTER, folder, dirs_exist_ok=True)
        Notes.of_adapter(str(output / ADAPTER)).write(folder)
        return True
    if not (known := notes_of_run(output)):
        return False
    run = json.loads((output / CONFIG).read_bytes())
    has_own_tokenizer = any(run["model"][key] for key in ("tokenizer", "add_tokens", "adapter"))
    # Nothing there has a classifier's labels, or the tokenizer as the run had it.
    if known["task"] == "classify" or has_own_tokenizer:
        return False
    Notes(**known).write(folder)
    if rank := run["lora"]["rank"]:
        base = {"base_model_name_or_path": known["base_model"], "revision": known["base_revision"]}
        peft = {"peft_type": "LORA", "r": rank, "lora_alpha": run["lora"]["alpha"], **base}
        (folder / lora.CONFIG_FILE).write_text(json.dumps(peft))
    return True


def _write_model(weights: tensors.Tensors, folder: Path) -> None:
    """The base has what was not trained, such as an image encoder."""
    notes = Notes.read(Repository(str(folder), None), is_adapter=False)
    tokenizer = str(folder) if (folder / TOKENIZER_CONFIG).exists() else None
    settings = ModelConfig(
        name=str(notes.base_model), revision=notes.base_revision, tokenizer=tokenizer
    )
    model = Model.open(settings, notes=notes)
    shards = Shards(model.repository)
    if not model.family.linears and not notes.labels and not all(map(shards.key, weights)):
        raise ModelError(
            f"transformers loads {settings.name} under other names than its files have, so this "
            "checkpoint cannot be made into a model.\n  Let its run finish, and use its model/."
        )
    export.write_model(model, export.replacements(weights), notes.labels, "float32", folder)
    model.tokenizer.save_pretrained(folder)
