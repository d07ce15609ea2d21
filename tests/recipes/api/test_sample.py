import csv
import json
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from remotetune import errors, recipes
from remotetune.recipes.engines.generation import Reader
from remotetune.recipes.engines.torch.engine import TorchEngine
from tests import oracles, tiny

PROMPTS = ["Hi", tiny.ORDERS[0]["prompt"]]


def greedy(folder, prompt, tokens=12):
    ids = oracles.prompt_ids(oracles.tokenizer_of(folder), prompt)
    output = oracles.load(folder).generate(
        torch.tensor([ids]), max_new_tokens=tokens, do_sample=False
    )
    return output[0, len(ids) :].tolist()


@pytest.mark.parametrize("name", ["llama-scaled", "gemma3_text-unusual"])
def test_batched_greedy_answers_are_those_of_transformers(checkpoint, engine, name):
    """The prompts hold the end token, which is also the pad token, and outgrow the window."""
    folder = checkpoint(name)
    decode = oracles.tokenizer_of(folder).decode
    expected = [decode(greedy(folder, prompt), skip_special_tokens=True) for prompt in PROMPTS]
    model = {"name": folder, "dtype": "float32"}
    assert recipes.sample(model, PROMPTS, engine=engine, max_new_tokens=12) == expected


def test_an_answer_stops_at_any_end_token_of_the_generation_config(checkpoint, engine):
    folder = shutil.copytree(checkpoint("llama-scaled"), "model")
    tokens = greedy(folder, "Hi")
    stop = next(index for index in range(2, 12) if tokens[index] not in tokens[:index])
    Path(folder, "generation_config.json").write_text(
        json.dumps({"eos_token_id": [2, tokens[stop]]})
    )
    expected = oracles.tokenizer_of(folder).decode(tokens[:stop], skip_special_tokens=True)
    model = {"name": folder, "dtype": "float32"}
    assert recipes.sample(model, ["Hi"], engine=engine, max_new_tokens=12) == [expected]


def test_random_answers_follow_the_seed(checkpoint, engine):
    def answer(seed):
        options = {"temperature": 1.0, "top_p": 0.9, "top_k": 50, "max_new_tokens": 8}
        return recipes.sample(checkpoint("llama"), ["Hi"], engine=engine, seed=seed, **options)

    assert answer(1) == answer(1) != answer(2)


def test_a_long_prompt_does_not_shorten_the_answers_beside_it(checkpoint):
    def first_answer(*prompts):
        return recipes.sample(
            {"name": checkpoint("llama-scaled"), "dtype": "float32"}, prompts, max_new_tokens=20
        )[0]

    assert first_answer("Hi", "~" * 240) == first_answer("Hi")


def test_a_prompt_beyond_the_models_positions_is_refused(checkpoint):
    with pytest.raises(errors.ConfigError, match="takes 1 to 127"):
        recipes.sample(checkpoint("gpt2"), ["word " * 200])


def test_a_prompt_may_be_a_conversation_and_has_n_answers(checkpoint):
    folder = checkpoint("llama-scaled")
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Ho"), ("user", "Why?")]
    prompts = [[{"role": role, "content": text} for role, text in turns], "Hi"]
    first, second = oracles.answers(folder, prompts, 8)
    assert recipes.sample(folder, prompts, n=2, max_new_tokens=8) == [first, first, second, second]
    drawn = recipes.sample(folder, prompts[0], n=3, temperature=1, max_new_tokens=8)
    assert len(set(drawn)) == 3


def test_an_answer_ends_before_a_stop_text_and_is_generated_no_further(checkpoint, engine):
    folder = checkpoint("llama-scaled")
    whole = oracles.answers(folder, PROMPTS, 12)
    stops = [re.findall("[a-z]{2}", text[3:])[0] for text in whole]
    expected = [re.split("|".join(stops), text)[0] for text in whole]
    with mock.patch.object(
        Reader, "has_stopped", autospec=True, side_effect=Reader.has_stopped
    ) as spy:
        found = recipes.sample(folder, PROMPTS, engine=engine, stop=stops, max_new_tokens=100)
    assert found == expected
    assert max(len(call.args[2]) for call in spy.call_args_list) <= 12


