"""`make bench-gpu`, rehearsed with a tiny model on whatever device is here."""

import os
from pathlib import Path

import pytest

from tests import programs


@pytest.mark.thorough
def test_every_trainer_of_the_race_reaches_the_same_loss_with_no_network():
    script = Path(__file__).parents[3] / "benchmarks" / "gpu.py"
    variables = {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty", "UNSLOTH_PYTHON": "absent"}
    printed = programs.python(script, "--rehearse", env=os.environ | variables)
    rows = [line.strip("| ").split(" | ") for line in printed.splitlines()]
    raced = [row for row in rows if row[0] in ("long", "short")]
    own = {(row[0], row[1]): float(row[-1]) for row in raced if row[2] == "remotetune"}
    assert len(own) == 4 and len(raced) >= 4 * 4
    assert [float(row[-1]) for row in raced] == pytest.approx(
        [own[row[0], row[1]] for row in raced], abs=0.01
    )
    assert [row[2] for row in rows if row[0] == "grpo" and float(row[3])] == ["TRL", "remotetune"]
    assert sum(row[0] in ("16 bits", "nf4") and float(row[-1]) > 0 for row in rows) == 3
