import collections
import functools
import json
import re
import time

import pytest
from tokenizers import decoders

from remotetune import errors
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.templates.dialect import call_id
from remotetune.recipes.data.tokenize import ChatEncoder
from tests import templates, tiny
from tests.templates import bot, user

ASK = user("When is high water?")
ARGUMENTS = {
    "code": "  print('Wrén \"x\"')\n\ta\\nb, c=1 🌊\n",
    "count": -2,
    "depth": 1.5e-7,
    "digits": "12",
    "empty": "",
    "flag": False,
    "items": [True, None, {"a key": "é'\n\"", "more": []}],
    "object": {"é": {}},
}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
_PROPERTIES = {
    key: {"type": _TYPES.get(type(value), "object"), "description": "Any"}
    for key, value in ARGUMENTS.items()
}


def tool(name, properties=_PROPERTIES):
    parameters = {"type": "object", "properties": properties}
    function = {"name": name, "description": "Any", "parameters": parameters}
    return {"type": "function", "function": function}


def call(name, /, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


TOOLS = [tool("tide"), tool("wind")]
TIDE, WIND = call("tide", count=1), call("wind")
MESSAGES = {
    "plain": bot("At noon."),
    "reasoning": bot("At noon.", reasoning_content="The moon.\nIt is full."),
    "call": bot("", reasoning_content="Ask.", tool_calls=[call("tide", **ARGUMENTS)]),
    "calls": bot("", tool_calls=[WIND, call("tide", digits="7", count=7)]),
    "text and call": bot("Let me see.", tool_calls=[TIDE]),
}
# These write the text beside a call on the channel for reasoning, where it is read as reasoning.
TEXT_AS_REASONING = {"gptoss", "gptoss_training"}
# Compiling all the templates takes too long for CI. Of the revisions, these change the syntax.
_REVISIONS = ("deepseekv3_v5", "gemma4_v10", "lfm2_2_5_v3", "lfm2_2_5_vl_v2", "qwen3_coder_v2")
ORIGINALS = [n for n in templates.NAMES if n in _REVISIONS or not re.search(r"_training|_v\d+$", n)]
SYNTAXES = [
    *("qwen3", "llama3_1", "mistral_large_4", "gptoss", "qwen3_coder", "glm4moe"),
    *("deepseekv4_1_flash", "lfm2_2_5", "olmo3_instruct", "gemma4"),
]
codec_for = functools.cache(templates.codec_for)


def taught(encoder, message):
    """The tokens that training learns for it, and those of its prompt."""
    [seq] = encoder.example(Row("A row", None, (ASK, message), (1,), TOOLS)).sequences
    return seq.ids[seq.learned].tolist(), seq.ids[~seq.learned].tolist()


def tokens(encoder, text):
    return encoder.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def parsed(name, text, tools=TOOLS):
    encoder = codec_for(name)
    return encoder.message(tokens(encoder, text), encoder.chat_prompt([ASK], tools), tools)


def exactly(message):
    """Python takes True for 1, and 1 for 1.0."""
    return json.dumps(message, sort_keys=True, ensure_ascii=False)


@pytest.mark.parametrize(
    "names",
    [ORIGINALS, pytest.param(templates.NAMES, marks=pytest.mark.thorough)],
    ids=["originals", "all"],
)
def test_the_tokens_that_training_learns_are_read_back_as_their_message(names):
    counts = collections.Counter()
    for name in names:
        encoder = codec_for(name)
        for kind, message in MESSAGES.items():
            try:
                ids, prompt = taught(encoder, message)
            except errors.DataError as error:
                assert re.search("leaves out .*tool call", str(error)), (name, kind)
                continue
            expected = message
            if kind == "text and call" and name in TEXT_AS_REASONING:
                expected = message | {"content": "", "reasoning_content": message["content"]}
            got = encoder.message([*ids, ids[-1], 0], prompt, TOOLS)
            # A template that needs ids is given ours, which the model then writes.
            for number, found in enumerate(got.get("tool_calls", ())):
                assert found.pop("id", call_id(number)) == call_id(number)
            assert exactly(got) == exactly(expected), (name, kind)
            counts[kind] += expected is message
    print(len(names), "templates:", dict(counts))
    assert min(counts.values()) > len(names) / 2


def test_the_message_is_the_one_that_trl_parses():
    from trl.chat_template_utils import add_response_schema, parse_response

    # No text here has space around it, which TRL strips.
    tide = call("tide", code="Wrén\nport", count=2, items=[1, {"a": "b"}])
    messages = [MESSAGES["plain"], bot("", tool_calls=[tide])]
    compared = []
    for name in (*SYNTAXES, "qwen2_5", "qwen3_5_nothink", "nemotron_3_nano", "deepseekv3"):
        encoder = codec_for(name)
        try:
            tokenizer = add_response_schema(encoder.tokenizer)
        except ValueError:  # TRL knows some templates only with a newer transformers.
            continue
        compared.append(name)
        for message in messages:
            ids, prompt = taught(encoder, message)
            theirs = parse_response(tokenizer, ids, prefix=prompt, tools=TOOLS)
            ours = encoder.message(ids, prompt, TOOLS)
            assert ours.get("tool_calls") == theirs.get("tool_calls"), name
            assert ours["content"] == theirs["content"].strip(), name
    assert {"qwen3", "llama3_1", "gptoss", "glm4moe", "qwen3_coder"} <= set(compared)


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_call_that_is_cut_off_anywhere_is_whole_or_stays_as_text(name):
    encoder, calls = codec_for(name), [call("tide", digits="7", count=12)]
    ids, prompt = taught(encoder, bot("", tool_calls=calls))
    for count in range(len(ids)):
        message = encoder.message(ids[:count], prompt, TOOLS)
        answer = encoder.answer(ids[:count], prompt)
        if "tool_calls" in message:
            assert message["tool_calls"] == calls
        elif not answer.startswith("<think>"):
            assert message == bot(answer)


@pytest.mark.parametrize("name", SYNTAXES)
def test_the_message_can_be_appended_to_the_conversation(name):
    encoder = codec_for(name)
    message = encoder.message(*taught(encoder, MESSAGES["call"]), TOOLS)
    turns = [ASK, message, {"role": "tool", "content": "Twelve sharp"}]
    later = encoder.decode(encoder.chat_prompt(turns, TOOLS))
    assert re.search("(?s)When is high water.*Wrén.*Twelve sharp", later)


@pytest.mark.parametrize(
    ("name", "written"),
    [("gptoss", "<|channel|>analysis<|message|>Hm"), ("qwen3", "<think>\nHm"), ("glm5", "Hm")],
)
def test_reasoning_that_has_not_ended_leaves_no_content(name, written):
    assert parsed(name, written) == bot("", reasoning_content="Hm")


def test_a_call_within_reasoning_is_no_call():
    thought = '<tool_call>{"name": "wind", "arguments": {}}</tool_call>'
    assert parsed("qwen3", f"<think>{thought}</think>No.") == bot("No.", reasoning_content=thought)


@pytest.mark.parametrize(
    ("name", "written"),
    [
        *(
            ("qwen3", f"<tool_call>{body}</tool_call>")
            for body in (
                '{"name": "tide", "arguments": {"count": }}',
                '{"name": "tide", "arguments": [1]}',
                '{"name": "tide", "count": 1}',
                '{"name": 7, "arguments": {}}',
                '{"name": "tide", "arguments": {"depth": NaN}}',
                '{"name": "tide", "arguments": {"code": "\\ud83c"}}',
                '{"name": "tide", "arguments": {"items": ' + "[" * 200 + "]" * 200 + "}}",
            )
        ),
        ("glm4moe", "<tool_call>I would rather not</tool_call>"),
        ("glm4moe", "<tool_call>tide<arg_key>count</arg_key></tool_call>"),
        (
            "qwen3_coder",
            "<tool_call><function=tide><parameter=code>a<parameter=count>1</parameter>"
            "</function></tool_call>",
        ),
        ("olmo3_instruct", "<function_calls>tide(1, count=2)</function_calls>"),
        ("olmo3_instruct", "<function_calls>tide(count=len('a'))</function_calls>"),
        ("olmo3_instruct", "<function_calls>tide(code='\\x')</function_calls>"),
    ],
    ids=lambda value: value[:60],
)
def test_a_malformed_call_stays_as_text(name, written):
    assert parsed(name, written) == bot(written)


def test_a_malformed_call_costs_none_of_the_calls_around_it():
    good, bad = '<tool_call>{"name": "wind"}</tool_call>', '<tool_call>{"name": "ti</tool_call>'
    expected = bot(f"First.\n{bad}\nLast.", tool_calls=[WIND, WIND])
    assert parsed("qwen3", f"First.\n{good}\n{bad}\n{good}\nLast.") == expected


@pytest.mark.parametrize(
    ("written", "tools"),
    [
        ('{"name": "Ada", "parameters": {}}', TOOLS),
        ('{"name": "tide", "parameters": {}}', None),
        ('{"name": "tide", "height": 3}', TOOLS),
        ('{"name": "tide", "parameters": {}} is how to ask.', TOOLS),
        ("[1, 2]", TOOLS),
    ],
)
def test_bare_json_is_an_answer_unless_it_is_all_a_call_to_one_of_the_tools(written, tools):
    assert parsed("llama3_1", written, tools) == bot(written)


@pytest.mark.parametrize(
    ("name", "written", "content"),
    [
        (
            "llama3_1",
            '<|python_tag|>{"type":"function","name":"tide","parameters":{"count":1}}',
            "",
        ),
        ("qwen3", '<tool_call>{"arguments": "{\\"count\\": 1}", "name": "tide"}</tool_call>', ""),
        ("gemma4", "Wait.<|tool_call>call:tide{ count: 1 }<tool_call|>", "Wait."),
        (
            "gptoss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"count":1}',
            "Wait.",
        ),
    ],
    ids=["llama", "qwen", "gemma", "gptoss"],
)
def test_a_call_is_read_as_the_model_writes_it_where_its_template_differs(name, written, content):
    assert parsed(name, written) == bot(content, tool_calls=[TIDE])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "str, optional"}, "12", "12"),
        ({"type": "List[str]"}, "['a']", ["a"]),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({}, "12", 12),
        ({}, "12 knots", "12 knots"),
        ({}, "NaN", "NaN"),
    ],
)
def test_a_tagged_value_takes_its_type_from_the_tools_schema(schema, text, value):
    written = f"<tool_call>tide<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
    message = parsed("glm4moe", written, [tool("tide", {"a": schema})])
    assert exactly(message["tool_calls"]) == exactly([call("tide", a=value)])


