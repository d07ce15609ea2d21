"""Exports in llama.cpp's own server, against transformers and PEFT."""

import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from remotetune import recipes
from tests import oracles, servers, templates, tiny
from tests.recipes.export import published
from tests.recipes.export.runs import DAY, QUESTION, SYSTEM, adapt, chat_tokens
from tests.templates import bot, system, user

pytestmark = pytest.mark.long

TOLERANCE = 2e-3
IDS = np.random.default_rng(0).integers(8, 400, 40).tolist()
IN_CI = ("llama3", "mistral", "qwen2", "qwen3", "gemma3_text", "gemma3")
NAMES = [
    pytest.param(name, marks=() if name in IN_CI else pytest.mark.thorough)
    for name in published.MODELS
]


def distance(server, model, ids=IDS):
    """The largest difference among the likeliest tokens' logprobs, after three prompts."""
    expected = torch.tensor(oracles.logits(model, [ids])[0]).log_softmax(-1)
    found = ((end, server.logprobs(ids[:end])) for end in (3, len(ids) // 2, len(ids)))
    return max(abs(x - expected[end - 1, n].item()) for end, top in found for n, x in top.items())


def check_prompts(server, tokenizer, **kwargs):
    asked, longer = [user(QUESTION)], [user("Tea."), bot("Yes."), user(QUESTION)]
    for sent, trained in (
        (asked, [system(SYSTEM), *asked]),
        (longer, [system(SYSTEM), *longer]),
        ([system("Be brief."), *longer], [system("Be brief."), *longer]),
        ([system(""), *asked], asked),
    ):
        assert server.prompt_tokens(sent) == chat_tokens(tokenizer, trained, **kwargs)


def lora_flags(path):
    """Those that the template's first line asks for."""
    flags = re.match(r"\{#- For llama-server: (.*) -#\}", Path(f"{path}.jinja").read_text())[1]
    return ["--lora", path, "--chat-template-file", f"{path}.jinja", *shlex.split(flags)]


@pytest.mark.parametrize("name", NAMES)
def test_the_server_has_pefts_logprobs_and_the_prompts_of_training(base, name, record_property):
    folder, kwargs = base(name), {"enable_thinking": False} if name == "qwen3" else {}
    notes = {"prompt_system": SYSTEM, "chat_template_kwargs": kwargs, "template_date": str(DAY)}
    model, tokenizer = adapt(folder, **notes), oracles.tokenizer_of(folder)
    tokenizer.chat_template = tokenizer.chat_template or (
        "<s>{% for m in messages %}{{ m.role.title() + ':\n' + m.content }}"
        "{{ '</s>' if m.role == 'assistant' }}{{ '\n\n' }}{% endfor %}{{ 'Assistant:\n' }}"
    )
    merged = recipes.export(folder, "adapter", "merged.gguf", dtype="f32")
    plain = recipes.export(folder, None, "base.gguf", dtype="f32")
    lora = recipes.export(folder, "adapter", "lora.gguf", format="gguf-lora", dtype="f32")
    for kind, arguments in {"gguf": [merged], "gguf-lora": [plain, *lora_flags(lora)]}.items():
        with servers.llama_cpp(*arguments) as server:
            record_property(kind, found := distance(server, model))
            assert found < TOLERANCE
            with model.disable_adapter():
                assert distance(server, model) > 100 * TOLERANCE
            check_prompts(server, tokenizer, **kwargs)


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("llama3", 4),
        pytest.param("smollm2", 4, marks=pytest.mark.thorough),
        pytest.param("gemma3_text", 4, marks=pytest.mark.thorough),
        pytest.param("qwen3", 0, marks=pytest.mark.thorough),
    ],
)
def test_a_run_with_new_tokens_gives_its_answer_and_stops(base, name, rank):
    new = [f"<size{number}>" for number in range(8)]
    rows = [{"prompt": "Tea <size7>", "completion": "One <size6> tea"}] * 2
    prompting = {"system": "Be brief.", "chat_template_kwargs": {"enable_thinking": False}}
    recipes.sft(
        model={"name": base(name), "dtype": "float32", "add_tokens": new},
        data={"path": tiny.write_rows("train.jsonl", rows), "eval": 0, **prompting},
        lora={"rank": rank},
        train={
            "steps": 30 if rank else 90,
            "batch_size": 1,
            "learning_rate": 2e-2 if rank else 3e-3,
        },
        samples=[],
        engine="torch",
        output="run",
    )
    [tuned] = [path for path in Path("run").iterdir() if path.name in ("adapter", "model")]
    model = oracles.load(tuned if not rank else recipes.merge({}, tuned, "merged"))
    ids = oracles.tokenizer_of(tuned).encode("".join(new) + " tea")
    with servers.llama_cpp(recipes.export({}, "run", "tuned.gguf", dtype="f32")) as server:
        assert distance(server, model, ids) < TOLERANCE
        assert server.answer("Tea <size7>", max_tokens=20) == "One <size6> tea"


