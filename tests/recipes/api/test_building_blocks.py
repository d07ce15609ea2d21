import os

import datasets
import numpy as np
import peft
import pytest
import torch
import trl

from remotetune import errors, recipes, remote
from remotetune.recipes.models.lora import Adapter
from tests import oracles, programs, tiny

IDS = np.random.default_rng(0).integers(4, 400, (4, 32))


def through_tunix(folder, quantize):
    import jax
    import optax
    from tunix.sft import peft_trainer, utils

    mesh = recipes.build_mesh(tp=2)
    base = recipes.load_model({"name": folder, "quantize": quantize}, mesh=mesh)
    held = [usage.used_bytes for usage in recipes.memory_usage()]
    model = recipes.apply_lora(base, rank=4)
    mask = np.ones_like(IDS, bool)
    positions, attention = utils.build_positions_from_mask(mask), utils.make_causal_attn_mask(mask)
    batch = {
        "input_tokens": IDS,
        "input_mask": mask,
        "positions": positions,
        "attention_mask": attention,
    }
    config = peft_trainer.TrainingConfig(eval_every_n_steps=100, max_steps=8)
    with mesh:
        peft_trainer.PeftTrainer(model, optax.adam(1e-2), config).train([batch] * 8)
    with jax.default_matmul_precision("highest"):
        logits = np.asarray(model(IDS, positions, None, attention)[0])
    output = recipes.save_adapter(model, f"{folder}-{quantize}", overwrite=True)
    return isinstance(mesh, jax.sharding.Mesh) and dict(mesh.shape), held, logits, output


def surprise(model):
    ids = torch.tensor(IDS)
    return model(input_ids=ids, labels=ids).loss.item()


@pytest.mark.parametrize("quantize", [pytest.param("none", marks=pytest.mark.thorough), "nf4"])
@pytest.mark.long
@pytest.mark.jax
def test_tunixs_trainer_trains_a_sharded_model_and_peft_loads_the_adapter(checkpoint, quantize):
    folder = checkpoint("gemma3_text-unusual")
    job = remote(through_tunix, accelerator="tpu-v5litepod", target="simulate")
    shape, held, logits, output = job(folder, quantize)
    assert shape == {"dp": 1, "fsdp": 2, "tp": 2}
    base, adapted = oracles.load(folder), oracles.load(folder, output)
    assert surprise(adapted) < surprise(base) - 0.3
    assert len(held) == 4
    assert 0 < min(held) <= max(held) < 0.3 * base.get_memory_footprint()
    if quantize == "none":
        np.testing.assert_allclose(logits, oracles.logits(adapted, IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_trls_trainer_trains_the_model_and_peft_loads_the_adapter(checkpoint, quantize):
    settings = {"name": checkpoint("llama"), "quantize": quantize, "dtype": "float32"}
    settings["add_tokens"] = [f"<{number}>" for number in range(9)]
    model = recipes.apply_lora(recipes.load_model(settings, engine="torch"), rank=4, dropout=0.1)
    assert isinstance(model, peft.PeftModel)
    rows = [{"prompt": row["prompt"], "completion": "<8>"} for row in tiny.ORDERS[:8]]
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(
            "trl",
            max_steps=6,
            learning_rate=1e-2,
            logging_steps=1,
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            save_strategy="no",
            report_to=[],
            loss_type="nll",
        ),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=recipes.load_tokenizer(settings),
    )
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history[:6]]
    assert losses[-1] < losses[0] - 1
    output = recipes.save_adapter(trainer.model, "adapter")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(output)
    ours, theirs = (
        peft.get_peft_model_state_dict(m, save_embedding_layers=False) for m in (model, loaded)
    )
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[key].cpu().float(), theirs[key]) for key in ours)
    assert any("trainable_tokens" in key for key in ours)
    [usage, *_] = recipes.memory_usage()
    assert 0 < usage.used_bytes <= usage.peak_bytes <= usage.limit_bytes
    with pytest.raises(errors.OutputError, match="not empty"):
        recipes.save_adapter(model, "adapter")


def test_an_adapter_passes_through_either_engine_unchanged(checkpoint, engine):
    folder = checkpoint("qwen3")
    adapted = oracles.train_adapter(folder, "peft", tiny.ORDERS[:2], target_modules=["v_proj"])
    base = recipes.load_model({"name": folder, "dtype": "float32"}, engine=engine)
    with pytest.raises(errors.ModelError, match="has no adapter"):
        recipes.save_adapter(base, "none")
    model = recipes.apply_lora(base, adapter="peft")
    saved = oracles.load(folder, recipes.save_adapter(model, "saved"))
    np.testing.assert_array_equal(oracles.logits(saved, IDS), oracles.logits(adapted, IDS))
    with pytest.raises(errors.ModelError, match="already"):
        recipes.apply_lora(model)


@pytest.mark.long
def test_a_torch_mesh_is_torchs_own():
    code = "from remotetune import recipes; m = recipes.build_mesh(engine='torch')\n"
    code += "print(type(m).__name__, *m.mesh_dim_names)"
    assert programs.python("-c", code) == "DeviceMesh dp fsdp tp"


def test_a_mesh_that_does_not_fit_or_a_strangers_model_is_refused():
    with pytest.raises(errors.ConfigError, match="tp=64 does not fit"):
        recipes.build_mesh(tp=64)
    with pytest.raises(errors.ModelError, match="not from load_model"):
        recipes.apply_lora(torch.nn.Linear(1, 1))


def test_a_saved_adapter_says_on_which_quantisation_it_was_trained(checkpoint, engine):
    base = recipes.load_model({"name": checkpoint("llama"), "quantize": "nf4"}, engine=engine)
    saved = recipes.save_adapter(recipes.apply_lora(base), "saved")
    assert Adapter.load(str(saved)).notes.quantize == "nf4"


def test_a_continued_adapter_keeps_its_tokenizer(tune, checkpoint):
    parent = tune(model={"add_tokens": ["<tool>"]}).adapter
    model = recipes.apply_lora(recipes.load_model(checkpoint("llama")), adapter=parent)
    saved = oracles.tokenizer_of(recipes.save_adapter(model, "saved"))
    assert saved.encode("<tool>", add_special_tokens=False) == [440]


@pytest.mark.long
def test_of_two_processes_one_saves_and_both_get_its_error(checkpoint):
    def work(folder, output):
        model = recipes.apply_lora(recipes.load_model(folder, engine="torch"))
        recipes.save_adapter(model, f"{output}/adapter")
        settings = {"model": folder, "train": {"steps": 1}, "samples": [], "engine": "torch"}
        with pytest.raises(errors.OutputError, match="not a writable folder"):
            recipes.sft(**settings, output=f"{folder}/config.json/run")
        return recipes.sft(**settings, output=f"{output}/run").metrics["steps"]

    job = remote(work, hosts=2, accelerator="cpu", target="simulate")
    assert job(checkpoint("llama"), os.getcwd()) == 1
    assert peft.PeftConfig.from_pretrained("adapter").r == 16
