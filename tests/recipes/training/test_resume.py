import json
import shutil
import signal
from pathlib import Path

import fsspec
import pytest

from remotetune import errors
from remotetune.recipes.engines.torch.engine import TorchEngine
from remotetune.recipes.models import tensors
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.output.checkpoint import Checkpoints
from remotetune.recipes.training import checkpointer
from tests import oracles, runs, tiny
from tests.recipes.curves import assert_same_curve, column

TRAIN = {"steps": 6, "batch_size": 2, "learning_rate": 1e-3, "save_every": 2}


def weights(result):
    [path] = result.adapter.glob("*.safetensors")
    return path.read_bytes()


def saved_steps(output):
    return sorted(int(path.name[5:]) for path in Path(output, "checkpoints").iterdir())


@pytest.mark.parametrize(
    ("engine", "settings"),
    [
        ("torch", {"lora": {"dropout": 0.3}, "model": {"dtype": "float16"}}),
        ("jax", {"lora": {"dropout": 0.3, "targets": ["layers.1.mlp.up_proj"]}}),
        ("torch", {"task": "dpo", "model": {"adapter": "parent"}}),
        ("torch", {"lora": {"rank": 0}, "train": TRAIN | {"optimizer": "adamw_8bit"}}),
    ],
)
def test_a_resumed_run_ends_with_the_same_bytes(
    tune, interrupt, checkpoint, capsys, engine, settings
):
    oracles.train_adapter(checkpoint("llama"), "parent", tiny.ORDERS[:2])
    settings = {"engine": engine, "train": TRAIN, **settings}
    whole = tune(**settings)
    interrupt(5, output="run", **settings)
    resumed = tune(output="run", **settings)
    assert "Resuming after step 4" in capsys.readouterr().err
    assert weights(resumed) == weights(whole)
    assert column(resumed, "step") == [1, 2, 3, 4, 5, 6]
    assert column(resumed) == column(whole)
    assert column(resumed, "elapsed") == sorted(column(resumed, "elapsed"))
    assert resumed.metrics["eval_loss_before"] == whole.metrics["eval_loss_before"]
    assert saved_steps("run") == [4, 6]


@pytest.mark.parametrize(
    "settings",
    [
        {"task": "classify", "train": TRAIN},
        {"lora": {"rank": 0}, "train": TRAIN | {"optimizer": "adafactor"}},
    ],
    ids=["adamw", "adafactor"],
)
@pytest.mark.jax
def test_a_run_moves_from_one_engine_to_the_other_and_back(tune, interrupt, settings):
    interrupt(3, "gemma3_text-unusual", output="run", engine="torch", **settings)
    interrupt(5, "gemma3_text-unusual", output="run", engine="jax", **settings)
    resumed = tune("gemma3_text-unusual", output="run", engine="torch", **settings)
    assert_same_curve(resumed, tune("gemma3_text-unusual", **settings), 1e-3)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("optimizer.safetensors", lambda content: content[:-4] + b"oops"),
        ("state.json", lambda content: content[:100]),
        ("state.json", lambda content: content.replace(b'"tokens": ', b'"tokens": 1')),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(tune, interrupt, capsys, name, damage):
    interrupt(5, output="run", train=TRAIN)
    path = Path("run/checkpoints/step-000004", name)
    path.write_bytes(damage(path.read_bytes()))
    assert weights(tune(output="run", train=TRAIN)) == weights(tune(train=TRAIN))
    said = capsys.readouterr().err
    assert "step-000004 is damaged" in said
    assert "Resuming after step 2" in said


@pytest.mark.parametrize(
    ("method", "call", "saved"), [("forward_backward", 4, 1), ("forward", 6, 2)]
)
def test_sigterm_breaks_off_a_long_step_or_evaluation(tune, monkeypatch, method, call, saved):
    # A bin for each row: three in a step, and four in an evaluation.
    train = {"steps": 4, "batch_size": 3, "micro_batch_tokens": 8, "eval_every": 2}
    settings = {"train": train, "lora": {"dropout": 0.3}}
    real, calls = getattr(TorchEngine, method), []

    def signalled(*arguments):
        calls.append(None)
        if len(calls) == call:
            signal.raise_signal(signal.SIGTERM)
        return real(*arguments)

    monkeypatch.setattr(TorchEngine, method, signalled)
    with runs.surviving_sigterm(), pytest.raises(SystemExit, match="143"):
        tune(output="run", **settings)
    assert (len(calls), saved_steps("run")) == (call, [saved])
    resumed, whole = tune(output="run", **settings), tune(**settings)
    assert weights(resumed) == weights(whole)
    for ours, theirs in zip(resumed.history, whole.history, strict=True):
        assert ours | {"elapsed": 0} == theirs | {"elapsed": 0}


