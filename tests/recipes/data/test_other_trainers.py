"""Rows in the shapes that other trainers' format pages give. The values are our own."""

import csv
import json
from pathlib import Path

import pytest

from remotetune import errors
from remotetune.recipes.config.sections import DataConfig
from remotetune.recipes.data.loading import fitting_task, load_dataset
from remotetune.recipes.data.statistics import canonical
from tests import tiny
from tests.templates import bot, codec_for, learned, read, system, user

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
FUNCTION = {"name": "tide", "description": "High water", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
ARGUMENTS, RESULT = {"port": "Wren"}, '{"at": 12}'
CALL = {"name": "tide", "arguments": ARGUMENTS}
OPENING = [system("Be brief."), user("When?")]
CONVERSATION = {
    "messages": [
        *OPENING,
        bot("", tool_calls=[{"type": "function", "function": CALL}]),
        {"role": "tool", "content": RESULT},
        bot("Noon."),
    ],
    "tools": [TOOL],
}


def turn(role, *parts):
    return {
        "role": role,
        "parts": [{"text": one} if isinstance(one, str) else one for one in parts],
    }


def typed(role, kind, value, key="value", **more):
    return {"role": role, "content": [{"type": kind, key: value}], **more}


def said(speaker, value):
    return {"from": speaker, "value": value}


WITH_TOOLS = {
    "openai": {
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
            user("When?"),
            bot(
                None, tool_calls=[{"id": "c", "function": CALL | {"arguments": '{"port":"Wren"}'}}]
            ),
            {"role": "tool", "tool_call_id": "c", "content": RESULT},
            bot("Noon.", weight=1),
        ],
        "tools": [TOOL],
        "parallel_tool_calls": False,
    },
    "openai-functions": {
        "messages": [
            *OPENING,
            {"role": "assistant", "function_call": CALL | {"arguments": json.dumps(ARGUMENTS)}},
            {"role": "function", "name": "tide", "content": RESULT},
            bot("Noon."),
        ],
        "functions": [FUNCTION],
    },
    "openai-responses": {
        "messages": [
            OPENING[0],
            typed("user", "input_text", "When?", "text", type="message"),
            {"type": "function_call", "call_id": "c", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": RESULT},
            typed("assistant", "output_text", "Noon.", "text"),
        ],
        "tools": [{"type": "function", **FUNCTION}],
    },
    "vertex": {
        "systemInstruction": turn("system", "Be brief."),
        "contents": [
            turn("user", "Wh", "en?"),
            turn("model", {"functionCall": {"name": "tide", "args": ARGUMENTS}}),
            {"parts": [{"functionResponse": {"name": "tide", "response": {"at": 12}}}]},
            turn("model", "Noon."),
        ],
        "tools": [
            {
                "functionDeclarations": [
                    FUNCTION
                    | {"parameters": {"type": "OBJECT", "properties": {"port": {"type": "STRING"}}}}
                ]
            }
        ],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "Be brief."}],
        "messages": [
            user([{"text": "When?"}]),
            bot([{"toolUse": {"toolUseId": "c", "name": "tide", "input": ARGUMENTS}}]),
            user([{"toolResult": {"toolUseId": "c", "content": [{"json": {"at": 12}}]}}]),
            bot([{"text": "Noon."}]),
        ],
        "toolConfig": {
            "tools": [
                {
                    "toolSpec": {
                        "name": "tide",
                        "description": "High water",
                        "inputSchema": {"json": SCHEMA},
                    }
                }
            ]
        },
    },
    "ms-swift": {
        "messages": [
            *OPENING,
            {"role": "tool_call", "content": json.dumps(CALL)},
            {"role": "tool_response", "content": RESULT},
            bot("Noon.", loss=True),
        ],
        "tools": json.dumps([json.dumps(TOOL)]),
    },
    "axolotl": {
        "messages": CONVERSATION["messages"],
        "tools": [TOOL | {"function": FUNCTION | {"parameters": json.dumps(SCHEMA)}}],
    },
    "llama-factory": {
        "system": "Be brief.",
        "conversations": [
            said("human", "When?"),
            said("function_call", json.dumps(CALL)),
            said("observation", RESULT),
            said("gpt", "Noon."),
        ],
        "tools": json.dumps([FUNCTION]),
    },
    "llama-factory-v1": {
        "messages": [
            typed("system", "text", "Be brief.", loss_weight=0.0),
            typed("user", "text", "When?", loss_weight=0.0),
            typed("assistant", "tool_call", json.dumps(CALL), loss_weight=1.0),
            typed("tool", "text", RESULT, loss_weight=0.0),
            typed("assistant", "text", "Noon.", loss_weight=1.0),
        ],
        "tools": json.dumps([FUNCTION]),
    },
}


