import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def root():
    return Path(os.environ["CLUSTER_ROOT"])


@pytest.fixture(scope="session")
def hosts(root):
    """Each host's address, namespace, link and home, and `run` for a command over SSH."""

    def describe(name, facts):
        def run(command):
            return subprocess.check_output(["ssh", name, command], text=True).strip()

        return SimpleNamespace(**facts | {"home": Path(facts["home"])}, run=run)

    listed = json.loads((root / "hosts.json").read_text())
    return {name: describe(name, facts) for name, facts in listed.items()}
