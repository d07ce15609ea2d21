"""What only a GPU can show. The other tests use a GPU too, where there is one."""

import importlib
import os
from unittest import mock

import pytest
import torch

from remotetune import accelerators, errors, remote, run_tuning
from remotetune.execution.host.system.hardware import find_chips
from remotetune.recipes.engines.torch import cuda_graphs
from remotetune.recipes.engines.torch.modules import flex_attention, grouped_matmul
from tests import programs
from tests.recipes.engines import harness

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def own_gpu():
    families = find_chips()[0].families
    return next(entry.name for entry in accelerators.catalogue() if entry.family in families)


def test_tensors_and_modules_come_back_on_a_caller_without_a_gpu(monkeypatch):
    job = remote(
        lambda: (torch.ones(2, device="cuda").bfloat16(), torch.nn.Linear(2, 2).cuda())
    ).submit()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = (
        "import sys, remotetune as r; t, m = r.attach(sys.argv[1]).result(); print(t.device, "
        "m(t.float()).requires_grad)"
    )
    assert programs.python("-c", code, job.id) == "cpu True"


def test_a_run_takes_the_named_gpu_and_bfloat16(checkpoint):
    result = run_tuning(model=checkpoint("llama"), accelerator=own_gpu(), sample_tokens=4)
    assert result.metrics["device"] == find_chips()[0].name
    assert result.metrics["eval_loss"] < result.metrics["eval_loss_before"]
    assert ('"bfloat16"' in (result.output / "config.json").read_text()) == (
        torch.cuda.get_device_capability() >= (8, 0)
    )
    assert remote(lambda: torch.cuda.is_available(), accelerator="cpu")() is False


def test_flex_attention_compiles_and_agrees_with_plain_attention():
    assert flex_attention._kernel((9, 3, 64), 0.125, torch.float16, torch.device("cuda", 0))


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_decoding_replays_a_cuda_graph_and_gives_the_plain_steps_tokens(checkpoint, quantize):
    engine = harness.load("torch", checkpoint("gemma3_text"), quantize=quantize)
    batch = [[5, 6, 7, 8], [5, 6, 9], [5, 6, 9]], [40, 4, 4], 0.05
    with mock.patch.object(cuda_graphs, "record", wraps=cuda_graphs.record) as record:
        replayed = harness.generate(engine, *batch)
    assert (record.call_count, cuda_graphs.suits(engine.network)) == (2, True)
    with mock.patch.object(cuda_graphs, "suits", return_value=False):
        assert harness.generate(engine, *batch) == replayed


def test_the_experts_grouped_product_agrees_with_plain_ones():
    works = grouped_matmul._works(torch.bfloat16, torch.device("cuda", 0))
    assert works == (torch.cuda.get_device_capability()[0] in (9, 10))


def test_a_job_fails_if_its_framework_cannot_start_the_gpu():
    def use(framework, hidden):
        os.environ.update({"CUDA_VISIBLE_DEVICES": ""} if hidden else {})
        library = importlib.import_module(framework)
        return library.cuda.is_available() if framework == "torch" else library.default_backend()

    on_gpu = remote(use, accelerator=own_gpu())
    assert (on_gpu("torch", False), on_gpu("jax", False)) == (True, "gpu")
    for framework, message in (("torch", "cannot start it"), ("jax", "JAX cannot use it")):
        with pytest.raises(errors.JobError, match=message):
            on_gpu(framework, True)


def test_a_scripts_device_is_the_jobs_and_not_the_callers():
    script = """
        import torch
        from remotetune import remote

        device = "cuda" if torch.cuda.is_available() else "cpu"
        where = remote(lambda: torch.ones(1, device=device).device.type)
        print(device, where(), where.options(accelerator="cpu")())
    """
    programs.write({"train.py": script})
    assert programs.python("train.py") == "cuda cuda cpu"