def without_ids(row):
    for message in row["messages"]:
        for key in ("tool_call_id", "name"):
            message.pop(key, None)
        for call in message.get("tool_calls", ()):
            call.pop("id", None)
    return row


def as_csv(record):
    with Path("rows.csv").open("w", newline="") as file:
        cells = [one if isinstance(one, str) else json.dumps(one) for one in record.values()]
        csv.writer(file).writerows([record, cells])
    return "rows.csv"


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_every_trainers_row_gives_the_same_conversation(name):
    record = WITH_TOOLS[name]
    for path in (tiny.write_rows("rows.jsonl", [record]), as_csv(record)):
        [row] = load_dataset(path, DataConfig())
        assert without_ids(canonical(row)) == CONVERSATION


@pytest.mark.parametrize(
    "record",
    [
        {
            "contents": [
                turn("user", "When?"),
                turn("model", {"text": "Hm", "thought": True}, "Noon."),
            ]
        },
        {
            "messages": [
                user([{"text": "When?"}]),
                bot([{"reasoningContent": {"reasoningText": {"text": "Hm"}}}, {"text": "Noon."}]),
            ]
        },
        {
            "messages": [
                user("When?"),
                bot([{"type": "reasoning", "value": "Hm"}, {"type": "text", "value": "Noon."}]),
            ]
        },
        {
            "messages": [
                user("When?"),
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
                bot("Noon."),
            ]
        },
        {
            "messages": [
                user("When?"),
                bot(
                    "Noon.",
                    reasoning="Hm",
                    reasoning_details=[{"type": "reasoning.text", "text": "Hm"}],
                ),
            ]
        },
        {
            "messages": [
                user("When?"),
                bot("Noon.", thinking_blocks=[{"type": "thinking", "thinking": "Hm"}]),
            ]
        },
        {"question": "When?", "Reasoning": "Hm", "answer": "Noon."},
    ],
)
def test_reasoning_is_read_from_parts_and_from_a_column(record):
    [row] = read(record)
    assert row.messages == (user("When?"), bot("Noon.", reasoning_content="Hm"))


@pytest.mark.parametrize(
    "record",
    [
        {"conversation": [{"human": "When?", "assistant": "Noon."}], "system": "Be brief."},
        {"system_prompt": "Be brief.", "input_text": "When?", "output_text": "Noon."},
        {"system": "Be brief.", "message_1": "When?", "message_2": "Noon."},
        {"system": "Be brief.", "article": "When?", "summary": "Noon."},
        {
            "context": "Be brief.",
            "messages": [
                {"author": "user", "content": "When?"},
                {"author": "assistant", "content": "Noon."},
            ],
        },
    ],
)
def test_the_shorter_shapes_give_the_same_exchange(record):
    assert read(record)[0].messages == (*OPENING, bot("Noon."))


def candidate(text, label):
    return {"content": [{"text": text}], "preferenceLabel": label}


