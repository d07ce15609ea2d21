"""An adapter remembers its run."""

import datetime
import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from remotetune import cli, errors, recipes, run_tuning
from remotetune.recipes.config.sections import ModelConfig
from remotetune.recipes.data.schemas.row_schemas import question
from remotetune.recipes.files.hub import Repository
from remotetune.recipes.models import fingerprints, tensors
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.standalone_tokenizer import without_transformers
from tests import templates, tiny

PROMPTS = [row["prompt"] for row in tiny.ORDERS[30:32]]
ASKED = {"samples": PROMPTS, "sample_tokens": 6}
TRAIN = {"steps": 2, "batch_size": 2, "learning_rate": 1e-2}
MOODY = "{{ 'Mood: ' + (mood or 'calm') + '. ' }}" + tiny.CHATML
# Each stored setting, with what takes its place when it is not taken.
FORGOTTEN = {
    "system": ({}, {"system": ""}),
    "chat_template": ({"chat_template": "plain.jinja"}, {}),
    "chat_template_kwargs": ({}, {"chat_template_kwargs": {"mood": "calm"}}),
    "quantize": ({"quantize": "none"}, {}),
    "max_length": ({}, {"max_length": 999}),
}


@pytest.fixture
def everything():
    Path("moody.jinja").write_text(MOODY)
    Path("plain.jinja").write_text(tiny.CHATML)
    data = {"system": "Use ``` JSON.", "chat_template_kwargs": {"mood": "brisk"}, "max_length": 96}
    return {"model": {"chat_template": "moody.jinja", "quantize": "nf4"}, "data": data}


def copied_away(result):
    shutil.copytree(result.adapter, "copy")
    shutil.rmtree(result.output)
    return "copy"


def sampled(adapter, model=(), **options):
    return recipes.sample(dict(model), PROMPTS, adapter=adapter, max_new_tokens=6, **options)


def loss(adapter, model=(), data=(), **options):
    data = {"path": "eval.jsonl", **dict(data)}
    return recipes.evaluate(dict(model), data, adapter=adapter, **options)["eval_loss"]


def by_the_card(folder, prompt, tokens):
    code = Path(folder, "README.md").read_text().partition("```python")[2].partition("```")[0]
    code = code.replace("path/to/this/folder", str(folder)).replace(
        "'Your text here'", repr(prompt)
    )
    # bitsandbytes' kernel for such CPUs needs widths that 64 divides, and a tiny model has others.
    with mock.patch("bitsandbytes.nn.modules.has_avx512bf16", return_value=False):
        exec(code.replace("=256", f"={tokens}"), found := {})
    return found


def test_a_copied_adapter_gives_its_runs_loss_and_samples_with_no_argument(
    tune, engine, everything
):
    result = tune(engine=engine, train=TRAIN, **everything, **ASKED)
    adapter, expected = copied_away(result), result.metrics["eval_loss"]
    Path("moody.jinja").unlink()
    assert result.metrics["truncated_rows"] > 0
    assert loss(adapter, engine=engine) == pytest.approx(expected, abs=1e-4)
    assert sampled(adapter, engine=engine) == [sample.after for sample in result.samples]
    if engine == "torch":
        assert by_the_card(adapter, PROMPTS[0], 6)["answer"] == result.samples[0].after.lstrip()
        for name, (model, data) in FORGOTTEN.items():
            assert abs(loss(adapter, model, data) - expected) > 1e-3, name


@pytest.mark.long
def test_a_continued_run_takes_the_settings_to_its_host(tune, everything):
    parent = tune(train=TRAIN, **everything)
    data = {"path": "train.jsonl", "eval": "eval.jsonl"}
    settings = {"model": {"adapter": copied_away(parent)}, "data": data, "samples": []}
    settings |= {"train": TRAIN, "output": "child"}
    child = run_tuning(**settings)
    assert child.metrics["eval_loss_before"] == pytest.approx(parent.metrics["eval_loss"], abs=1e-4)
    assert recipes.sft(**settings) == child


