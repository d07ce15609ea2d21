"""The harness of benchmarks/full_size.py, against real runs and sums done by hand."""

import itertools
from pathlib import Path

import pytest
import torch

WIDTH, MLP, LAYERS, VOCABULARY, RANK, TOKENS = 128, 256, 2, 512, 8, 384
SHAPE = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": MLP,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "vocab_size": VOCABULARY,
}


@pytest.fixture(autouse=True)
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")


def two_layers():
    x = torch.ones(256, 128)
    first, second = (torch.ones(*shape, requires_grad=True) for shape in ((128, 512), (512, 64)))
    ((x @ first).relu().view(-1, 512) @ second).backward(torch.ones(256, 64))


def test_the_peak_is_the_profilers_and_views_are_no_kernels():
    from counting.counter import Counter

    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        two_layers()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda x: x.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    counter = Counter()
    with counter.counting():
        two_layers()
    assert counter.memory.peak == max(itertools.accumulate(changes))
    assert counter.memory.used == 0
    forward = ["ones"] * 3 + ["mm", "relu", "mm", "ones"]
    assert [x.name for x in counter.launches] == [*forward, "mm", "mm", "threshold_backward", "mm"]
    assert sum(x.kernels for x in counter.launches) == 11


def test_a_fused_kernel_is_one_launch_without_temporaries():
    from counting.counter import Counter

    x, counter = torch.empty(64, 64), Counter()
    with counter.counting():
        counter.fuse("gate", 1, lambda x: x.sigmoid() * x + 1, x.view(64, 64))
    assert [launch[:3] for launch in counter.launches] == [("gate", 1, 2 * x.nbytes)]
    assert counter.memory.peak == 2 * x.nbytes


# Flex attention computes six whole blocks, and flash attention the triangle.
@pytest.mark.parametrize(("trainer", "pairs"), [("Ours", 6 * 128**2), ("PeftLike", 384 * 385 / 2)])
def test_a_trainers_products_are_those_of_its_shape(trainer, pairs):
    from counting import on_torch, trainers

    settings = {"model.quantize": "nf4", "model.dtype": "bfloat16", "lora.rank": RANK}
    settings["train.gradient_checkpointing"] = False
    counts = on_torch.count(getattr(trainers, trainer), SHAPE, settings, "h100", TOKENS, TOKENS)
    matrices = LAYERS * (4 * WIDTH**2 + 3 * WIDTH * MLP) + VOCABULARY * WIDTH
    adapters = LAYERS * RANK * (11 * WIDTH + 3 * MLP)
    # The first layer's queries, keys and values pass no gradient on.
    spared = 3 * WIDTH * (WIDTH + RANK)
    attention = LAYERS * 7 * WIDTH * pairs / TOKENS
    by_hand = 2 * TOKENS * (2 * matrices + 3 * adapters - spared + attention)
    assert sum(launch.flops for launch in counts.first) == pytest.approx(by_hand, rel=0.01)


def test_fsdp_gathers_trained_matrices_in_16_bits_and_reduces_in_32():
    from counting import on_torch, trainers

    if torch.distributed.is_initialized():  # The building blocks leave a group of one.
        torch.distributed.destroy_process_group()
    settings = {"model.dtype": "bfloat16", "lora.rank": 0, "mesh.fsdp": 8}
    counts = on_torch.count(trainers.Ours, SHAPE, settings, "h100x8", TOKENS, TOKENS)
    layers, tables = LAYERS * (4 * WIDTH**2 + 3 * WIDTH * MLP), 2 * VOCABULARY * WIDTH
    # Layers are gathered for each pass, and the tables for both at once.
    by_hand = (2 * 2 + 4) * layers + (2 + 4) * tables
    assert counts.received_bytes == pytest.approx(by_hand * 7 / 8, rel=0.01)