@pytest.mark.parametrize(
    "record",
    [
        {
            "input": {"messages": OPENING, "tools": [TOOL]},
            "preferred_output": [bot("Noon.")],
            "non_preferred_output": [bot("No.")],
        },
        {
            "system_instruction": {"parts": [{"text": "Be brief."}]},
            "contents": [turn("user", "When?")],
            "completions": [
                {"score": 0, "completion": turn("model", "No.")},
                {"score": 1, "completion": turn("model", "Noon.")},
            ],
            "tools": [TOOL],
        },
        {
            "system": [{"text": "Be brief."}],
            "messages": [
                user([{"text": "When?"}]),
                {
                    "role": "assistant",
                    "candidates": [
                        candidate("No.", "non-preferred"),
                        candidate("Noon.", "preferred"),
                    ],
                },
            ],
            "tools": [TOOL],
        },
        *(
            record | {"tools": [TOOL]}
            for record in (
                {"messages": [*OPENING, bot("Noon.")], "rejected_response": "No."},
                {"messages": [*OPENING, bot("Noon.")], "rejected_response": [bot("No.")]},
                {"messages": [*OPENING, bot("Noon.")], "rejected_messages": [*OPENING, bot("No.")]},
                {
                    "system": "Be brief.",
                    "query": "When?",
                    "response": "Noon.",
                    "rejected_response": "No.",
                },
                {"messages": OPENING, "chosen": bot("Noon."), "rejected": bot("No.")},
                {
                    "system": "Be brief.",
                    "instruction": "When?",
                    "chosen_response": "Noon.",
                    "rejected_response": "No.",
                },
                {
                    "system": "Be brief.",
                    "conversations": [said("human", "When?")],
                    "chosen": said("gpt", "Noon."),
                    "rejected": said("gpt", "No."),
                },
                {
                    "chosen_messages": [*OPENING, bot("Noon.")],
                    "rejected_messages": [*OPENING, bot("No.")],
                },
                {
                    "messages": [*OPENING, bot("Noon.")],
                    "chosen": [*OPENING, bot("Noon.")],
                    "rejected": [*OPENING, bot("No.")],
                },
            )
        ),
    ],
)
def test_every_trainers_pair_gives_the_same_pair(record):
    [row] = read(record, task="dpo")
    sides = {"chosen": [bot("Noon.")], "rejected": [bot("No.")]}
    assert canonical(row) == {"prompt": OPENING, **sides, "tools": [TOOL]}
    assert fitting_task(DataConfig(path="rows.jsonl"), ["dpo", "sft"]) == "dpo"
    assert canonical(load_dataset(as_csv(record), DataConfig(), "dpo")[0]) == canonical(row)


def test_sft_does_not_learn_from_a_file_of_candidates():
    answers = [{"score": n, "completion": turn("model", "A")} for n in (0, 1)]
    earlier = [turn("user", "Hi"), turn("model", "Hello"), turn("user", "When?")]
    with pytest.raises(errors.DataError, match="holds preference pairs"):
        read({"contents": earlier, "completions": answers})


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "When?", "completion": "Noon."},
        {"instruction": "When?", "output": "Noon."},
        {"query": "When?", "response": "Noon."},
        {"messages": [user("When?"), bot("Noon.")]},
        {"question": "When?", "chosen": "Noon.", "rejected": "No."},
        {"chosen": [user("When?"), bot("Noon.")], "rejected": [user("When?"), bot("No.")]},
    ],
    ids=lambda record: "-".join(record),
)
def test_an_optional_column_means_the_same_beside_any_others(record):
    optional = {"System Prompt": "Be brief.", "context": "A table", "history": [["Hi", "Hello"]]}
    is_pair = "chosen" in record
    [row] = read(record | optional | {"functions": [FUNCTION]}, task="dpo" if is_pair else "sft")
    earlier = [system("Be brief."), user("Hi"), bot("Hello")]
    assert row.messages == (*earlier, user("When?\n\nA table"), bot("Noon."))
    assert (row.answers, row.tools) == ((4,) if is_pair else (2, 4), [TOOL])


