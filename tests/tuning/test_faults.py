"""No work is lost to a signal. With --thorough, each engine is killed twenty times."""

import contextlib
import itertools
import json
import random
import signal

import pytest

from remotetune import context, recipes, remote
from tests import runs
from tests.recipes.curves import column

pytestmark = pytest.mark.long

KINDS = list(itertools.product([signal.SIGTERM, signal.SIGKILL], ["step", "save"]))
# An attempt is signalled in one of its first steps or saves, and takes at most a few more.
STEPS_FOR_EACH = 8


def disturbed(settings, faults):
    fault, job = contextlib.nullcontext(), context()
    if job.attempt < len(faults):
        (number, moment), draw = faults[job.attempt], random.Random(job.attempt)
        if moment == "step":
            in_step = runs.signal_in_step(number, draw.randint(1, 4), draw.uniform(0, 0.01))
            fault = runs.only_on(draw.randrange(job.world_size), in_step)
        else:
            fault = runs.signal_in_save(number, draw.randint(1, 6), draw.random())
    with fault:
        result = recipes.sft(**settings, output=job.output_dir / "disturbed")
    # In the same processes, which have the same threads and have compiled it all.
    return result, recipes.sft(**settings, output=job.output_dir / "undisturbed")


def case(engine, hosts, chips, mesh, faults, *marks):
    name = f"{engine}-{'-'.join(mesh)}-{len(faults)}"
    return pytest.param(engine, hosts, chips, mesh, faults, id=name, marks=marks)


TWENTY = random.Random(0).sample(KINDS * 5, 20)


@pytest.mark.parametrize(
    ("engine", "hosts", "chips", "mesh", "faults"),
    [
        case("torch", 1, 1, {"dp": 1}, KINDS[1:3]),
        case("jax", 1, 4, {"fsdp": 4}, KINDS[::3], pytest.mark.thorough),
        case("torch", 2, 1, {"fsdp": 2}, TWENTY, pytest.mark.thorough),
        case("jax", 2, 2, {"fsdp": 2, "dp": 2}, TWENTY, pytest.mark.thorough),
        case("torch", 4, 1, {"dp": 2, "pp": 2}, KINDS, pytest.mark.thorough),
        case("torch", 3, 1, {"dp": 3}, KINDS, pytest.mark.thorough),
        case("torch", 2, 1, {"tp": 2}, KINDS, pytest.mark.thorough),
    ],
)
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bytes(
    checkpoint, engine, hosts, chips, mesh, faults
):
    steps = STEPS_FOR_EACH * (len(faults) + 1)
    train = {"steps": steps, "save_every": 2, "eval_every": 3}
    settings = runs.settings(
        checkpoint("llama"), engine=engine, mesh=mesh, lora={"dropout": 0.2}, train=train
    )
    hardware = {"target": "simulate", "hosts": hosts, "accelerator": f"l4x{chips}"}
    job = remote(disturbed, retries=len(faults), **hardware).submit(settings, faults)
    result, expected = job.result()
    ours, theirs = (r.adapter / "adapter_model.safetensors" for r in (result, expected))
    assert ours.read_bytes() == theirs.read_bytes()
    lines = list(map(json.loads, (result.output / "metrics.jsonl").read_text().splitlines()))
    assert column(result, "step") == list(range(1, steps + 1))
    timeless = ([line | {"elapsed": 0} for line in run] for run in (lines, expected.history))
    assert next(timeless) == next(timeless)

    log = "\n".join(job.logs())
    assert log.count("Starting attempt") == len(faults)
    for part in log.split("Stopped by SIGTERM, and saved after step ")[1:]:
        assert part.split("Resuming after step ")[1].split(".")[0] == part.split(".")[0]
    assert log.count("Stopped by SIGTERM") == sum(sent == signal.SIGTERM for sent, _ in faults)


def stopped(settings):
    with (
        runs.surviving_sigterm(),
        runs.signal_in_step(signal.SIGTERM, 4),
        pytest.raises(SystemExit),
    ):
        recipes.sft(**settings)


def test_a_run_moves_between_jax_on_four_devices_and_torch_on_one(checkpoint, tmp_path):
    def on_jax(settings):
        stopped(settings | {"output": tmp_path / "from-jax"})
        return recipes.sft(**settings, output=tmp_path / "from-torch")

    settings = runs.settings(checkpoint("llama"))
    stopped(settings | {"engine": "torch", "output": "from-torch"})
    sharded = settings | {"engine": "jax", "mesh": {"fsdp": 4}}
    job = remote(on_jax, target="simulate", accelerator="tpu-v5litepod").submit(sharded)
    expected = recipes.sft(**settings, engine="torch")
    moved = job.result(), recipes.sft(**settings, engine="torch", output="from-jax")
    for result in moved:
        assert column(result) == pytest.approx(column(expected), abs=1e-3)
        assert result.metrics["eval_loss"] == pytest.approx(expected.metrics["eval_loss"], abs=1e-3)
        print(result.metrics["engine"], result.metrics["eval_loss"] - expected.metrics["eval_loss"])
    assert [result.metrics["engine"] for result in moved] == ["jax", "torch"]
    assert not list(tmp_path.glob("from-*/interrupted-*"))
