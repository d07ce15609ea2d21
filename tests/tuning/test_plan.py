import json
import shutil
from pathlib import Path

import pytest

from remotetune import cli, errors, jobs, plan, recipes, run_tuning
from remotetune.execution.host.system import hardware
from remotetune.execution.targets.base import Placement
from remotetune.execution.targets.shell import ShellTarget
from remotetune.recipes import engines
from remotetune.recipes.engines import microbatching
from tests import programs, servers, tiny

GIB = 2**30


@pytest.fixture
def large():
    """Llama-3-8B's shape, with no weights, and rows that fill a bin."""
    tiny.tokenizer().save_pretrained("large")
    Path("large/config.json").write_text(json.dumps(tiny.LLAMA_8B))
    rows = [row | {"prompt": row["prompt"] * 20} for row in tiny.ORDERS[:40]]
    return {"model": {"name": "large"}, "data": rows, "accelerator": "l4"}


@pytest.mark.parametrize(
    ("task", "rows"), [("sft", tiny.ORDERS), ("dpo", tiny.PAIRS), ("classify", tiny.LABELLED)]
)
def test_the_plan_counts_what_the_run_does(task, rows, checkpoint, monkeypatch):
    settings = {
        "model": checkpoint("llama"),
        "data": {"path": rows[:21], "eval": 0, "max_length": 44},
        "train": {"steps": 7, "batch_size": 4, "micro_batch_tokens": 100},
        "samples": [],
    }
    planned, steps, backward = plan(**settings, task=task), [], microbatching.Microbatcher.backward

    def watched(self, engine, step, loss):
        microbatches = [batch for [batch] in step.groups]
        steps.append(
            [sum(e.tokens for e in step.examples), sum(b.tokens.size for b in microbatches)]
        )
        return backward(self, engine, step, loss)

    monkeypatch.setattr(microbatching.Microbatcher, "backward", watched)
    metrics = getattr(recipes, task)(**settings).metrics
    assert [planned.tokens, planned.packed_tokens] == list(map(sum, zip(*steps, strict=True)))
    assert (planned.steps, planned.truncated_rows) == (len(steps), metrics["truncated_rows"])
    assert planned.packing_saving > 0 and planned.fits


def test_an_8b_model_fits_an_l4_with_nf4_and_not_for_full_tuning(large):
    full = plan(**large, lora={"rank": 0})
    assert full.fits is False
    assert full.memory_parts["optimizer"] == 8 * 8_030_261_248
    large["model"]["quantize"] = "nf4"
    small = plan(**large | {"data": tiny.ORDERS})
    assert small.fits and 5 * GIB < small.memory_parts["weights"] < 7 * GIB


@pytest.mark.parametrize(
    "flags",
    [
        "--lora.rank 0",
        "--train.gradient_checkpointing false --train.micro_batch_tokens 4096",
        "--accelerator v5litepod-1",
    ],
)
def test_each_remedy_that_is_offered_fits(flags, large, capsys):
    words = ["plan", "--model", "large", "--data", tiny.write_rows("a.jsonl", large["data"])]
    words += ["--accelerator", "l4", *flags.split(), "--json"]
    assert cli.main(words) == 2
    printed = capsys.readouterr()
    remedies = json.loads(printed.out)["remedies"]
    assert "--accelerator" in remedies[-1] and len(remedies) > 1 and "--force" in printed.err
    for remedy in remedies:
        assert remedy in printed.err
        assert cli.main([*words, *remedy.partition("(")[0].split()]) == 0
        assert json.loads(capsys.readouterr().out)["fits"] is True
    assert cli.main([*words, "--force"]) == 0


