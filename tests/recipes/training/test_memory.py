"""A run on a device that is short of memory: what it chooses, keeps, and falls back to."""

import dataclasses
import json
import weakref
from unittest import mock

import pytest
import torch

from remotetune import context, errors, recipes, remote
from remotetune.recipes import engines
from remotetune.recipes.engines.torch.logprobs import TokenHead
from remotetune.recipes.planning.fit import Fit
from tests import runs
from tests.recipes.curves import assert_same_curve

TRAIN = {"steps": 3, "batch_size": 8, "learning_rate": 1e-3}


def stored(result):
    train = json.loads((result.output / "config.json").read_text())["train"]
    return train["micro_batch_tokens"], train["gradient_checkpointing"]


def weights(result):
    return (result.adapter / "adapter_model.safetensors").read_bytes()


def failing(is_too_much):
    """torch's allocator fails after a pass's layers, while their activations are held."""
    real, held = TokenHead.hidden, []

    def hidden(self, batch, **picked):
        assert not any(tensor() is not None for tensor in held)
        states = real(self, batch, **picked)
        if is_too_much(batch, self._network):
            held.append(weakref.ref(states))
            torch.empty(2**50)
        return states

    return mock.patch.object(TokenHead, "hidden", hidden)


def test_a_run_that_is_short_of_room_takes_less_and_a_resume_keeps_that(
    tune, interrupt, monkeypatch
):
    totals, check, find = [], Fit.check, engines.device_spec
    monkeypatch.setattr(Fit, "check", lambda fit: totals.append(fit.total) or check(fit))
    train = TRAIN | {"gradient_checkpointing": False}
    roomy = tune(train=train)
    assert stored(roomy) == (512, False)
    with monkeypatch.context() as patched:
        patched.setattr(
            engines, "device_spec", lambda *x: dataclasses.replace(find(*x), memory=totals[0] - 1)
        )
        tight = tune(train=train)
        interrupt(2, train=train | {"save_every": 1}, output="run")
    assert stored(tight) == (256, False) and weights(tight) != weights(roomy)
    assert_same_curve(tight, roomy, 1e-5)
    assert weights(tune(train=train, output="run")) == weights(tight)


def test_a_step_that_runs_out_of_memory_halfway_is_taken_again_in_smaller_parts(tune, capsys):
    train, passes = TRAIN | {"micro_batch_tokens": 200, "gradient_checkpointing": False}, []

    def is_too_much(batch, _):
        passes.extend([batch] * torch.is_grad_enabled())
        return torch.is_grad_enabled() and len(passes) > 1 and batch.tokens.size > 100

    with failing(is_too_much):
        result = tune(train=train)
    assert "goes on with microbatches of up to" in capsys.readouterr().err
    assert_same_curve(result, tune(train=train), 1e-5)


def test_with_dropout_checkpointing_comes_first_and_the_result_is_the_same(tune):
    def is_too_much(_, network):
        return torch.is_grad_enabled() and not network.model.layers[0].training

    settings = {"train": TRAIN, "lora": {"dropout": 0.3}}
    with failing(is_too_much):
        result = tune(**settings)
        with pytest.raises(errors.TrainingError, match="ran out of memory"):
            tune(**settings | {"train": TRAIN | {"gradient_checkpointing": False}})
    assert weights(result) == weights(tune(**settings))


def test_the_reference_and_the_eval_rows_are_scored_again_with_less(tune, capsys):
    def is_too_much(batch, _):
        return not torch.is_grad_enabled() and len(set(batch.sequence_ids)) > 2

    settings = {"task": "dpo", "data": {"packing": "none"}, "train": TRAIN | {"batch_size": 2}}
    with failing(is_too_much):
        result = tune(**settings)
    assert "ran out of memory" in capsys.readouterr().err
    assert_same_curve(result, tune(**settings), 1e-4)


@pytest.mark.thorough
def test_jax_takes_a_step_again_after_its_gradient_was_donated(tune, capsys):
    import jax.numpy as jnp

    from remotetune.recipes.engines.jax.engine import JaxEngine

    real = JaxEngine.forward_backward

    def forward_backward(self, groups, loss):
        started = real(self, groups, loss)
        if not self._is_checkpointing:
            for array in self._gradient:
                array.delete()
            jnp.zeros(2**48).block_until_ready()
        return started

    with mock.patch.object(JaxEngine, "forward_backward", forward_backward):
        result = tune(engine="jax")
    assert "goes on with gradient checkpointing" in capsys.readouterr().err
    assert_same_curve(result, tune(engine="jax"), 1e-5)


def with_one_process_short(settings):
    def is_too_much(batch, _):
        return context().rank == 1 and torch.is_grad_enabled() and batch.tokens.size > 70

    with failing(is_too_much):
        return recipes.sft(**settings)


@pytest.mark.thorough
def test_processes_go_on_together_under_dp_and_end_where_they_share_a_pass(checkpoint):
    train = TRAIN | {"micro_batch_tokens": 512}
    settings = runs.settings(checkpoint("llama"), engine="torch", train=train)
    on_two = remote(with_one_process_short, hosts=2, target="simulate", timeout=120)
    job = on_two.submit(settings | {"mesh": {"dp": 2}})
    assert_same_curve(job.result(), recipes.sft(**settings), 1e-4)
    assert any("ran out of memory" in line for line in job.logs())
    with pytest.raises(errors.TrainingError, match="ran out of memory"):
        on_two(settings | {"mesh": {"fsdp": 2}})