def test_a_disk_that_fills_up_keeps_the_last_checkpoint_and_the_run_goes_on_later(
    tune, monkeypatch, capsys
):
    def write(values, path, real=tensors.write):
        if Path("run/checkpoints/step-000002").exists():
            Path("/dev/full").write_text("more")
        real(values, path)

    with monkeypatch.context() as patched:
        patched.setattr(tensors, "write", write)
        with pytest.raises(errors.OutputError, match=r"(?s)out of disk space.*last checkpoint"):
            tune(output="run", train=TRAIN)
    assert "cannot save the checkpoint" in capsys.readouterr().err
    assert saved_steps("run") == [2]
    assert weights(tune(output="run", train=TRAIN)) == weights(tune(train=TRAIN))
    assert "Resuming after step 2" in capsys.readouterr().err


def test_with_no_output_a_stopped_run_goes_on_and_a_finished_one_is_made_anew(
    tune, interrupt, capsys
):
    interrupt(3, train=TRAIN)
    [stopped] = Path("outputs").absolute().iterdir()
    assert tune(train=TRAIN, seed=1).output != stopped
    assert tune(train=TRAIN).output == stopped
    assert capsys.readouterr().err.count("Resuming after step 2") == 1
    assert tune(train=TRAIN).output != stopped


def test_checkpoints_come_by_the_clock_the_step_or_the_epoch(tune, monkeypatch):
    def saved(every):
        train = {"steps": 4, "batch_size": 10, "keep": 3, "save_every": every}
        return sorted(int(p.name[5:]) for p in tune(train=train).output.glob("checkpoints/*"))

    assert [saved(every) for every in ("0s", "epoch", "3", "1h", None)] == [
        [2, 3, 4],
        [2, 4],
        [3],
        [],
        [],
    ]
    monkeypatch.setattr(checkpointer, "SECONDS_AT_RISK_AT_THE_END", 0)
    assert [saved(every) for every in (3, None, 0)] == [[3, 4], [4], []]
    with pytest.raises(errors.ConfigError, match="a time such as '90s'"):
        saved("soon")


def test_a_checkpoint_of_format_1_loads_and_a_later_one_asks_for_an_upgrade():
    shutil.copytree(Path(__file__).parents[2] / "fixtures/checkpoint-1", "run")
    loaded = Checkpoints(Path("run")).load()
    assert loaded.state.step == 2
    assert {f"{name}.exp_avg_sq" for name in loaded.weights} < loaded.optimizer.keys()
    assert loaded.task["reference"].shape == (20, 2)
    assert Adapter.load("run/adapter").notes.task == "dpo"
    state = Path("run/checkpoints/step-000002/state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 2}))
    with pytest.raises(errors.OutputError, match="Upgrade"):
        Checkpoints(Path("run")).load()


def test_a_run_resumes_from_its_bucket_alone(tune, interrupt, bucket, capsys):
    store = fsspec.filesystem("s3")
    store.put_file(tiny.write_rows("rows.jsonl", tiny.ORDERS[:20]), f"{bucket}/rows.jsonl")
    settings = {
        "train": TRAIN,
        "data": {"path": f"{bucket}/rows.jsonl"},
        "output": f"{bucket}/run/",
    }
    interrupt(5, **settings)
    shutil.rmtree("outputs")
    resumed = tune(**settings)
    assert "Resuming after step 4" in capsys.readouterr().err
    stored = store.cat_file(f"{bucket}/run/adapter/adapter_model.safetensors")
    assert stored == weights(resumed) == weights(tune(train=TRAIN))

    assert tune(**settings).history == resumed.history
    assert "Nothing is trained again" in capsys.readouterr().err
    kept = store.ls(f"{bucket}/run/checkpoints", refresh=True)
    assert [name.rpartition("/")[2] for name in kept] == ["step-000004", "step-000006"]
    with pytest.raises(errors.OutputError, match=r"s3://\S+/run/ holds a run with other settings"):
        tune(**settings, seed=1)
    with pytest.raises(errors.OutputError, match=r"Cannot \w+ (to )?s3://absent/run"):
        tune(output="s3://absent/run")
    store.pipe_file(f"{bucket}/theirs/adapter/mine", b"mine")
    with pytest.raises(errors.OutputError, match="not from a run of ours"):
        tune(output=f"{bucket}/theirs")
