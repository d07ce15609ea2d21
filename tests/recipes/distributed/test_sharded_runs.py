"""Every mesh gives the run of one device. With --thorough, that is tried on all of them."""

import itertools
import math
import signal
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from remotetune import context, errors, jobs, recipes, remote, run_tuning
from remotetune.recipes.distributed import process_group
from remotetune.recipes.models import tensors
from tests import programs, rewards, runs, tiny
from tests.recipes.curves import assert_same_curve, column

pytestmark = pytest.mark.long

CHECKPOINTING = {"gradient_checkpointing": True}
SAMPLES = {"samples": ["Two red mugs for Oslo.", "Hi"], "sample_tokens": 4}
EVERY_WEIGHT = {"lora": {"rank": 0}, "train": {"learning_rate": 1e-4}}
SPLIT_ABOVE = ("llama", "qwen3", "gemma3_text")
GRPO = {"num_generations": 3, "beta": 0.1, "num_iterations": 2, "top_k": 20}
KINDS = ("dp", "fsdp", "tp", "pp")


def tune(settings):
    return getattr(recipes, settings["task"])(**settings)


def in_turn(cases):
    """Where a case has several meshes, the last process gets a SIGTERM on each but the last."""
    process_group.MAX_BROADCAST_BYTES = 2**19  # Only an adapter's state is under that.
    results = []
    for number, (settings, *meshes) in enumerate(cases):
        settings = settings | {"output": context().output_dir / str(number)}
        for mesh in meshes[:-1]:
            fault = runs.only_on(context().world_size - 1, runs.signal_in_step(signal.SIGTERM, 2))
            with runs.surviving_sigterm(), fault, pytest.raises(SystemExit):
                tune(settings | {"mesh": mesh})
        results.append(tune(settings | {"mesh": meshes[-1]}))
    return results


def compare(cases, **hardware):
    """Each case is its settings and then its meshes."""
    job = remote(in_turn, target="simulate", **hardware).submit(cases)
    alone = {}
    for settings, *_ in cases:
        alone[str(settings)] = alone.get(str(settings)) or tune(settings)
    results = job.result()
    for (settings, *meshes), result in zip(cases, results, strict=True):
        expected = alone[str(settings)]
        print(settings["task"], meshes, np.abs(np.subtract(column(result), column(expected))).max())
        assert result.metrics["mesh"].items() >= meshes[-1].items()
        assert_same_curve(result, expected, 1e-4, keys=["loss"])
        np.testing.assert_allclose(*(column(r, "grad_norm") for r in (result, expected)), rtol=1e-3)
        assert result.samples == expected.samples
        ours, theirs = (tensors.read(*r.adapter.glob("*.safetensors")) for r in (result, expected))
        assert ours.keys() == theirs.keys()
        assert all(np.abs(ours[name] - theirs[name]).mean() < 1e-5 for name in ours)
    lines = list(job.logs())
    assert sum("Resuming after step" in line for line in lines) == sum(len(c) - 2 for c in cases)
    # JAX's transport for CPUs prints as it connects.
    others = [line for line in lines if line.startswith("[rank") and line[:8] != "[rank 0]"]
    assert [line for line in others if "Rank" not in line and "peer" not in line] == []
    return results


def share_on_a_device(result):
    return result.metrics["weight_bytes_per_device"] / result.metrics["weight_bytes"]


def every_mesh(devices, axes):
    sizes = itertools.product(range(1, devices + 1), repeat=len(axes))
    return [dict(zip(axes, each, strict=True)) for each in sizes if math.prod(each) == devices]


def test_torch_on_two_processes_of_each_kind(checkpoint):
    def settings(name, task="sft", **more):
        return runs.settings(checkpoint(name), task, engine="torch", **more)

    sft = settings("llama", **SAMPLES)
    dpo = settings("llama", "dpo", train=CHECKPOINTING)
    nf4 = settings("llama", model={"quantize": "nf4"}, train=CHECKPOINTING)
    # int8 rounds activations, and would magnify the last bit of a norm that is added up by stage.
    int8 = settings("llama", model={"quantize": "int8"}, train={"max_grad_norm": 0})
    # One key-value head, seven layers, and a window.
    gemma = settings("gemma3_text", train={"steps": 2}, **SAMPLES)
    whole = settings("qwen3", **EVERY_WEIGHT)
    tied = settings("llama", **EVERY_WEIGHT)
    each = [{kind: 2} for kind in KINDS]
    grpo = settings("llama", "grpo", train={"steps": 4}, **rewards.settings(**GRPO))
    cases = [
        *((sft, mesh) for mesh in each),
        (dpo, {"fsdp": 2}),
        (dpo, {"pp": 2}),
        (nf4, {"dp": 2}, {"pp": 2}, {"fsdp": 2}),
        (int8, {"pp": 2}),
        (gemma, {"tp": 2}),
        (gemma, {"pp": 2}),
        (whole, *each, {"fsdp": 2}),
        (tied, {"pp": 2}),
        (settings("qwen2", model={"add_tokens": ['"item"']}, train={"steps": 2}), {"fsdp": 2}),
        (settings("distilbert", "classify"), {"fsdp": 2}),
        (grpo, *each[:3]),
        (grpo, *each[:0:-2]),
        (settings("llama", "kto", train={"steps": 2}), {"fsdp": 2}),
    ]
    results = compare(cases, hosts=2, accelerator="cpu")
    shares = dict(zip(KINDS, map(share_on_a_device, results), strict=False))
    assert shares["dp"] == 1 and shares["fsdp"] < 0.51 and max(shares["tp"], shares["pp"]) < 0.7


