import pytest

from remotetune import recipes
from tests import tiny


@pytest.fixture
def tune(checkpoint):
    """Trains on a task's first twenty rows, and evaluates on the next four."""

    def run(name="llama", *, task="sft", model=(), data=(), **settings):
        files = {
            "path": tiny.write_rows("train.jsonl", tiny.ROWS[task][:20]),
            "eval": tiny.write_rows("eval.jsonl", tiny.ROWS[task][20:24]),
        }
        return getattr(recipes, task)(
            model={"name": checkpoint(name), "dtype": "float32", **dict(model)},
            data=files | dict(data),
            **{"samples": [], "train": {"steps": 2, "batch_size": 2}, **settings},
        )

    return run


class InterruptionError(Exception):
    pass


@pytest.fixture
def interrupt(tune, monkeypatch):
    """Starts a run, and ends it when it has logged this step."""

    def run(step, *args, **settings):
        def stepped(self, state):
            if state.step == step:
                raise InterruptionError

        with monkeypatch.context() as patched, pytest.raises(InterruptionError):
            patched.setattr("remotetune.recipes.training.progress.Progress.stepped", stepped)
            tune(*args, **settings)

    return run