def test_a_context_is_not_added_twice_or_against_the_settings():
    record = {"prompt": "A table. When?", "context": "A table.", "completion": "Noon."}
    assert read(record)[0].messages[0] == user("A table. When?")
    table = read(record | {"context": "Notes"}, columns={"context": ""})
    assert (table[0].messages[0], table.facts.unused_columns) == (
        user("A table. When?"),
        ["context"],
    )


@pytest.mark.parametrize(
    "mark",
    [
        *({key: False} for key in ("loss", "train", "training", "weight")),
        *({"loss_weight": 0.0}, {"loss_scale": 0}, {"weight": "0"}, {"train": "False"}),
        {"train_detail": [{"begin_offset": 0, "end_offset": 5, "train": False}]},
        {"content": [{"type": "text", "text": "Never.", "train": False}]},
    ],
    ids=str,
)
def test_a_marked_turn_is_shown_and_not_learned(mark):
    [row] = read({"messages": [user("When?"), bot("Never.") | mark, user("Again."), bot("Noon.")]})
    encoder = codec_for("qwen2_5")
    assert learned(encoder, row) == ["Noon.<|im_end|>"]
    assert "Never." in encoder.decode(encoder.example(row).sequences[0].ids)


def test_ms_swifts_pieces_are_one_turn_with_the_first_calls_mark():
    calls = [{"role": "tool_call", "content": json.dumps(CALL)}] * 2
    results = [{"role": "tool_response", "content": RESULT}] * 2
    rows = read(
        {"messages": [user("When?"), bot("Looking."), *calls, *results, bot("Noon.")]},
        {"messages": [user("When?"), calls[0] | {"loss": False}, calls[1], *results, bot("Noon.")]},
    )
    assert [(len(row.messages[1]["tool_calls"]), row.answers) for row in rows] == [
        (2, (1, 4)),
        (2, (4,)),
    ]


def test_only_the_segments_labelled_true_are_learned():
    texts = ["<s>Hi ", "there", " and", " back<|im_end|>"]
    segments = [{"label": bool(n % 2), "text": text} for n, text in enumerate(texts)]
    [row] = read({"segments": segments}, {"segments": segments})[:1]
    encoder = codec_for("smollm2")
    assert learned(encoder, row) == ["there back<|im_end|>"]
    assert encoder.decode(encoder.example(row).sequences[0].ids) == "".join(texts)
    assert canonical(row) == {"segments": segments}


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("Label", "TRUE", "FALSE"),
        ("label", "good", "bad"),
        ("kto_tag", 1, 0),
    ],
)
@pytest.mark.parametrize("as_messages", [False, True])
def test_an_answer_labelled_as_bad_is_left_out(column, good, bad, as_messages, capsys):
    def record(text):
        asked = {"prompt": "When?", "completion": text}
        return {"messages": [user("When?"), bot(text)]} if as_messages else asked

    rows = read(record("Noon.") | {column: good}, record("Go away.") | {column: bad})
    assert [row.messages[-1] for row in rows] == [bot("Noon.")]
    assert "1 row(s) of rows.jsonl are labelled as bad answers" in capsys.readouterr().err


def test_a_label_that_may_be_a_class_is_asked_about_and_one_that_is_is_passed_over():
    records = [{"prompt": "When?", "completion": "Noon.", "label": label} for label in (1, 0, 2)]
    with pytest.raises(errors.DataError, match="line 2: 'label' is 0, which may be a class"):
        read(*records[:2], skip_bad_rows=True)
    counts = [len(read(*records[:2], columns={"label": name})) for name in ("label", "")]
    assert (counts, len(read(*records))) == ([1, 2], 3)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (bot([{"text": "Hm.", "train": False}, {"text": " Noon."}]), "only part of a turn"),
        (bot("Noon.", loss="maybe"), "'loss' is 'maybe'"),
        (bot([{"image": {"format": "png"}}]), "other than text: 'image'"),
        (turn("model", {"fileData": {"fileUri": "a"}}), "other than text: 'fileData'"),
        (bot("", tool_calls=[CALL | {"arguments": '{"port": '}]), "'tide' are not valid JSON"),
    ],
)
def test_what_cannot_be_learned_as_it_is_meant_is_refused(answer, cause):
    with pytest.raises(errors.DataError, match=cause):
        read({"messages": [user("When?"), answer]})