def test_dpos_settings_and_reference_are_remembered(tune, engine):
    settings = {"dpo": {"beta": 0.7, "loss": "apo_zero"}, "engine": engine, "train": TRAIN}
    result = tune(task="dpo", model={"adapter": tune(train=TRAIN).adapter}, **settings)
    adapter, expected = copied_away(result), result.metrics["eval_loss"]
    assert loss(adapter, engine=engine) == pytest.approx(expected, abs=1e-4)
    if engine == "torch":
        assert abs(loss(adapter, dpo={"beta": 0.1}) - expected) > 1e-3
        assert abs(loss(adapter, reference="") - expected) > 1e-3


@pytest.mark.parametrize(
    ("data", "more"),
    [
        ({"template": False}, {}),
        ({}, {"system": "Use JSON."}),
        ({"system": "Use JSON."}, {"rank": 0}),
        ({"system": "Use JSON."}, {"merge": True}),
    ],
    ids=["no-template", "system-column", "every-weight", "merged"],
)
def test_a_result_is_asked_as_its_rows_were(tune, data, more):
    column = {key: more[key] for key in more.keys() & {"system"}}
    rows = [row | column for row in tiny.ORDERS[:8]]
    data = data | {"path": rows, "eval": tiny.write_rows("held.jsonl", rows[:2])}
    lora, merge = {"rank": more.get("rank", 4)}, more.get("merge", False)
    result = tune(data=data, lora=lora, merge=merge, train=TRAIN, **ASKED)
    model = {"name": result.output / "merged"} if merge else {}
    adapter, expected = None if merge else result.adapter, [one.after for one in result.samples]
    assert sampled(adapter, model) == expected
    assert sampled(adapter, model, template=True, system="") != expected
    bare = {"path": tiny.write_rows("bare.jsonl", tiny.ORDERS[:2])}
    assert loss(adapter, model, bare) == pytest.approx(result.metrics["eval_loss"], abs=1e-4)


def test_a_run_on_a_fully_tuned_model_takes_its_settings(tune):
    parent = tune(data={"system": "Use JSON."}, lora={"rank": 0})
    child = tune(model={"name": parent.adapter})
    assert child.metrics["eval_loss_before"] == pytest.approx(parent.metrics["eval_loss"], abs=1e-4)


def test_a_system_prompt_that_only_the_training_rows_have_serves_samples_alone(tune):
    rows = [row | {"system": "Use JSON."} for row in tiny.ORDERS[:4]]
    result = tune(data={"path": rows}, train=TRAIN, **ASKED)
    assert (
        sampled(result.adapter)
        == sampled(result.adapter, system="Use JSON.")
        == [one.after for one in result.samples]
    )
    assert loss(result.adapter) == pytest.approx(result.metrics["eval_loss"], abs=1e-4)
    assert by_the_card(result.adapter, PROMPTS[0], 6)["messages"][0] == templates.system(
        "Use JSON."
    )


def test_an_answer_marker_serves_another_file_of_texts(tune):
    rows = [{"text": f"{row['prompt']} => {row['completion']}"} for row in tiny.ORDERS[:4]]
    result = tune(
        data={"path": rows, "eval": tiny.write_rows("texts.jsonl", rows), "answer_marker": "=>"}
    )
    assert loss(result.adapter, data={"path": "texts.jsonl"}) == pytest.approx(
        result.metrics["eval_loss"], abs=1e-4
    )
    assert loss(result.adapter) > 0


def test_a_merged_dpo_model_is_compared_with_its_base_and_asks_for_a_parent(tune):
    first = tune(task="dpo", train=TRAIN, merge=True)
    assert loss(None, {"name": first.output / "merged"}) == pytest.approx(
        first.metrics["eval_loss"], abs=1e-4
    )
    second = tune(task="dpo", train=TRAIN, merge=True, model={"adapter": first.adapter})
    merged = {"name": second.output / "merged"}
    with pytest.raises(errors.ConfigError, match="had a parent adapter"):
        loss(None, merged)
    assert loss(None, merged, reference=first.adapter) == pytest.approx(
        second.metrics["eval_loss"], abs=1e-4
    )


