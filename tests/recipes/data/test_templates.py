import collections
import datetime
import json

import numpy as np
import pytest

from remotetune import errors
from remotetune.recipes.data.templates.dialect import Dialect
from remotetune.recipes.data.tokenize import ChatEncoder
from remotetune.recipes.data.tokenized_dataset import TokenizedDataset, Tokenizing
from tests import templates, tiny
from tests.templates import TOOLS, bot, call, codec_for, learned, read, result, system, user

ASK, CALLS = user("When is high water?"), [call("tide", "Wrenport"), call("wind", "Skerry")]
RESULTS = [result("tide", "Twelve sharp"), result("wind", "Force four")]
# Each with the texts that have to be learned, and those that only have to be there.
ROWS = {
    "plain": ({"messages": [ASK, bot("At noon.")]}, ["At noon."], []),
    "turns": (
        {"messages": [system("Keep watch."), ASK, bot("At noon."), user("And low?"), bot("Dusk.")]},
        ["At noon.", "Dusk."],
        ["Keep watch.", "And low?"],
    ),
    "reasoning": (
        {"messages": [ASK, bot("At noon.", reasoning_content="The moon is full.")]},
        ["The moon is full.", "At noon."],
        [],
    ),
    "tools": (
        {"messages": [ASK, bot("", tool_calls=CALLS), *RESULTS, bot("At noon.")], "tools": TOOLS},
        ["Wrenport", "Skerry", "At noon."],
        ["Twelve sharp", "Force four", "Looks up high water", "Looks up the breeze"],
    ),
}


def by_transformers(tokenizer, messages, tools, **options):
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)
    except Exception:
        return ""


def prompts_of(example):
    """The tokens before each learned stretch."""
    return [
        seq.ids[:start].tolist()
        for seq in example.sequences
        for start in np.flatnonzero(np.diff(seq.learned.astype(int)) == 1) + 1
    ]


def outcome(encoder, kind, row):
    record, taught, shown = ROWS[kind]
    messages, tools, tokenizer = record["messages"], record.get("tools"), encoder.tokenizer
    texts = [ASK["content"], *taught, *shown]
    is_whole = all(text in by_transformers(tokenizer, messages, tools) for text in texts)
    try:
        example = encoder.example(row)
    except errors.DataError as error:
        assert not is_whole
        assert (kind, "leaves out tool calls" in str(error)) == ("tools", True)
        return "refused"
    for text in taught:
        assert text in "".join(learned(encoder, row))
    for text in texts:
        assert text in "".join(encoder.decode(seq.ids) for seq in example.sequences)
    prompts = prompts_of(example)
    for index in row.answers:
        sampled = encoder.chat_prompt(row.messages[:index], row.tools)
        assert sampled in prompts
        if is_whole:
            theirs = by_transformers(tokenizer, messages[:index], tools, add_generation_prompt=True)
            assert sampled == tokenizer.encode(theirs, add_special_tokens=False)
    last = example.sequences[-1].ids.tolist()
    written = last[len(prompts[-1]) :]
    assert encoder.written(written) == written[:-1]
    assert encoder.answer(written, prompts[-1]) == taught[-1]
    return "as transformers renders it" if is_whole else "given the template's form"


def test_every_template_of_trls_learns_a_row_after_its_sampling_prompt_or_says_why_not():
    rows, counts = read(*(record for record, *_ in ROWS.values())), collections.Counter()
    for name in templates.NAMES:
        encoder = codec_for(name)
        for kind, row in zip(ROWS, rows, strict=True):
            try:
                counts[kind, outcome(encoder, kind, row)] += 1
            except AssertionError as error:
                error.add_note(f"{name}, {kind}")
                raise
    print(len(templates.NAMES), "templates:", *sorted(counts.items()), sep="\n")
    assert counts["tools", "refused"] < len(templates.NAMES) / 3