def test_unequal_weights_make_bad_rows():
    usual, double = ([user("When?"), bot("Noon.", loss_scale=scale)] for scale in (1, 2.0))
    parts = [{"type": "text", "text": "Noon.", "loss_weight": scale} for scale in (1, 2)]
    assert len(read({"messages": double}, {"messages": double})) == 2
    for rows in ([double, usual], [usual + double], [[user("When?"), bot(parts)]]):
        with pytest.raises(errors.DataError, match=r"line 1: the weights 1 and 2 .*data\.mix"):
            read(*({"messages": row} for row in rows))


def test_an_odd_label_does_not_get_the_bad_answers_learned():
    records = [
        {"prompt": "When?", "completion": str(n), "label": label}
        for n, label in enumerate((False, True, "NA"))
    ]
    with pytest.raises(errors.DataError, match="line 3: 'label' is 'na'"):
        read(*records)
    assert [row.messages[-1] for row in read(*records, skip_bad_rows=True)] == [bot("1")]


@pytest.mark.parametrize(
    ("answer", "more"),
    [
        ("bad", {"label": "bad"}),
        ("Noon.", {"reasoning": "off"}),
        ("Noon.", {"history": "[2019] Built"}),
        ("Noon.", {"tools": ["search"]}),
        ("Noon.", {"chat_template_kwargs": "null"}),
        ("Noon.", {"context": " When?\n"}),
        (json.dumps(bot("Noon.")), {}),
        ('[{"author": "user", "text": "Noon."}]', {}),
    ],
)
def test_what_only_looks_like_another_trainers_field_changes_nothing(answer, more):
    [row] = read({"prompt": "When?", "completion": answer, **more})
    assert canonical(row) == {"messages": [user("When?"), bot(answer)]}


def test_a_switch_on_a_message_is_neither_reasoning_nor_a_call():
    [row] = read({"messages": [user("When?"), bot("Noon.", thinking=False, function_call={})]})
    assert row.messages[1] == bot("Noon.")


def test_a_context_comes_before_a_prompt_that_takes_no_template():
    [row] = read(
        {"prompt": "Q: When?\nA:", "completion": " Noon.", "context": "A table"}, template=False
    )
    assert (row.text[: row.starts[0]], row.text[row.starts[0] :]) == (
        "A table\n\nQ: When?\nA:",
        " Noon.",
    )


@pytest.mark.parametrize(
    "value", [[], [{"profile_id": 3}], [{"type": "text", "text": "a", "url": "b"}], [1, 2]]
)
def test_a_tools_result_that_is_a_json_list_stays_whole(value):
    turns = [*CONVERSATION["messages"][:3], {"role": "tool", "content": value}, bot("Noon.")]
    assert json.loads(read({"messages": turns})[0].messages[3]["content"]) == value


def test_a_system_column_is_kept_beside_a_later_system_message():
    turns = [user("When?"), bot("Noon."), system("Later."), user("So?"), bot("Go.")]
    assert read({"system": "First.", "messages": turns})[0].messages == (system("First."), *turns)


def test_a_question_that_two_columns_hold_is_asked_once():
    whole = [user("When?"), bot("Noon.")]
    [row] = read({"prompt": "When?", "completion": whole})
    [pair] = read({"messages": whole, "chosen": "Noon.", "rejected": "No."}, task="dpo")
    assert (row.messages, pair.messages) == (tuple(whole), tuple(whole))
    assert pair.rejected.messages == (user("When?"), bot("No."))
