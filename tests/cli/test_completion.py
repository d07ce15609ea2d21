"""What helps to write a command or a file of settings: help, completion and the schema."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from remotetune import errors, remote
from remotetune.recipes.config import json_schema
from remotetune.recipes.config.loading import resolve
from tests import programs
from tests.pages import ROOT


@pytest.mark.parametrize("command", ["", "tune", "plan", "sample", "compare"])
def test_help_imports_no_library(command):
    """That is what keeps it quick."""
    program = f"""
import atexit, sys
old = set(sys.modules)
atexit.register(lambda: print(*set(sys.modules) - old))
from remotetune.cli import main
main("{command} --help".split())
"""
    usage, *_, loaded = programs.python("-c", program).splitlines()
    assert usage.startswith(f"usage: remotetune {command}")
    packages = {name.partition(".")[0] for name in loaded.split()}
    assert packages - sys.stdlib_module_names == {"remotetune"}


def completed(line):
    """What bash offers for the line's last word."""
    script = """
        eval "$(remotetune completion bash)"
        COMP_LINE=$1 COMP_POINT=${#1}
        $(complete -p remotetune | sed -E 's/.*-F (\\S+).*/\\1/') remotetune
        echo "${COMPREPLY[@]}"
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    words = ["bash", "-c", script, "bash", f"remotetune {line}"]
    return subprocess.check_output(words, env=os.environ | {"PATH": path}, text=True).split()


def test_bash_completes_commands_settings_their_choices_and_jobs():
    job = remote(print).submit()
    assert completed("comp") == ["compare", "completion"]
    assert completed("tune --train.ste") == ["--train.steps"]
    assert completed("plan --model.quantize ") == ["none", "nf4", "int8"]
    assert "h100" in completed("run --accelerator h1")
    assert completed("logs 2") == [job.id]


def test_the_stored_schema_is_current_and_valid():
    printed = programs.command("schema").stdout
    assert printed == json_schema.generate(), "Run: python -m remotetune.recipes.config.json_schema"
    jsonschema.Draft7Validator.check_schema(json.loads(printed))


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        *((path.read_text(), True) for path in sorted(ROOT.glob("recipes/*.yaml"))),
        ((ROOT / "tests/fixtures/output-1/config.json").read_text(), True),
        ("$schema: remotetune.schema.json\nmodel: a/b\ndata: rows.csv\nlora:", True),
        ("format_version: 1\ndata: {eval: 0.1}\nrequirements: [numpy]\nenv: {A: b}", True),
        ("lora: {targets: 'q_proj,v_proj'}\ntrack: wandb", True),
        ("train: {stpes: 3}", False),
        ("train: {steps: 0}", False),
        ("model: {quantize: nf3}", False),
        ("lora: 8", False),
        ("format_version: 2", False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_schema_takes_the_files_that_a_run_takes(text, is_valid):
    validator = jsonschema.Draft7Validator(json.loads(json_schema.FILE.read_text()))
    faults = [error.message for error in validator.iter_errors(yaml.safe_load(text))]
    assert (not faults) == is_valid, faults
    Path("run.yaml").write_text(text)
    if is_valid:
        resolve("run.yaml", {})
    else:
        with pytest.raises(errors.ConfigError):
            resolve("run.yaml", {})