@pytest.mark.parametrize(
    "answer",
    [
        *(bot("Noon.", **{key: "Moon."}) for key in ("reasoning_content", "reasoning", "thinking")),
        bot("<think>\nMoon.\n</think>\n\nNoon."),
        bot([{"type": "thinking", "thinking": "Moon."}, {"type": "text", "text": "Noon."}]),
    ],
    ids=["reasoning_content", "reasoning", "thinking", "inline", "part"],
)
def test_reasoning_is_learned_once_in_the_templates_own_markers_however_it_is_given(answer):
    [row] = read({"messages": [ASK, answer]})
    expected = {
        "qwen3": "<think>\nMoon.\n</think>\n\nNoon.<|im_end|>",
        "qwen3_8": "Moon.\n</think>\n\nNoon.<|im_end|>",
        "smollm2": "<think>\nMoon.\n</think>\n\nNoon.<|im_end|>",
        "deepseek_r1_distill": "Moon.\n</think>\n\nNoon.<\uff5cend▁of▁sentence\uff5c>",
        "gemma4": "<|channel>thought\nMoon.\n<channel|>Noon.<turn|>",
        "gemma4_v2": "<|channel>thought\nMoon.\n<channel|>Noon.<turn|>",
        "gptoss": "<|channel|>analysis<|message|>Moon.<|end|><|start|>assistant"
        "<|channel|>final<|message|>Noon.<|return|>",
    }
    assert {name: learned(codec_for(name), row)[0] for name in expected} == expected


def test_reasoning_in_a_templates_own_markers_stays_reasoning():
    [row] = read({"messages": [ASK, bot("<|channel>thought\nMoon.\n<channel|>Noon.")]})
    encoder = codec_for("gemma4")
    [seq] = encoder.example(row).sequences
    expected = "<|channel>thought\nMoon.\n<channel|>Noon.<turn|>"
    assert seq.ids[seq.learned].tolist() == encoder.tokenizer.encode(
        expected, add_special_tokens=False
    )


def test_reasoning_that_is_stripped_is_not_mistaken_for_the_same_word_in_the_answer():
    [row] = read({"messages": [ASK, bot("Noon.", reasoning="Noon")]})
    assert learned(codec_for("laguna_v3"), row)[0].count("Noon") == 2


def test_the_templates_arguments_apply_and_a_rows_own_go_over_them(capsys):
    record = {"messages": [ASK, bot("Noon.", reasoning="Moon.")]}
    rows = read(record, record | {"chat_template_kwargs": '{"enable_thinking": "False"}'})
    encoder = codec_for("gemma4_v10", enable_thinking=True)
    for row, thinks in zip(rows, (True, False), strict=True):
        theirs = encoder.tokenizer.apply_chat_template(
            [ASK], add_generation_prompt=True, enable_thinking=thinks
        )
        assert prompts_of(encoder.example(row)) == [theirs["input_ids"]]
    TokenizedDataset.of(rows, Tokenizing(encoder.example, encoder.key, 999, False), "training")
    assert "in 1 of 2 training rows an answer has reasoning" in capsys.readouterr().err
    with pytest.raises(errors.DataError, match="cannot hold 'chat_template'"):
        read(record | {"chat_template_kwargs": {"chat_template": "mine"}})


@pytest.mark.parametrize("name", ["gemma", "gemma3", "gptoss", "mistral_v3", "deepseek_r1_distill"])
def test_each_system_or_developer_message_reaches_the_last_prompt(name):
    first, second, third = system("Be brief."), system("Use English."), system("Now be kind.")
    turns = [
        first,
        second | {"role": "developer"},
        ASK,
        bot("Noon."),
        third,
        user("So?"),
        bot("Go."),
    ]
    encoder = codec_for(name)
    text = encoder.decode(encoder.example(read({"messages": turns})[0]).sequences[-1].ids)
    assert [text.count(one["content"]) for one in (first, second, third)] == [1, 1, 1]


def test_a_template_for_one_call_a_turn_gets_each_call_before_its_own_result():
    encoder = codec_for("gptoss")
    [row] = read({"messages": [ASK, bot("", tool_calls=CALLS), *RESULTS[::-1], bot("Noon.")]})
    in_turn = [
        ASK,
        bot("", tool_calls=CALLS[:1]),
        RESULTS[0],
        bot("", tool_calls=CALLS[1:]),
        RESULTS[1],
    ]
    theirs = encoder.tokenizer.apply_chat_template([*in_turn, bot("Noon.")])["input_ids"]
    assert [seq.ids.tolist() for seq in encoder.example(row).sequences] == [theirs]


def test_results_without_ids_are_named_after_their_own_calls():
    calls = [{"function": one["function"]} for one in CALLS]
    results = [{"role": "tool", "content": one["content"]} for one in RESULTS]
    encoder = codec_for("gemma4")
    rows = read(
        {"messages": [ASK, bot("", tool_calls=calls), *results, bot("Noon.")]},
        {"messages": [ASK, bot("", tool_calls=CALLS), *RESULTS, bot("Noon.")]},
    )
    bare, named = (encoder.decode(encoder.example(row).sequences[-1].ids) for row in rows)
    assert bare == named