def test_a_base_that_goes_during_a_run_costs_nothing_and_is_still_the_one_remembered(
    tune, checkpoint, monkeypatch
):
    shutil.copytree(checkpoint("llama"), "base")
    monkeypatch.setattr(
        "remotetune.recipes.training.progress.Progress.stepped",
        lambda *_: shutil.rmtree("base", ignore_errors=True),
    )
    result = tune(model={"name": "base"})
    shutil.copytree(checkpoint("llama"), "base")
    assert loss(result.adapter) == pytest.approx(result.metrics["eval_loss"], abs=1e-4)


def test_a_classifier_remembers_its_length_limit(tune):
    result = tune(task="classify", data={"max_length": 5}, train=TRAIN)
    text = tiny.LABELLED[0]["text"]
    first, second = recipes.predict({}, [text, f"{text} and more"], adapter=copied_away(result))
    assert first.probabilities == pytest.approx(second.probabilities)


def test_the_runs_end_tokens_stop_a_sample_though_the_base_has_lost_them(tune, checkpoint):
    shutil.copytree(checkpoint("llama"), "base")
    ends = {"eos_token_id": list(range(2, 400)), "num_beams": 3, "min_new_tokens": 4}
    Path("base/generation_config.json").write_text(json.dumps(ends))
    result = tune(model={"name": "base"}, **ASKED)
    assert by_the_card(result.adapter, PROMPTS[0], 6)["answer"] == result.samples[0].after.lstrip()
    Path("base/generation_config.json").unlink()
    assert (
        sampled(result.adapter)
        == [sample.after for sample in result.samples]
        != sampled(None, {"name": "base"})
    )


def test_changed_local_weights_are_refused_unless_that_is_meant(
    tune, interrupt, checkpoint, capsys, monkeypatch
):
    monkeypatch.setattr(fingerprints, "_SAMPLED_BYTES", 64)  # As a large file is to the real size.
    shutil.copytree(checkpoint("llama"), "base")
    model, train = {"name": "base"}, {"steps": 3, "batch_size": 2, "save_every": 1}
    result = tune(model=model, output="finished")
    interrupt(2, model=model, output="unfinished", train=train)
    weights = tensors.read(path := Path("base/model.safetensors"))
    before = fingerprints.sampled(base := Repository(str(path.parent.absolute()), None))
    weights["model.norm.weight"][0] += 1
    tensors.write(weights, path)
    assert fingerprints.sampled(base) == before

    for settings in ({"output": "finished"}, {"output": "unfinished", "train": train}):
        with pytest.raises(errors.OutputError, match=r"(?s)model\.weights.*check_base"):
            tune(model=model, **settings)
    uses = [
        lambda: sampled(result.adapter),
        lambda: loss(result.adapter, model),
        lambda: recipes.merge({}, result.adapter, "merged"),
        lambda: tune(model=model | {"adapter": result.adapter}),
        lambda: recipes.apply_lora(recipes.load_model("base"), adapter=result.adapter),
    ]
    for use in uses:
        with pytest.raises(errors.ModelError, match=r"have changed.*\n.*check_base to false"):
            use()
    words = ["sample", "--adapter", "finished", "--max-new-tokens", "1", "Hi"]
    assert cli.main([*words, "--model.check_base", "false"]) == 0
    capsys.readouterr()
    assert cli.main([*words, "--model", checkpoint("llama")]) == 0
    assert "other weights" not in capsys.readouterr().err
    assert cli.main([*words, "--model", str(shutil.copytree("base", "other"))]) == 0
    assert "other weights" in capsys.readouterr().err


def test_a_template_is_taken_from_another_model_and_counts_by_its_content(tune, checkpoint):
    tiny.tokenizer(MOODY).save_pretrained("donor")
    result = tune(model={"chat_template": "donor"}, output="run")
    assert (result.adapter / "chat_template.jinja").read_text() == MOODY
    Path("mine.jinja").write_text(MOODY, "utf-16")
    assert tune(model={"chat_template": "mine.jinja"}, output="run") == result
    Path("mine.jinja").write_text(tiny.CHATML)
    with pytest.raises(errors.OutputError, match=r"model\.chat_template"):
        tune(model={"chat_template": "mine.jinja"}, output="run")
    Path("broken.jinja").write_text("{% if %}")
    causes = {
        "no.jinja": "Cannot read",
        "broken.jinja": "refuses a plain",
        checkpoint("gpt2"): "has no chat",
    }
    for name, cause in causes.items():
        with pytest.raises(errors.ModelError, match=cause):
            tune(model={"chat_template": name})