def interrupted_while_waiting(trainer):
    waiting = (
        (trainer._processes, "_wait") if trainer._processes else (trainer._engine, "seed_dropout")
    )
    return mock.patch.object(*waiting, side_effect=KeyboardInterrupt)


def own_loop(folder, engine, mesh):
    def loss(xp, logprobs, weight):
        return -weight * xp.exp(logprobs)

    trainer = recipes.Trainer(model={"name": folder, "dtype": "float32"}, engine=engine, mesh=mesh)
    rows = trainer.sample(["Hi", "Ho ho"], n=2, temperature=1, max_new_tokens=4, returns="tokens")
    # None of these may cost the weights, or leave a gradient.
    for mistake in (lambda: trainer.logprobs([]), lambda: trainer.sample("Hi", max_tokens=3)):
        with pytest.raises((errors.DataError, TypeError)):
            mistake()
    with pytest.raises(errors.OutputError, match="Cannot write"):
        trainer.save_state("/dev/null/state")
    with pytest.raises(KeyboardInterrupt), interrupted_while_waiting(trainer):
        trainer.forward_backward(rows)
    # It would be refused if there were a gradient.
    state, norms = trainer.save_state(context().output_dir / "state"), []
    for _ in range(2):
        trainer.load_state(state)
        trainer.forward_backward(iter(rows), loss=loss, inputs={"weight": [1, -1, 2, 3]})
        norms.append(trainer.optim_step(1e-2)["grad_norm"])
    return rows, [trainer.step, *norms, *np.concatenate(trainer.logprobs(rows))]


@pytest.mark.parametrize(
    ("engine", "mesh"),
    [("torch", {"fsdp": 2}), pytest.param("jax", {"dp": 2, "tp": 2}, marks=pytest.mark.thorough)],
)
def test_a_trainer_uses_every_device_of_its_job(checkpoint, engine, mesh):
    folder, chips = checkpoint("llama"), f"l4x{math.prod(mesh.values())}"
    job = remote(own_loop, target="simulate", accelerator=chips).submit(folder, engine, mesh)
    (rows, figures), (others, found) = own_loop(folder, "torch", {}), job.result()
    assert rows == others
    np.testing.assert_allclose(found, figures, atol=1e-3)
    assert sum("The mesh is" in line for line in job.logs()) == 1


def whole_weights_kept(settings):
    """After each unit is sharded, the share of the loaded parameters that are still held."""
    from remotetune.recipes.engines.torch import loading, tp_fsdp

    loaded, kept = [], []
    load, shard = loading.load_model, tp_fsdp.shard_weights

    def watched(*arguments, **options):
        network = load(*arguments, **options)
        loaded.extend(map(weakref.ref, network.parameters()))
        return network

    def counted(*arguments, **options):
        shard(*arguments, **options)
        kept.append(sum(each() is not None for each in loaded) / len(loaded))

    with (
        mock.patch.object(loading, "load_model", watched),
        mock.patch.object(tp_fsdp, "shard_weights", counted),
    ):
        tune(settings)
    return kept


@pytest.mark.thorough
def test_fsdp_lets_go_of_each_layer_as_it_shards_it(checkpoint):
    usual = {"engine": "torch", "mesh": {"fsdp": 2}}
    variants = [{}, {"model": {"quantize": "nf4"}}, EVERY_WEIGHT]
    cases = [runs.settings(checkpoint("qwen3"), **usual, **more) for more in variants]
    on_two = remote(lambda: list(map(whole_weights_kept, cases)), hosts=2, target="simulate")
    for first, second, last in on_two():
        assert 0.6 > first > second > last == 0