def test_a_template_that_insists_on_ids_of_nine_characters_gets_them():
    encoder = codec_for("qwen2_5")
    encoder.tokenizer.chat_template = (
        "{% for m in messages %}{% for c in m.tool_calls or [] %}"
        "{{ raise_exception('Nine') if c.id | length != 9 }}{% endfor %}{% endfor %}"
    ) + templates.source("qwen2_5")
    [row] = read({"messages": [ASK, bot("", tool_calls=[CALLS[0] | {"id": "call_1"}])]})
    assert "Wrenport" in learned(encoder, row)[0]


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3_coder", "phi4_mini", "smollm2"])
def test_a_tool_with_only_a_name_reaches_the_prompt(name):
    encoder = codec_for(name)
    [row] = read({"messages": [ASK, bot("Noon.")], "tools": [{"name": "ring_bell"}]})
    assert "ring_bell" in encoder.decode(encoder.example(row).sequences[0].ids)


@pytest.mark.parametrize(
    ("name", "turns", "part"),
    [
        ("llama3_1", [bot("A", tool_calls=CALLS[:1])], "text beside a tool call"),
        ("gptoss", [bot("", tool_calls=CALLS)], "several tool calls"),
        ("smollm2", [bot("", tool_calls=CALLS, weight=0), *RESULTS, bot("A")], "tool calls"),
        ("mistral_v3", [bot("A"), result("tide", "1"), bot("B")], "a tool's result"),
    ],
)
def test_a_part_that_has_no_place_is_named(name, turns, part):
    with pytest.raises(
        errors.DataError, match=f"line 1: the model's chat template leaves out {part}"
    ):
        codec_for(name).example(read({"messages": [ASK, *turns]})[0])


def test_a_text_that_only_some_rows_lose_is_noticed():
    encoder = codec_for("smollm2")
    encoder.tokenizer.chat_template = tiny.CHATML.replace("m['content']", "m['content'][:30]")
    with pytest.raises(errors.DataError, match="leaves out a message of the user's"):
        encoder.example(
            read({"prompt": "A question that goes on and on and ends", "completion": "a"})[0]
        )


@pytest.mark.parametrize(
    ("name", "declared", "ends"),
    [
        ("glm4moe", ["<|user|>", "<|observation|>"], ["<|observation|>", "<|user|>"]),
        ("glm4_7", [], ["<|observation|>", "<|user|>"]),
        ("gptoss", [], ["<|call|>", "<|return|>"]),
        ("gemma4", ["<turn|>"], ["<|tool_response>", "<turn|>"]),
        ("inkling", [], ["<|content_model_end_sampling|>"] * 2),
    ],
)
def test_a_call_and_an_answer_each_end_with_their_own_token(name, declared, ends):
    encoder = codec_for(name, declared)
    rows = read(
        *({"messages": [ASK, one]} for one in (bot("", tool_calls=CALLS[:1]), bot("Noon.")))
    )
    last = [encoder.example(row).sequences[0].ids[-1] for row in rows]
    assert encoder.tokenizer.convert_ids_to_tokens(last) == ends
    assert set(last) <= set(encoder.end_tokens)


