"""GRPO with tools. A random model calls none, so a script stands for what it samples."""

import asyncio
import json

import numpy as np
import peft
import pytest
import torch

from remotetune import errors, plan
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.engines.torch.engine import TorchEngine
from remotetune.recipes.tasks import tool_use
from tests import oracles, templates
from tests.recipes.curves import column

BARRIER = asyncio.Barrier(2)


def tide(port: str) -> str:
    """Looks up high water.

    Args:
        port: A port.
    """
    return {"Hull": "At noon.<|im_end|>"}[port]


async def wind(port: str) -> int:
    """Looks up the breeze.

    Args:
        port: A port.
    """
    await asyncio.wait_for(BARRIER.wait(), 30)
    return 5


def call(name, port):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'port': port}})}\n</tool_call>"


# The turns of each completion of a group.
SCRIPTS = [
    [call("tide", "Hull"), call("wind", "Hull"), "Noon."],
    [call("tide", "Oz") + "\n" + call("fog", "Oz"), call("wind", "Oz"), "None."],
    ["No idea."],
]


@pytest.fixture
def scripted(tune, checkpoint, monkeypatch, tmp_path):
    """Each character is sampled as a token of its own, which the tokenizer would join."""
    tokenizer, turns, seen = oracles.tokenizer_of(checkpoint("qwen2")), [], []
    (template := tmp_path / "tools.jinja").write_text(templates.source("qwen2_5"))

    def prefill(self, prompts, uniforms, sampling):
        texts = [script[len(turns)] for script in SCRIPTS if len(script) > len(turns)]
        each = ([tokenizer.encode(x, add_special_tokens=False)[0] for x in text] for text in texts)
        rows = [iter([*ids, tokenizer.eos_token_id]) for ids in each]
        turns.append(prompts)
        return lambda live, steps: np.array([[next(rows[row])] for row in live])

    def reward(completions, completion_ids):
        seen[:] = completions, completion_ids
        return [float(len(one)) for one in completion_ids]

    def run(**grpo):
        monkeypatch.setattr(TorchEngine, "prefill", prefill)
        result = tune(
            "qwen2",
            task="grpo",
            model={"chat_template": template},
            data={"path": [{"prompt": [templates.user("Tide?")]}], "eval": 0},
            rewards=[reward],
            tools=[tide, wind],
            grpo={"num_generations": 3, "max_completion_length": 900, "beta": 0} | grpo,
            train={"steps": 1},
        )
        return result, turns[0][0], *seen

    return run


def test_results_and_errors_go_back_and_only_the_sampled_tokens_are_learned(scripted, checkpoint):
    result, prompt, completions, ids = scripted()
    tokenizer = oracles.tokenizer_of(result.adapter)
    assert "Looks up the breeze" in tokenizer.decode(prompt)
    results = [[x["content"] for x in turns if x["role"] == "tool"] for turns in completions]
    errors = "{'error': \"'Oz'\"}", "{'error': \"There is no tool 'fog'. The tools: tide, wind.\"}"
    assert results == [["At noon.<|im_end|>", "5"], [*errors, "5"], []]
    for turns, own in zip(completions, ids, strict=True):
        whole = tokenizer.apply_chat_template(
            [templates.user("Tide?"), *turns], [tide, wind], tokenize=False
        )
        assert tokenizer.decode(prompt + own) == whole.removesuffix("\n")
    # Three turns of the model's and two of results: one that spells an end token ends nothing.
    assert ids[0].count(tokenizer.eos_token_id) == 5

    base = oracles.load(checkpoint("qwen2"))
    model = peft.PeftModel.from_pretrained(base, result.adapter, is_trainable=True)
    for name, parameter in model.named_parameters():
        parameter.data *= "lora_B" not in name  # As the run began: its step has not moved A.
    rewards = np.array(list(map(len, ids)))
    advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
    count = sum(len(text) + 1 for script in SCRIPTS for text in script)
    for script, own, advantage in zip(SCRIPTS, ids, advantages, strict=True):
        whole, places = prompt + own, []
        for text in script:
            turn = [tokenizer.encode(x, add_special_tokens=False)[0] for x in text]
            after = places[-1] if places else len(prompt)
            start = next(n for n in range(after, len(whole)) if whole[n : n + len(turn)] == turn)
            places += range(start, start + len(turn) + 1)
        logprobs = model(input_ids=torch.tensor([whole])).logits[0].log_softmax(1)
        (-advantage / count * sum(logprobs[n - 1, whole[n]] for n in places)).backward()
    norm = torch.nn.utils.get_total_norm([x.grad for x in model.parameters() if x.requires_grad])
    assert column(result, "grad_norm") == pytest.approx([float(norm)], rel=1e-4)
    assert column(result, "completion_length") == [count / 3]


@pytest.mark.parametrize("limit", [{"max_turns": 1}, {"max_completion_length": 90}])
def test_a_completion_ends_at_its_calls_when_it_has_no_turn_or_room_left(scripted, limit):
    _, _, completions, _ = scripted(**limit)
    assert [len(turns) for turns in completions] == [1, 1, 1]
    assert completions[0][0]["tool_calls"][0]["function"]["arguments"] == {"port": "Hull"}


@pytest.mark.parametrize("name", templates.NAMES)
def test_results_follow_a_call_as_each_template_writes_them_or_it_is_refused(name):
    encoder, row = templates.codec_for(name), Row("A row", tools=templates.TOOLS)
    turn = templates.bot("", tool_calls=[templates.call("tide", "Hull")])
    asked, result = templates.user("Tide?"), templates.result("tide", "At noon.")
    try:
        tool_use.check_template(encoder, row)
    except errors.ConfigError:
        assert not encoder.template.dialect.takes_calls
        assert not name.startswith(("qwen3", "gemma4", "gptoss", "olmo3_instruct"))
        return
    called = Row("A row", None, (asked, turn), (1,), templates.TOOLS)
    [(before, _)] = encoder.sequences(encoder.prepared(called)[0])
    after = encoder.decode(tool_use.following(encoder, row, turn, [result]))
    whole = encoder.decode(encoder.chat_prompt([asked, turn, result], templates.TOOLS))
    ends = (encoder.decode([token]) for token in (before[-1], *encoder.end_tokens))
    written = encoder.decode(before[-8:-1])
    assert whole.endswith(tuple(written + end + after for end in ("", *ends)))
    assert not after.startswith(encoder.decode(before[-1:]))
    assert "At noon." in after
    assert "Hull" not in after


def test_a_template_with_no_calls_is_refused_by_the_plan(checkpoint):
    settings = {"data": [{"prompt": "Tide?"}], "rewards": ["json_valid"], "tools": [tide]}
    with pytest.raises(errors.ConfigError, match="cannot call tools with its chat template"):
        plan(task="grpo", model=checkpoint("llama"), **settings)