def test_long_rows_are_kept_whole_and_the_plan_says_what_each_limit_would_lose(large, capsys):
    Path("large/config.json").write_text(
        json.dumps(tiny.LLAMA_8B | {"max_position_embeddings": 2**17})
    )
    sizes = [(100, 10)] * 5 + [(3000, 10)] * 3 + [(500, 9000)] * 2 + [(20_000, 10)]
    rows = [{"prompt": "~" * asked, "completion": "~" * answer} for asked, answer in sizes]
    settings = large | {"data": {"path": rows, "eval": 0}}
    settings["train"] = {"gradient_checkpointing": False}
    settings["model"]["quantize"] = "nf4"
    whole = plan(**settings)
    assert (whole.train_rows, whole.truncated_rows, whole.dropped_rows, whole.fits) == (
        11,
        0,
        0,
        False,
    )
    losses = {one.max_length: (one.truncated_rows, one.dropped_rows) for one in whole.length_limits}
    assert [losses[length] for length in (16384, 8192, 2048)] == [(0, 1), (2, 1), (2, 4)]
    for limit in whole.length_limits:
        cut = plan(**settings | {"data": settings["data"] | {"max_length": limit.max_length}})
        assert (cut.truncated_rows, cut.dropped_rows) == losses[limit.max_length]
        assert cut.memory_bytes <= limit.memory_bytes
    words = ["plan", "--model", "large", "--accelerator", "l4", "--data.eval", "0"]
    words += ["--train.gradient_checkpointing", "false"]
    assert cli.main([*words, "--data", tiny.write_rows("a.jsonl", rows)]) == 2
    assert "--data.max_length 2048 cuts 2 rows short and leaves out 4" in capsys.readouterr().err


def test_a_limit_cuts_a_classifiers_texts_and_leaves_none_out(large):
    Path("large/config.json").write_text(
        json.dumps(tiny.LLAMA_8B | {"max_position_embeddings": 2**17})
    )
    rows = [{"text": "~" * size, "label": size} for size in (10, 1023, 1024, 9000)]
    train = {"gradient_checkpointing": False}
    limits = plan(**large | {"data": rows}, task="classify", train=train).length_limits
    losses = {one.max_length: (one.truncated_rows, one.dropped_rows) for one in limits}
    assert (losses[8192], losses[1024]) == ((1, 0), (2, 0))


def test_a_run_that_does_not_fit_is_not_shipped_unless_it_is_forced(large):
    Path("large/model.safetensors").touch()
    settings = {**large, "lora": {"rank": 0}, "target": "simulate"}
    with pytest.raises(errors.DoesNotFitError, match=r"l4 has .*(?s:.*)--model\.quantize nf4"):
        run_tuning(**settings)
    assert jobs() == []
    run_tuning.submit(**settings, force=True).cancel()
    assert len(jobs()) == 1


def test_the_host_checks_its_own_memory_before_it_loads_weights(large, engine, monkeypatch):
    monkeypatch.setattr(engines, "load", lambda *_: pytest.fail("the weights were loaded"))
    huge = tiny.LLAMA_8B | {"num_hidden_layers": 3200}
    Path("large/config.json").write_text(json.dumps(huge))
    with pytest.raises(errors.DoesNotFitError, match="this machine has"):
        recipes.sft(**large, engine=engine)


def test_rows_that_only_the_host_has_are_checked_there(checkpoint):
    settings = {"model": checkpoint("llama"), "data": f"host:{Path('a.jsonl').absolute()}"}
    assert plan(**settings).steps is None
    tiny.write_rows("a.jsonl", [{"text": "a"}, {"text": ""}])
    with pytest.raises(errors.DataError, match=r"a\.jsonl has 1 bad row.*\n  line 2"):
        run_tuning(**settings)
    assert not any("Loaded" in line for line in jobs()[0].logs())


@pytest.mark.parametrize(
    ("change", "config", "error", "message"),
    [
        ({"lora": {"targets": "q_prj"}}, {}, errors.ConfigError, "Did you mean 'q_proj'"),
        ({"engine": "jax"}, {"hidden_act": "relu"}, errors.ModelError, "activation 'relu'"),
        ({"engine": "jax"}, {"rope_scaling": {"type": "dynamic"}}, errors.ModelError, "rope"),
        ({"output": "large/config.json/run"}, {}, errors.OutputError, "not a writable folder"),
        ({"push_to_hub": "me/tuned"}, {}, errors.ConfigError, "HF_TOKEN"),
    ],
)
def test_the_plan_refuses_what_would_fail_later(large, change, config, error, message):
    Path("large/config.json").write_text(json.dumps(tiny.LLAMA_8B | config))
    with pytest.raises(error, match=message):
        plan(**large, **change, target="ssh://nowhere.invalid")


