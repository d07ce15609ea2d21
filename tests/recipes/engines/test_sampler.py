"""The sampler, against transformers' logits and its filters, with each row run alone."""

import collections
import re
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from remotetune.recipes.engines import sampler
from remotetune.recipes.engines.base import Sampling
from remotetune.recipes.engines.torch import cuda_graphs, kv_cache
from tests import oracles, tiny
from tests.recipes.engines import harness
from tests.recipes.families import matrix

_IDS = np.random.default_rng(0).integers(4, tiny.VOCABULARY - 48, (4, 80)).tolist()
OPENING = _IDS[0][:20]
# Groups of unequal lengths, one of which is only what the others open with.
PROMPTS = [*[OPENING + _IDS[1][:30]] * 3, OPENING, *[OPENING + _IDS[2][:3]] * 2, [*OPENING, 7]]
LIMITS = [3, 12, 7, 12, 1, 10, 5]
CAUSAL = [name for name in tiny.CONFIGS if "bert" not in name]
IN_CI = ["llama", "gemma4", "qwen3_5", "qwen3_moe", "gpt_oss", "gpt2", "mamba", "lfm2"]


def expected(model, prompt, answer, row, temperature, top_p=1.0, top_k=None, seed=0):
    """For each of the answer's tokens, the one that the row's number picks."""
    logits = torch.tensor(oracles.logits(model, [prompt + answer[:-1]])[0, len(prompt) - 1 :])
    if not temperature:
        return logits.argmax(1).tolist()
    filters = [transformers.TemperatureLogitsWarper(temperature)]
    filters += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    filters += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    sums = transformers.LogitsProcessorList(filters)(None, logits).double().softmax(1).cumsum(1)
    numbers = 1 - np.random.default_rng([seed, 0, row]).random(len(answer), np.float32)
    return [int(np.searchsorted(line, x)) for line, x in zip(sums.numpy(), numbers, strict=True)]


def check(engine, model, prompts, limits, *sampling):
    found = harness.generate(engine, prompts, limits, *sampling)
    assert list(map(len, found)) == limits
    pairs = enumerate(zip(prompts, found, strict=True))
    assert found == [expected(model, *pair, row, *sampling) for row, pair in pairs]


@pytest.mark.parametrize("name", matrix.models(IN_CI, CAUSAL))
def test_every_family_draws_from_the_distribution_of_transformers(checkpoint, name):
    folder = checkpoint(name)
    check(harness.load("torch", folder), oracles.load(folder), PROMPTS, LIMITS, 0.05)


@pytest.mark.parametrize(
    "name",
    matrix.models(["qwen3_5_text"], ["qwen3_5_text", "gemma4", "mistral", "gpt_oss", "llama"]),
)
def test_jax_draws_the_same_after_a_long_shared_prefix_in_several_chunks(checkpoint, name):
    prompts = [_IDS[3] + prompt for prompt in PROMPTS * 2]
    with mock.patch("remotetune.recipes.engines.jax.sampler.usual_tokens", return_value=16):
        engine = harness.load("jax", folder := checkpoint(name))
        check(engine, oracles.load(folder), prompts, [*LIMITS, *[2] * 7], 0.05)


@pytest.mark.parametrize("sampling", [(0.0,), (1.3, 0.6, 40, 7)])
def test_the_adapter_and_the_filters_are_those_of_peft_and_transformers(
    checkpoint, engine, sampling
):
    model = oracles.train_adapter(folder := checkpoint("llama"), "peft", tiny.ORDERS[:1])
    check(harness.load(engine, folder, "peft"), model, [[5], *PROMPTS[1:4]], LIMITS[:4], *sampling)


def test_a_rope_that_changes_with_the_length_is_followed_past_that_length(checkpoint, tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 24, "factor": 4.0}
    changes = {"head_dim": 16, "rope_parameters": {"rope_theta": 50.0, **rope, **factors}}
    folder = tiny.save("llama", tmp_path / "model", **changes)
    [answer] = harness.generate(harness.load("torch", folder), [OPENING], 10, 0.05)
    model = oracles.load(folder)
    steps = (expected(model, OPENING, answer[: n + 1], 0, 0.05)[-1] for n in range(10))
    assert answer == list(steps)


