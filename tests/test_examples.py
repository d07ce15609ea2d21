"""Runs the scripts in recipes/, on a tiny model."""

from pathlib import Path

from tests import programs, tiny

RECIPES = Path(__file__).parents[1] / "recipes"


def test_tune_and_ask(checkpoint):
    first_line = programs.python(RECIPES / "tune_and_ask.py", checkpoint("llama")).splitlines()[0]
    before, after = map(float, first_line.removeprefix("Eval loss:").split("->"))
    assert after < before


def test_sweep(checkpoint):
    printed = programs.python(
        RECIPES / "sweep.py", tiny.write_rows("a.jsonl", tiny.ORDERS[:20]), checkpoint("llama")
    )
    slow, fast = (
        float(line.split()[-1]) for line in printed.splitlines() if line.startswith("Learning")
    )
    assert fast < slow


def test_rehearse_a_slice():
    assert programs.python(RECIPES / "rehearse_a_slice.py").endswith("The slice has 8 chips.")