def test_jax_on_four_devices_of_two_hosts(checkpoint):
    sft = runs.settings(checkpoint("llama"), engine="jax", **SAMPLES)
    dpo = runs.settings(checkpoint("qwen3"), "dpo", engine="jax", **EVERY_WEIGHT)
    grpo = runs.settings(checkpoint("llama"), "grpo", engine="jax", **rewards.settings(**GRPO))
    grpo["train"] |= {"steps": 2}
    cases = [
        (sft, {"dp": 2, "tp": 2}),
        (dpo, {"fsdp": 4}, {"fsdp": 4}),
        (grpo, {"dp": 2, "fsdp": 2}),
    ]
    assert share_on_a_device(compare(cases, hosts=2, accelerator="l4x2")[1]) <= 0.3


@pytest.mark.thorough
def test_jax_on_eight_devices_with_a_head_that_tp_does_not_divide(checkpoint):
    dpo = runs.settings(checkpoint("gemma3_text"), "dpo", engine="jax", model={"quantize": "nf4"})
    compare([(dpo, {"dp": 2, "fsdp": 2, "tp": 2})], accelerator="tpu-v5e-8")
    assert any("tp=2 does not divide the attention heads" in line for line in jobs()[0].logs())


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("engine", "hosts", "chips"), [("jax", 1, 4), ("jax", 1, 8), ("jax", 2, 2), ("torch", 4, 1)]
)
def test_every_mesh_there_is(checkpoint, engine, hosts, chips):
    folder = checkpoint("gemma3_text-unusual")
    tasks = [runs.settings(folder, task, engine=engine) for task in ("sft", "dpo")]
    tasks.append(runs.settings(folder, "grpo", engine=engine, **rewards.settings(**GRPO)))
    meshes = every_mesh(hosts * chips, KINDS[: 4 if engine == "torch" else 3])
    cases = [(task, mesh) for task in tasks for mesh in meshes if mesh.get("pp", 1) <= 2]
    results = compare(cases, hosts=hosts, accelerator=f"l4x{chips}")
    shares = [share_on_a_device(r) for r in results if r.metrics["mesh"]["fsdp"] == 4]
    assert 0 < max(shares) <= 0.3


@pytest.mark.thorough
@pytest.mark.parametrize("name", tiny.families_with("supports_tp_pp", but=SPLIT_ABOVE))
def test_torch_splits_each_family_that_it_lists(checkpoint, name):
    whole = runs.settings(checkpoint(name), engine="torch", **EVERY_WEIGHT, **SAMPLES)
    compare([(whole, {kind: 2}) for kind in KINDS[1:]], hosts=2, accelerator="cpu")


def test_torch_starts_a_process_for_each_device(checkpoint, monkeypatch):
    settings = runs.settings(checkpoint("llama"), engine="torch")
    expected = tune(settings)
    monkeypatch.setenv("REMOTETUNE_SIMULATED_DEVICES", "2")
    result = tune(settings)
    assert result.metrics["mesh"]["dp"] == 2
    assert_same_curve(result, expected, 1e-4)


@pytest.mark.thorough
def test_a_devices_process_that_is_lost_is_retried(checkpoint):
    settings = runs.settings(checkpoint("llama"), train={"steps": 60, "save_every": 2})
    job = run_tuning.submit(**settings, accelerator="l4x2", target="simulate", retries=1)
    expected = tune(settings)
    home = Path(programs.supervisor_of(job).environ()["REMOTETUNE_HOME"])
    programs.eventually(lambda: any(home.glob("jobs/**/checkpoints/step-*")), seconds=120)
    below = programs.supervisor_of(job).children(recursive=True)
    spawned = [process for process in below if "training.multiprocess" in str(process.cmdline())]
    assert len(spawned) == 2
    spawned[1].kill()
    assert_same_curve(job.result(), expected, 1e-3, keys=["loss"])
    log = "\n".join(job.logs())
    assert "The mesh is dp=2, fsdp=1, tp=1, on 2 devices." in log
    assert "was killed by signal 9" in log and "Resuming after step" in log
    assert log.count("step 60/60") == 1
    assert not any(process.is_running() for process in spawned)


@pytest.mark.thorough
def test_an_error_in_a_devices_process_reaches_the_caller(checkpoint, monkeypatch):
    monkeypatch.setenv("REMOTETUNE_SIMULATED_DEVICES", "2")
    with pytest.raises(errors.ConfigError, match="targets names 'nope'"):
        tune(runs.settings(checkpoint("llama"), lora={"targets": "nope"}))