def test_a_tag_before_the_declared_end_is_learned_and_is_no_part_of_a_sample():
    encoder = codec_for("cohere2", ["<|END_OF_TURN_TOKEN|>"])
    [row] = read({"prompt": "When?", "completion": "Noon."})
    assert learned(encoder, row) == ["Noon.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]
    [seq] = encoder.example(row).sequences
    assert encoder.answer(seq.ids[seq.learned].tolist(), seq.ids[~seq.learned].tolist()) == "Noon."


@pytest.mark.parametrize(
    ("name", "written"),
    [("gptoss", "<|channel|>analysis<|message|>Hm"), ("qwen3", "<think>Hm"), ("glm5", "Hm")],
)
def test_reasoning_that_has_not_ended_is_not_given_as_the_answer(name, written):
    encoder = codec_for(name)
    ids = encoder.tokenizer.encode(written, add_special_tokens=False)
    assert encoder.answer(ids, encoder.chat_prompt([ASK])) == "<think>Hm"


def test_no_token_spans_the_end_of_the_prompt():
    tokenizer = tiny.tokenizer(
        "{% for m in messages %}{{ m.content }}"
        "{{ ' ' if m.role == 'user' else eos_token }}{% endfor %}"
    )
    encoder = ChatEncoder(tokenizer, end_tokens=[], max_length=None, context=99, embeddings=999)
    [row] = read({"prompt": "Send it", "completion": "office"})
    assert tokenizer.tokenize("Send it office")[-1] == "Ġoffice"
    [seq] = encoder.example(row).sequences
    assert seq.ids[~seq.learned].tolist() == tokenizer.encode("Send it ", add_special_tokens=False)
    assert encoder.decode(seq.ids) == "Send it office<|im_end|>"


@pytest.mark.parametrize("name", ["qwen2_5", "deepseekv3_v2"])
def test_arguments_are_learned_as_one_object_however_they_are_spelled(name):
    arguments = {"port": "Wrén", "depth": 1.5}
    text = json.dumps(arguments, ensure_ascii=False)
    spellings = [arguments, text, json.dumps(text), json.dumps(arguments), repr(arguments)]
    calls = [{"name": "tide", "arguments": one} for one in spellings]
    rows = read(*({"messages": [ASK, bot(None, tool_calls=[one])]} for one in calls))
    [same] = {learned(codec_for(name), row)[0] for row in rows}
    assert text in same


def test_reasoning_that_has_only_its_end_tag_is_not_learned_as_the_answer():
    rows = read(
        *(
            {"messages": [ASK, one]}
            for one in (bot("Hm\n</think>\n\nNo."), bot("No.", reasoning="Hm"))
        )
    )
    inline, apart = (learned(codec_for("gptoss"), row) for row in rows)
    assert inline == apart


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3"])
def test_parameters_with_no_schema_around_them_reach_the_prompt(name):
    tool = {"name": "f", "description": "d", "parameters": {"harbour": {"type": "string"}}}
    encoder = codec_for(name)
    [row] = read({"messages": [ASK, bot("Noon.")], "tools": [tool]})
    assert "harbour" in encoder.decode(encoder.example(row).sequences[0].ids)


def test_results_are_shown_in_the_order_of_their_calls():
    encoder = codec_for("qwen2_5")
    [row] = read({"messages": [ASK, bot("", tool_calls=CALLS), *RESULTS[::-1], bot("Noon.")]})
    text = encoder.decode(encoder.example(row).sequences[0].ids)
    assert text.index("Twelve sharp") < text.index("Force four")


@pytest.mark.parametrize("name", ["gemma4", "muse_spark"])
@pytest.mark.parametrize("one", [CALLS[0], CALLS[0]["function"]], ids=["id", "no-id"])
def test_a_result_with_no_name_or_id_belongs_to_the_only_call(name, one):
    turns = [ASK, bot("", tool_calls=[one]), {"role": "tool", "content": "Twelve"}, bot("Noon.")]
    encoder = codec_for(name)
    text = encoder.decode(encoder.example(read({"messages": turns})[0]).sequences[-1].ids)
    assert "tide" in text.partition("Wrenport")[2].partition("Twelve")[0]


def test_a_greeting_for_which_there_is_no_prompt_is_shown_and_not_learned():
    encoder = codec_for("qwen3_5_nothink")
    [row] = read({"messages": [system("Be kind."), bot("Ahoy."), ASK, bot("Noon.")]})
    assert learned(encoder, row) == ["Noon.<|im_end|>"]
    assert "Ahoy." in encoder.decode(encoder.example(row).sequences[0].ids)


def test_a_long_conversation_is_rendered_only_as_far_as_its_length_limit(monkeypatch):
    encoder, renderings = codec_for("qwen3"), []
    encoder.max_length = 64
    [row] = read({"messages": [ASK, bot("Noon.", reasoning="Hm")] * 200})
    real = encoder.tokenizer.apply_chat_template
    monkeypatch.setattr(
        encoder.tokenizer,
        "apply_chat_template",
        lambda *a, **k: renderings.append(1) or real(*a, **k),
    )
    assert encoder.example(row).truncated
    assert len(renderings) < 50


@pytest.mark.parametrize("form", ["%d %b %Y", "%A, %B %-d", "100%% on %%Y%j %H:%M", "today", "5%"])
@pytest.mark.parametrize("start", ["", "\n", "  {% if true %}\n{% endif %}"])
def test_a_template_reads_the_runs_date_as_python_writes_it(form, start):
    tokenizer, messages = tiny.tokenizer(), [user(form)]
    tokenizer.chat_template = start + "|"
    before = tokenizer.apply_chat_template(messages, tokenize=False)
    dated = "|{% if strftime_now is defined %}{{ strftime_now(messages[0].content) }}{% endif %}"
    tokenizer.chat_template = {"default": start + dated + "{{ messages[1:] or '' }}"}
    dialect = Dialect(tokenizer, {}, "2001-02-03")
    assert dialect.render(messages) == before + datetime.date(2001, 2, 3).strftime(form)