def weather(city: str):
    """Looks up the weather.

    Args:
        city: Its name.
    """


def test_a_tuned_model_calls_a_tool_and_the_message_has_the_call(checkpoint):
    from transformers.utils import get_json_schema
    from trl.chat_template_utils import qwen3_chat_template

    Path("qwen3.jinja").write_text(qwen3_chat_template)
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    answer = {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [call]}
    row = {"messages": [{"role": "user", "content": "Rain?"}, answer]}
    folder = tiny.save("llama", "model", max_position_embeddings=1024)
    result = recipes.sft(
        model={"name": folder, "chat_template": "qwen3.jinja"},
        data={"path": [row | {"tools": [get_json_schema(weather)]}], "eval": 0},
        lora={"rank": 0},
        train={"steps": 80, "learning_rate": 1e-2},
        samples=[],
    )
    options = {"adapter": result.output, "tools": [weather], "stop": "Ask"}
    assert recipes.sample({}, ["Rain?"], returns="message", **options) == [answer]


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.txt", "Hi\n\nWhy, then?\n", {}),
        ("a.csv", 'Prompts of May\n\nID;Question\n1;Hi\n;\n2;"Why, then?"\n', {}),
        ("b.csv", 'text,answer\nHi,x\n"Why, then?",y\n', {}),
        (
            "b.jsonl",
            "\n".join(
                json.dumps(
                    {
                        "chosen": [
                            {"role": "user", "content": text},
                            {"role": "assistant", "content": "x"},
                        ],
                        "rejected": [],
                    }
                )
                for text in ("Hi", "Why, then?")
            ),
            {},
        ),
        ("a.tsv", "id\tfrage\n1\tHi\n2\tWhy, then?\n", {"prompt": "frage"}),
        ("a.json", '[{"instruction": "Hi", "output": "x"}, {"instruction": "Why, then?"}]', {}),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": "Hi"}, {"from": "gpt", "value": "x"}]}\n'
            '{"messages": [{"role": "user", "content": "Why, then?"}]}',
            {},
        ),
    ],
)
def test_a_file_of_prompts_in_any_format_gives_their_answers(checkpoint, name, text, columns):
    Path(name).write_text(text)
    folder, data = checkpoint("llama-scaled"), {"path": name, "columns": columns}
    expected = oracles.answers(folder, ["Hi", "Why, then?"], 4)
    assert recipes.sample(folder, data=data, max_new_tokens=4) == expected


@pytest.mark.parametrize(("marker", "named"), [("### Response:\n", None), ("=>", "=>")])
def test_a_texts_own_answer_is_no_part_of_its_prompt(checkpoint, marker, named):
    prompts = [f"{row['prompt']}\n{marker}" for row in tiny.ORDERS[:2]]
    rows = [{"text": f"{prompt}Some answer."} for prompt in prompts]
    data = {"path": rows, "answer_marker": named, "eval": 0}
    recipes.sft(model=checkpoint("llama"), data=data, samples=[], output="run")
    options = {"adapter": "run", "max_new_tokens": 4}
    assert recipes.sample({}, data=rows, **options) == recipes.sample({}, prompts, **options)


def test_the_data_sections_template_arguments_reach_the_template(checkpoint):
    Path("greets.jinja").write_text("{{ greeting }}" + tiny.CHATML)
    model = {"name": checkpoint("llama"), "chat_template": "greets.jinja"}
    kwargs = {"chat_template_kwargs": {"greeting": "Good morning to you all"}}
    found = recipes.sample(model, data={"path": [{"prompt": "Hi"}], **kwargs}, max_new_tokens=4)
    assert found == recipes.sample(model, ["Hi"], max_new_tokens=4, **kwargs)
    assert found != recipes.sample(model, ["Hi"], max_new_tokens=4)


