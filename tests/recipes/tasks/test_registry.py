"""A task is added by new files, with only its name and its section put into existing ones."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from remotetune.installation import PACKAGE
from tests import oracles, tiny

FILES = {
    "config/rated.py": """
from remotetune.recipes.config.sections import Section, setting


class RatedConfig(Section):
    penalty: float = setting(0.1, "the weight of a bad answer", ge=0)
""",
    "data/schemas/tasks/rated.py": """
import dataclasses

from remotetune.recipes.data.schemas.columns import TaskSchema


class Schema(TaskSchema):
    shapes = (("prompt", "completion", "label"),)
    advice = "prompt, completion and label"

    def row(self, cells):
        return dataclasses.replace(cells.answered("completion"), label=cells.text("label"))
""",
    "tasks/rated.py": """
import numpy as np

from remotetune.recipes.engines.base import Loss
from remotetune.recipes.tasks.base import weighted_nll
from remotetune.recipes.tasks.sft import Sft


class Rated(Sft):
    learning_rate_divisor = 4

    def accumulate(self, engine, microbatcher, step, scale):
        rows, bad = self.training.rows.subset(step.rows), -self.config.rated.penalty
        weights = np.float32([[1 if row.label == "good" else bad] for row in rows]) / len(rows)
        logprobs = microbatcher.backward(engine, step, Loss(weighted_nll, scale * weights))
        return {"loss": float(weighted_nll(np, logprobs, weights))}
""",
}
EDITS = [
    ("config/sections.py", "]\nTASKS", ', "rated"]\nTASKS'),
    (
        "config/tuning_config.py",
        "\nSHORTHANDS = ",
        "\nfrom remotetune.recipes.config.rated import RatedConfig\nSHORTHANDS = ",
    ),
    ("config/tuning_config.py", "    dpo: ", "    rated: RatedConfig = RatedConfig()\n    dpo: "),
]
SCRIPT = """
import json, sys
from remotetune import recipes
from remotetune.recipes.api.tune import tune

settings = json.loads(sys.argv[1])
first = tune("rated", None, settings | {"output": "first", "rated": {"penalty": 0.5}})
parent = {"adapter": str(first.adapter)}
tune("rated", None, settings | {"output": "second", "model": parent})
print(json.dumps(recipes.evaluate({}, settings["data"]["path"], engine="torch", **parent)))
"""
ROWS = [row | {"label": ("good", "bad")[n % 2]} for n, row in enumerate(tiny.ORDERS[:4])]


def read(path):
    return json.loads(Path(path).read_text())


def test_a_task_in_new_files_trains_is_remembered_and_is_evaluated(checkpoint):
    package = Path(shutil.copytree(PACKAGE, "copy/remotetune")) / "recipes"
    for name, text in FILES.items():
        (package / name).write_text(text)
    for name, old, new in EDITS:
        (package / name).write_text((package / name).read_text().replace(old, new))
    folder = checkpoint("llama")
    settings = {
        "model": {"name": str(folder), "dtype": "float32"},
        "data": {"path": str(tiny.write_rows("rows.jsonl", ROWS)), "eval": 0},
        "train": {"steps": 1, "batch_size": len(ROWS)},
        "engine": "torch",
        "samples": [],
    }
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, json.dumps(settings)],
        env=os.environ | {"PYTHONPATH": os.path.abspath("copy")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr

    model, tokenizer = oracles.load(folder), oracles.tokenizer_of(folder)
    expected = 0
    for row in ROWS:
        tokens = len(tokenizer.encode(row["completion"], add_special_tokens=False)) + 1
        weight = 1 if row["label"] == "good" else -0.5
        expected += weight * tokens * oracles.loss(model, tokenizer, [row]).item() / len(ROWS)
    assert read("first/summary.json")["train_loss"] == pytest.approx(expected, rel=1e-4)
    assert read("first/config.json")["identity"]["rated.penalty"] == 0.5
    assert read("first/config.json")["train"]["learning_rate"] == 1e-3 / 4
    assert read("first/adapter/remotetune.json")["rated"] == {"penalty": 0.5}
    assert read("second/config.json")["rated"] == {"penalty": 0.5}
    # sft would take this label for a verdict, and leave the bad answers out.
    assert json.loads(done.stdout.splitlines()[-1])["eval_rows"] == len(ROWS)