@pytest.fixture
def base_model():
    """Its chat tokens share one row with other control tokens, as in many real base models."""
    import torch
    import transformers

    tokenizer = templates.tokenizer_for("gptoss")
    tokenizer.add_tokens([f"<|unused{n}|>" for n in range(8)], special_tokens=True)
    settings = tiny.CONFIGS["llama"] | {"vocab_size": len(tokenizer), "tie_word_embeddings": False}
    torch.manual_seed(0)
    network = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**settings | {"eos_token_id": 3})
    )
    network.lm_head.weight.data.normal_(0, 0.4)
    first = tiny.VOCABULARY - 8
    for table in (network.lm_head.weight.data, network.model.embed_tokens.weight.data):
        table[first:] = table[first].clone()
    network.save_pretrained("base")
    tokenizer.chat_template = templates.source("gptoss").replace(
        "{{- build_system_message() }}", ""
    )
    tokenizer.save_pretrained("base")
    return "base"


@pytest.mark.parametrize("engine", ["torch", pytest.param("jax", marks=pytest.mark.thorough)])
def test_untrained_chat_tokens_are_trained_so_that_the_model_answers_and_stops(
    base_model, engine, capsys
):
    answer = templates.bot("Yes", reasoning="It is")
    rows = [{"messages": [templates.user(f"Crate {n}?"), answer]} for n in range(4)]
    train = {"steps": 60, "learning_rate": 1e-2, "batch_size": 4}
    result = recipes.sft(
        model=base_model,
        data=rows,
        engine=engine,
        train=train,
        samples=["Crate 1?"],
        sample_tokens=48,
    )
    assert "<|return|> <|start|> are trained too" in capsys.readouterr().err
    assert (result.samples[0].after, by_the_card(result.adapter, "Crate 1?", 99)["answer"]) == (
        "Yes",
        "Yes",
    )
    [raw] = recipes.sample({}, ["Crate 1?"], adapter=result.adapter, returns="raw", engine="torch")
    assert (
        raw == "<|channel|>analysis<|message|>It is<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Yes"
    )


def test_a_resumed_run_goes_on_with_the_embeddings_that_it_trained(base_model, tune, interrupt):
    settings = {"model": {"name": base_model}, "train": TRAIN | {"steps": 3, "save_every": 1}}
    interrupt(2, output="run", **settings)
    resumed, whole = (
        tune(output=name, **settings).adapter / "adapter_model.safetensors"
        for name in ("run", "whole")
    )
    assert resumed.read_bytes() == whole.read_bytes()
    assert any("trainable_tokens" in name for name in tensors.read(resumed))


def test_a_template_writes_the_runs_first_day_at_a_resume_and_in_evaluation(
    tune, interrupt, monkeypatch
):
    Path("dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + tiny.CHATML)
    train = {"steps": 2, "batch_size": 2, "save_every": 1}
    settings = {"model": {"chat_template": "dated.jinja"}, "train": train, "output": "run"}
    with monkeypatch.context() as patched:
        then = SimpleNamespace(date=SimpleNamespace(today=lambda: datetime.date(2001, 2, 3)))
        patched.setattr("remotetune.recipes.models.model_info.datetime", then, raising=False)
        interrupt(2, **settings, engine="torch")
    result = tune(**settings, engine="torch")
    assert (
        json.loads((result.adapter / "remotetune.json").read_text())["template_date"]
        == "2001-02-03"
    )
    scores = recipes.evaluate({}, "eval.jsonl", adapter=result.adapter, engine="torch")
    assert scores["eval_loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-5)
    model = Model.open(ModelConfig(), str(result.adapter)).dated("2001-02-03")
    for encoder in (model.load_encoder(None), without_transformers(model).load_encoder(None)):
        assert encoder.decode(encoder.chat_prompt(question("a", None))).startswith("03 Feb 2001")