def test_the_output_has_each_rows_columns_and_its_answer(checkpoint):
    rows = [{"id": 7, "prompt": 'Say "é",\nplease', "completion": "é", "tags": ["a"]}]
    options = {"data": rows, "max_new_tokens": 4}
    [answer] = recipes.sample(checkpoint("llama"), output="out/a.jsonl", **options)
    expected = rows[0] | {"reference": "é", "completion": answer}
    assert json.loads(Path("out/a.jsonl").read_text()) == expected
    with pytest.raises(errors.OutputError, match="exists"):
        recipes.sample(checkpoint("llama"), output="out/a.jsonl", **options)
    recipes.sample(checkpoint("llama"), output="out/a.CSV", **options)
    with open("out/a.CSV", newline="") as file:
        assert list(csv.DictReader(file)) == [expected | {"id": "7", "tags": '["a"]'}]
    assert sorted(os.listdir("out")) == ["a.CSV", "a.jsonl"]


def test_an_interrupted_file_goes_on_and_shows_its_progress(checkpoint, capsys):
    prompts = [row["prompt"] for row in tiny.ORDERS[:40]]
    options = {"max_new_tokens": 2, "temperature": 1}
    expected = recipes.sample(checkpoint("llama"), prompts, **options)
    assert "Answering: 40 of 40." in capsys.readouterr().err
    real = TorchEngine.prefill

    def prefill(self, batch, *rest):
        if len(batch) < 16:
            raise KeyboardInterrupt
        return real(self, batch, *rest)

    with mock.patch.object(TorchEngine, "prefill", prefill), pytest.raises(KeyboardInterrupt):
        recipes.sample(checkpoint("llama"), prompts, output="a.json", **options)
    for other in ({"seed": 1}, {"system": "Be brief."}, {"prompts": prompts[::-1]}):
        recipes.sample(
            checkpoint("llama"), output="a.json", **{"prompts": prompts} | options | other
        )
        assert "Going on" not in capsys.readouterr().err
        os.remove("a.json")
    assert recipes.sample(checkpoint("llama"), prompts, output="a.json", **options) == expected
    assert "after the 32 answers" in capsys.readouterr().err


def test_a_batch_that_runs_out_of_memory_is_halved(checkpoint):
    folder, real = checkpoint("llama-scaled"), TorchEngine.prefill

    def prefill(self, batch, *rest):
        if len(batch) > 1:
            raise RuntimeError("CUDA out of memory")
        return real(self, batch, *rest)

    with mock.patch.object(TorchEngine, "prefill", prefill):
        assert recipes.sample(folder, PROMPTS, max_new_tokens=4) == oracles.answers(
            folder, PROMPTS, 4
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "takes prompts or data"),
        ({"prompts": [[{"role": "assistant", "content": "Hi"}]]}, "Prompt 1: it does not end"),
        ({"prompts": ["Hi", 3]}, "Prompt 2: the messages are not"),
        ({"prompts": Path("a.txt")}, "name a file in data"),
        ({"prompts": ["Hi"], "n": 0}, "n is 0"),
        ({"prompts": ["Hi"], "stop": [""]}, "not empty"),
        ({"prompts": ["Hi"], "tools": [len]}, "The tool len cannot be described"),
        ({"prompts": ["Hi"], "tools": [weather], "template": False}, "need the chat template"),
        ({"prompts": ["Hi"], "output": "a.xlsx"}, "ends in one of"),
        ({"data": [{"a": "Hi", "b": "Ho"}]}, "--data.columns.prompt"),
    ],
)
def test_bad_arguments_are_refused(checkpoint, arguments, message):
    with pytest.raises(errors.InputError, match=message):
        recipes.sample(checkpoint("llama"), **arguments)