def test_tokens_come_as_often_as_the_model_gives_them(checkpoint):
    engine = harness.load("torch", folder := checkpoint("llama"))
    drawn = collections.Counter(x for [x] in harness.generate(engine, [OPENING] * 2000, 1, 0.03))
    shares = torch.tensor(oracles.logits(oracles.load(folder), [OPENING])[0, -1] / 0.03).softmax(0)
    likeliest = shares.topk(5)
    found = [drawn[token] / 2000 for token in likeliest.indices.tolist()]
    np.testing.assert_allclose(found, likeliest.values, atol=0.035)


def test_answers_do_not_depend_on_the_batches(checkpoint):
    engine, sampling = harness.load("torch", checkpoint("llama")), Sampling([], 1.0)
    requests = [sampler.Request(ids, 6, row=row) for row, ids in enumerate(PROMPTS)]
    alone = sampler.sample(engine, requests, sampling, 100, sampler.Room(1, 100))
    assert [ids for [ids] in alone] == harness.generate(engine, PROMPTS, 6, 1.0)


def test_what_prompts_share_is_computed_once_and_a_row_that_has_ended_not_at_all(checkpoint):
    engine, sizes = harness.load("torch", checkpoint("llama")), []
    table = engine.network.get_input_embeddings()
    table.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    prompts = [OPENING + suffix[:11] for suffix in _IDS[1:3] for _ in range(3)]
    harness.generate(engine, prompts, [1, 2, 3, 3, 1, 2], 1.0)
    assert sizes == [20, 2 * 10, 6, 4, 2]


class Graph(TorchDispatchMode):
    """As a CUDA graph does, it repeats a step's operators on the same memory, and no Python."""

    def __init__(self, step):
        super().__init__()
        self.operations = []
        with self:
            self.result = step()

    def __torch_dispatch__(self, operator, types, inputs=(), options=None):
        assert not re.search("local_scalar|nonzero|lift_fresh", str(operator)), "It needs the host"
        outputs = operator(*inputs, **(options or {}))
        if not operator.is_view:
            places = [x.data for x in tree_leaves(outputs) if isinstance(x, torch.Tensor)]
            self.operations.append((operator, inputs, options or {}, places))
        return outputs

    def __call__(self):
        with torch.no_grad():
            for operator, inputs, options, places in self.operations:
                outputs = tree_leaves(operator(*inputs, **options))
                for place, output in zip(places, outputs, strict=False):
                    place.copy_(output) if place.data_ptr() != output.data_ptr() else None
        return self.result


@pytest.mark.parametrize("name", matrix.models(["gemma3_text"], ["gemma3_text", "llama", "gemma4"]))
def test_a_recorded_step_decodes_with_no_python_and_the_host_reads_every_eighth(
    checkpoint, monkeypatch, name
):
    engine, calls, reads = harness.load("torch", folder := checkpoint(name)), [], []
    engine.device = type(engine.device)("a GPU", False, 1)
    engine.network.register_forward_pre_hook(lambda *_: calls.append(1))
    prefill = engine.prefill

    def counted(*batch):
        decode = prefill(*batch)
        return lambda live, steps: reads.append(steps) or decode(live, steps)

    monkeypatch.setattr(engine, "prefill", counted)
    monkeypatch.setattr(cuda_graphs, "suits", lambda _: True)
    monkeypatch.setattr(cuda_graphs, "record", Graph)
    check(engine, oracles.load(folder), PROMPTS, [3, 30, 7, 30, 1, 10, 5], 0.05)
    assert reads == [8, 8, 8, 6]
    # Two passes to prefill, and two for each graph: that of seven rows, and that of three.
    assert len(calls) == 2 + 2 * 2


def test_a_graph_that_fails_its_check_is_given_up_once(checkpoint, monkeypatch, capsys):
    engine = harness.load("torch", folder := checkpoint("llama"))
    monkeypatch.setattr(cuda_graphs.kernels, "on_gpu", lambda x: x.shape == (0,))
    monkeypatch.setattr(cuda_graphs, "record", lambda step: lambda: step().flip(1))
    for _ in range(2):
        check(engine, oracles.load(folder), PROMPTS, LIMITS, 0.05)
    assert capsys.readouterr().err.count("The CUDA graph for decoding cannot run here") == 1
    assert kv_cache.suits(engine.network)