@pytest.mark.parametrize("check", [plan, run_tuning])
@pytest.mark.parametrize(
    ("change", "setting"),
    [
        ({"engine": "torch"}, "engine"),
        ({"engine": "torch", "target": "ssh://nowhere.invalid", "force": True}, "engine"),
        ({"engine": "torch", "target": "gke://a/b/c?auto=tpu", "accelerator": "auto"}, "engine"),
        ({"engine": "torch", "target": "local", "accelerator": "auto"}, "engine"),
        ({"device": "cpu"}, "device"),
        ({"train": {"optimizer": "adamw_8bit"}}, "train.optimizer"),
        ({"mesh": {"pp": 2}}, "mesh.pp"),
    ],
)
def test_torch_is_refused_on_a_tpu(large, monkeypatch, check, change, setting):
    programs.write({"pci/0/vendor": "0x1ae0\n", "pci/0/device": "0x0063\n"})
    monkeypatch.setattr(hardware, "PCI_DEVICES", Path("pci"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(errors.ConfigError, match=f"is a TPU.*\n  Leave {setting} out"):
        check(**large | {"accelerator": "tpu-v5e-4", "target": "simulate"} | change)
    assert jobs() == []


def test_torch_is_refused_once_a_target_says_that_auto_is_a_tpu(large, monkeypatch):
    monkeypatch.setattr(ShellTarget, "place", lambda *_: Placement("tpu", 1, 1))
    with pytest.raises(errors.ConfigError, match="is a TPU"):
        run_tuning(**large | {"accelerator": "auto"}, engine="torch", target="ssh://a.invalid")


def test_a_chip_that_shows_two_devices_is_planned_as_two_halves(large):
    made = plan(**large | {"accelerator": "tpu-v3-8"}, mesh={"fsdp": 8}, target="simulate")
    assert (made.mesh["fsdp"], made.device_memory_bytes) == (8, 16 * GIB)


def test_a_model_without_weights_is_planned_and_not_shipped(large):
    settings = large | {"accelerator": "h200", "target": "simulate"}
    assert any("no weights" in note for note in plan(**settings).notes)
    with pytest.raises(errors.ModelError, match="no weights"):
        run_tuning(**settings)


def test_a_gated_model_needs_its_token_captured(checkpoint, monkeypatch):
    with servers.hub(gated=True) as (url, _, files):
        files.update({path.name: path.read_bytes() for path in Path(checkpoint("llama")).iterdir()})
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_HOME", str(Path("hub").absolute()))
        words = ["plan", "--model", "me/gated"]
        assert "accept its terms, set HF_TOKEN" in programs.command(*words).stderr
        Path(".env").write_text("HF_TOKEN=hf_writer\n")
        assert "the job would not get HF_TOKEN" in programs.command(*words).stderr
        assert programs.command(*words, "--capture-env-vars", "HF_*").returncode == 0


def test_the_data_command_shows_what_is_learned_and_what_repeats(checkpoint, capsys):
    rows = [{"question": "a\x1b[2J", "answer": "b"}, {"question": "c", "answer": "d"}] * 2
    others = tiny.write_rows("eval.jsonl", [{"prompt": text, "completion": "x"} for text in "Cz"])
    shutil.copytree(checkpoint("llama"), "model")
    words = ["data", tiny.write_rows("a.jsonl", rows), "--data.eval", others, "--model", "model"]
    assert cli.main([*words, "--color", "always"]) == 0
    shown = capsys.readouterr().out
    assert "assistant\n\x1b[1;32mb<|im_end|>\x1b[0m" in shown and "\x1b[2J" not in shown
    assert "2 (a.jsonl, line 3 repeats a.jsonl, line 1)" in shown
    assert "1 of 2 eval rows have the prompt of a training row" in shown
    assert cli.main([*words, "--json"]) == 0
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [line["learned"] for line in lines] == [["b<|im_end|>"], ["d<|im_end|>"]] * 2