def test_text_that_only_spells_a_special_token_is_kept_and_frames_nothing():
    encoder = codec_for("gemma4")
    spelled = "<|tool_call>call:wind{}<tool_call|>"
    message = bot(spelled, tool_calls=[call("tide", code='a<|"|>}<tool_call|><turn|>')])
    assert encoder.message(*taught(encoder, message), TOOLS) == message


def test_a_space_after_a_special_token_survives_a_decoder_that_strips_a_texts_first():
    encoder = templates.codec_for("qwen3")
    as_llamas = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1, 0)])
    encoder.tokenizer.backend_tokenizer.decoder = as_llamas
    ids = tokens(encoder, "<think>Hm</think>At<s> noon.")
    assert encoder.message(ids, encoder.chat_prompt([ASK]))["content"] == "At noon."


_NEW_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}CALL{% endfor %}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def encoder_writing(form):
    tokenizer = tiny.tokenizer(_NEW_TEMPLATE.replace("CALL", form))
    return ChatEncoder(tokenizer, end_tokens=[], max_length=None, context=9999, embeddings=999)


@pytest.mark.parametrize(
    "form",
    [
        "{{ '[CALLS] [' if loop.first else ', ' }}{{ dict(c.function, id=c.id) | tojson }}"
        "{{ ']' if loop.last }}",
        "[CALL]{{ c.function.name }}[ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}",
        "<use n={{ loop.index }} id={{ c.id }}>{{ c.function.name }}:"
        "{% for k, v in c.function.arguments.items() %} --{{ k }}={{ v | tojson }}"
        "{% endfor %}</use>",
    ],
    ids=["list", "tags", "flags"],
)
def test_a_syntax_that_no_known_template_has_is_read_with_its_ids(form):
    encoder = encoder_writing(form)
    calls = [call("tide", **ARGUMENTS), WIND, TIDE]
    message = bot("So.", tool_calls=[one | {"id": f"abcdefgh{n}"} for n, one in enumerate(calls)])
    assert exactly(encoder.message(*taught(encoder, message), TOOLS)) == exactly(message)


def test_a_syntax_that_cannot_be_read_leaves_the_call_as_text():
    encoder = encoder_writing("{{ c.function.name }} {{ c.function.arguments.values() | join }}")
    ids, prompt = taught(encoder, bot("", tool_calls=[TIDE]))
    assert encoder.message(ids, prompt, TOOLS) == bot("tide 1")


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("qwen3", "", '<tool_call>{"name": ['),
        ("glm4moe", "", "<tool_call>a<arg_key>b</arg_key><arg_value>"),
        ("lfm2_2_5", "<|tool_call_start|>[a(b='", "') "),
        ("gemma4", "<|tool_call>call:a{b:[", "c "),
        ("inkling", "", "a"),
    ],
)
def test_a_long_text_that_never_ends_its_call_is_read_in_linear_time(name, start, repeated):
    encoder = codec_for(name)
    ids = tokens(encoder, start) + tokens(encoder, repeated) * (60_000 // len(repeated))
    prompt, began = encoder.chat_prompt([ASK]), time.process_time()
    assert "tool_calls" not in encoder.message(ids, prompt, TOOLS)
    assert time.process_time() - began < 3