def test_a_request_may_turn_thinking_off_if_the_run_did_not_say(base):
    tokenizer, asked = oracles.tokenizer_of(base("qwen3")), [user("Tea.")]
    with servers.llama_cpp(recipes.export(base("qwen3"), None, "a.gguf")) as server:
        for kwargs in ({}, {"enable_thinking": False}):
            expected = chat_tokens(tokenizer, asked, **kwargs)
            assert server.prompt_tokens(asked, chat_template_kwargs=kwargs) == expected


@pytest.mark.parametrize("name", ["mistral", pytest.param("qwen2", marks=pytest.mark.thorough)])
def test_a_run_on_plain_text_continues_the_users_message(base, name):
    adapt(base(name), prompt_format="text")
    tokenizer = oracles.tokenizer_of(base(name))
    ids = tokenizer.encode(QUESTION)
    with servers.llama_cpp(recipes.export(base(name), "adapter", "a.gguf", dtype="f32")) as server:
        assert server.prompt_tokens([user(QUESTION)]) == ids
        assert server.post("/tokenize", content=QUESTION, add_special=True)["tokens"] == ids
        forced = [[tokenizer.convert_tokens_to_ids("a"), 99]]
        assert server.answer(QUESTION, max_tokens=3, logit_bias=forced) == "aaa"


@pytest.mark.parametrize("format", ["gguf", "gguf-lora"])
def test_the_server_stops_at_each_end_token_of_the_run(base, format):
    tokenizer = oracles.tokenizer_of(base("qwen2"))
    ends = tokenizer.convert_tokens_to_ids(["<|stop|>", "<|im_end|>", "<s>", "<think>"])
    adapt(base("qwen2"), end_tokens=ends)
    arguments = [recipes.export(base("qwen2"), "adapter", "tuned.gguf", format=format)]
    if format == "gguf-lora":
        arguments = [recipes.export(base("qwen2"), None, "base.gguf"), *lora_flags(*arguments)]
    with servers.llama_cpp(*arguments) as server:
        stops = [
            server.post("/completion", prompt=IDS, n_predict=2, logit_bias=[[token, 99]])
            for token in (*ends, tokenizer.convert_tokens_to_ids("a"))
        ]
    assert [one["stop_type"] for one in stops] == ["eos"] * len(ends) + ["limit"]


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        ("Q4_K_M", 1.0),
        ("q8_0", 0.15),
        pytest.param("bf16", 0.1, marks=pytest.mark.thorough),
        pytest.param("f16", 0.01, marks=pytest.mark.thorough),
    ],
)
def test_a_smaller_dtype_is_near_the_adapter(dtype, tolerance, monkeypatch):
    monkeypatch.setenv("PATH", str(servers.llama_cpp_folder()), prepend=os.pathsep)
    model = adapt(tiny.save("llama", "base", intermediate_size=72))
    with servers.llama_cpp(recipes.export("base", "adapter", "out/a.gguf", dtype=dtype)) as server:
        assert distance(server, model) < tolerance
        with model.disable_adapter():
            assert distance(server, model) > tolerance
    assert os.listdir("out") == ["a.gguf"]


def test_the_context_ends_where_a_sliding_window_would_begin(capsys):
    model = oracles.load(tiny.save("mistral", "base", sliding_window=48))
    with servers.llama_cpp(recipes.export("base", None, "a.gguf", dtype="f32")) as server:
        assert distance(server, model) < TOLERANCE
        with pytest.raises(OSError, match="400"):
            server.logprobs(IDS * 2)
    assert "window's 48 tokens" in capsys.readouterr().err


@pytest.mark.thorough
@pytest.mark.parametrize(
    "template",
    [
        name
        for name in templates.NAMES
        if re.match(r"llama3|mistral(_v|$)|qwen2|qwen3(?!_\d)|gemma3?$|smollm|deepseek_r1", name)
        and not name.endswith("_training")
    ],
)
def test_the_server_applies_a_published_template_as_transformers_does(template):
    tokenizer = templates.tokenizer_for(template)
    tiny.save("llama", "base", vocab_size=len(tokenizer))
    tokenizer.save_pretrained("base")
    published.edit("base/remotetune.json", prompt_system=SYSTEM, template_date=str(DAY))
    with servers.llama_cpp(recipes.export("base", None, "a.gguf")) as server:
        check_prompts(server, tokenizer)
