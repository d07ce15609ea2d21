"""In 16 bits, FSDP computes what one device does."""

import math

import numpy as np
import pytest

from remotetune import TuningConfig, remote
from remotetune.recipes import engines
from remotetune.recipes.data.packing import pack
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.distributed.process_group import SINGLE_PROCESS
from remotetune.recipes.engines.base import EngineSetup, Loss
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.tasks.base import weighted_nll

EVERY_WEIGHT = {"lora.rank": 0}
# Of one rounding to bfloat16, which the embeddings' gradient gets.
ROUNDING = 2**-8


def gradients(folder, settings, mesh):
    """As a step of SGD shows them. Each dp rank has the same row, at its share of the weight."""
    from remotetune.recipes.engines.torch import process_group

    config = TuningConfig(
        model={"name": folder, "dtype": "bfloat16"},
        train={"optimizer": "sgd", "weight_decay": 0, "gradient_checkpointing": True},
        mesh=mesh,
    ).changed(settings)

    def adapter(targets):
        return Adapter.new(config.lora, targets, 0) if config.lora.rank else None

    group = process_group.join("cpu", None) if mesh else SINGLE_PROCESS
    engine = engines.load(
        "torch", EngineSetup(Model.open(config.model), adapter, config, (), group)
    )
    before, ranks = engine.trainable_state(), engine.mesh.dp_size
    microbatches = [*pack([Example.of_ids(list(range(10, 42)))], "tree", 32)] * ranks
    engine.forward_backward([microbatches], Loss(weighted_nll, np.float32([[1 / ranks]])))
    engine.gradient_norm()
    engine.optim_step(1.0, 1.0)
    return {name: before[name] - after for name, after in engine.trainable_state().items()}


def assert_gradients_of_one_device(cases, mesh, tolerance):
    hosts = math.prod(mesh.values())
    job = remote(lambda: [gradients(*case, mesh) for case in cases], hosts=hosts, target="simulate")
    for case, split in zip(cases, job(), strict=True):
        alone = gradients(*case, {})
        assert split.keys() == alone.keys()
        assert any(value.any() for value in alone.values())
        for name, value in alone.items():
            assert np.linalg.norm(split[name] - value) <= tolerance * np.linalg.norm(value), name


@pytest.fixture
def published(checkpoint, tmp_path):
    """In bfloat16, so that narrowing the embeddings changes none of them."""
    import transformers

    def save(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(name))
        model.bfloat16().save_pretrained(tmp_path / name)
        return str(tmp_path / name)

    return save


@pytest.mark.thorough
def test_fsdp_gives_the_gradients_of_one_device(published):
    names = "llama", "qwen2", "gemma4_text", "qwen3_5_text", "gpt2"
    cases = [(published(name), EVERY_WEIGHT) for name in names]
    cases += [(published(name), {"model.quantize": "nf4"}) for name in ("llama", "qwen3_moe")]
    assert_gradients_of_one_device([*cases, (published("llama"), {})], {"fsdp": 2}, ROUNDING)


@pytest.mark.thorough
@pytest.mark.parametrize(("axis", "tolerance"), [("pp", ROUNDING), ("tp", 16 * ROUNDING)])
def test_so_it_does_beside_another_axis(published, axis, tolerance):
    """tp rounds each part of a product before it adds them up."""
    cases = [(published(name), EVERY_WEIGHT) for name in ("llama-biased", "qwen3")]
    assert_gradients_of_one_device(cases, {"fsdp": 2, axis: 2}, tolerance)


def test_a_narrowed_table_keeps_gemmas_whole_scale():
    import torch
    from transformers.models.gemma3.modeling_gemma3 import Gemma3TextScaledWordEmbedding

    from remotetune.recipes.engines.torch import tp_fsdp

    table = Gemma3TextScaledWordEmbedding(1, 4, None, 2560**0.5)
    table.weight.data = torch.ones(1, 4, dtype=torch.bfloat16)
    table.register_forward_hook(tp_fsdp.widen_embeddings)
    assert table(torch.tensor(0)).tolist() == pytest.approx([2560**0.5] * 4)
