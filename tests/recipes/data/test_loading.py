import json
from pathlib import Path

import pytest

from remotetune import errors
from remotetune.recipes.config.sections import DataConfig
from remotetune.recipes.data.labels import choose_labels
from remotetune.recipes.data.loading import load_dataset

USER = {"role": "user", "content": "Say\n\nhé"}
ANSWER = {"role": "assistant", "content": "007"}


def said(speaker, text):
    return {"from": speaker, "value": text}


def load(name, content, **settings):
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return list(load_dataset(Path(name), DataConfig(**settings)))


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.json", [{"messages": [USER, ANSWER]}], {}),
        ("a.json", [{"prompt": [USER], "completion": [ANSWER]}], {}),
        ("a.jsonl", {"prompt": USER["content"], "completion": "007", "id": 1}, {}),
        ("a.json", [{"instruction": "Say", "input": "hé", "output": "007", "text": "x"}], {}),
        ("a.json", [{"instruction": USER["content"], "input": float("nan"), "output": "007"}], {}),
        (
            "a.json",
            [{"messages": [USER, {**ANSWER, "content": [{"type": "text", "text": "007"}]}]}],
            {},
        ),
        ("a.json", [{"prompt": json.dumps([USER]), "completion": json.dumps([ANSWER])}], {}),
        ("a.json", [{"prompt": "Say", "input": "hé", "completion": "007"}], {}),
        ("a.json", [{"messages": [{**USER, "tool_calls": None}, ANSWER]}], {}),
        ("a.json", [{"prompt": [{"type": "text", "text": USER["content"]}], "reply": ANSWER}], {}),
        ("a.json", [{"Question": USER["content"], "Answer": "007"}], {}),
        (
            "a.json",
            [{"conversations": [said("human", USER["content"]), said("gpt", "007")]}],
            {},
        ),
        ("a.csv", 'completion, prompt\n007, "Say\n\nhé"\n', {}),
        ("a.csv", 'prompt,completion\n"Say\n\nhé",007\n', {}),
        ("a.CSV", '\ufeff Prompt ;COMPLETION\r\n\r\n"Say\r\n\r\nhé";007\r\n;\r\n', {}),
        ("a.csv", 'prompt\tcompletion\n"Say\n\nhé"\t007\n'.encode("utf-16"), {}),
        ("a.csv", 'text,ref\n"Say\n\nhé",007\n', {"prompt": "text", "completion": "ref"}),
        ("a.csv", 'prompt,ref\n"Say\n\nhé",007\n', {"completion": "ref"}),
    ],
)
def test_every_shape_gives_the_same_conversation(name, content, columns):
    [row] = load(name, content, columns=columns)
    assert (row.messages, row.answers) == ((USER, ANSWER), (1,))


def test_json_lines_are_read_under_either_suffix_and_split_only_at_newlines():
    text = '{"text": "a\u2028b"}\n\n{"text": "c"}\n'
    assert [row.text for row in load("a.json", text) + load("a.jsonl", text)] == [
        "a\u2028b",
        "c",
    ] * 2


def test_answers_inside_a_prompt_are_not_learned():
    [row] = load(
        "a.json", [{"prompt": [USER, ANSWER, USER], "completion": [ANSWER]}], system="Be brief."
    )
    assert (row.messages[0], row.answers) == ({"role": "system", "content": "Be brief."}, (4,))


def test_openais_conventions_are_translated_for_templates():
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}],
    }
    turns = [{"role": "developer", "content": "a"}, USER, {**ANSWER, "weight": 0}, USER, call]
    [row] = load("a.json", [{"messages": turns, "tools": '[{"type": "function"}]'}])
    assert (row.messages[0]["role"], row.answers, row.tools) == (
        "system",
        (4,),
        [{"type": "function"}],
    )
    assert row.messages[4]["tool_calls"][0]["function"]["arguments"] == {"x": 1}


def test_text_that_has_been_through_a_template_is_recognised(capsys):
    rows = [{"text": "### Instruction:\na\n\n### Response:\nb"}]
    [row] = load("a.json", rows)
    assert row.text[row.starts[0] :] == "b"
    assert "only what follows '### Response:\\n' is learned" in capsys.readouterr().err
    assert load("a.json", rows, answer_marker=False)[0].starts == ()


@pytest.mark.parametrize("stored", [list, json.dumps, str])
def test_an_alpaca_history_is_learned_before_the_instruction(stored):
    record = {"instruction": "c", "output": "d"}
    first, second = load("a.json", [record | {"history": stored(h)} for h in ([["a", "b"]], [])])
    assert ([m["content"] for m in first.messages], first.answers) == (list("abcd"), (1, 3))
    assert [message["content"] for message in second.messages] == list("cd")
    with pytest.raises(errors.DataError, match="'history' is not"):
        load("a.json", [record | {"history": ["a", "b"]}])


def test_prose_is_not_taken_for_tools_or_a_history():
    Path("a.csv").write_text("instruction,output,tools,history\nc,d,A hammer,Built in 1900\n")
    table = load_dataset("a.csv", DataConfig())
    assert (table[0].tools, len(table[0].messages)) == (None, 2)
    assert table.facts.unused_columns == ["tools", "history"]


def test_a_rows_own_system_prompt_wins():
    [row] = load(
        "a.json", [{"prompt": "a", "completion": {"é": 1}, "system": "Mine."}], system="Default."
    )
    assert [message["content"] for message in row.messages] == ["Mine.", "a", '{"é": 1}']


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        (
            "a.csv",
            "id,mr,ref\n1,a,b\n",
            {},
            r"Found: id, mr, ref.*prompt COLUMN --data.columns.completion COLUMN",
        ),
        (
            "a.csv",
            "mr,ref\na,b\n",
            {"columns": {"prompt": "mr", "completion": "reff"}},
            "Did you mean 'ref'",
        ),
        ("a.csv", "mr,ref\na,b\n", {"columns": {"prompt": "mr"}}, "does not make a whole row"),
        (
            "a.csv",
            'prompt,completion\n"a\nb",c\nd,e,f\ng,\n',
            {},
            r"2 bad row.*line 4: 3 cells.*line 5: 'completion'",
        ),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', {}, "line 2, is not valid CSV"),
        ("a.csv", "text,text\na,b\n", {}, "two columns"),
        ("a.csv", "text\nà é\nh".encode() + b"\xe9", {}, "line 3: the byte 0xE9"),
        ("a.csv", "prompt,completion\n", {}, "no rows"),
        (
            "a.jsonl",
            '{"text": "a"}\n{"text": \n[1]\n',
            {},
            "line 2: not valid JSON.*line 3: a list",
        ),
        ("a.jsonl", '{"text": "\\ud83d"}', {}, "surrogate"),
        ("a.json", '[\n{"text": "a"},\n]', {}, "line 3, is not valid JSON"),
        ("a.json", [{"messages": [USER]}], {}, "row 1: no assistant message"),
        ("a.json", [{"messages": [{"role": "robot", "content": "a"}]}], {}, "role 'robot'"),
        (
            "a.csv",
            "question,answer,response\na,b,1\n",
            {},
            "prompt question --data.columns.completion answer",
        ),
        ("a.csv", "text,completion\na,b\n", {}, "prompt text --data.columns.completion completion"),
        ("a.json", [{"text": "a"}, {"Text": "b"}], {}, "both 'text' and 'Text'"),
        ("a.json", {"prompt": {"0": "a"}, "completion": {"0": "b"}}, {}, "orient='records'"),
        ("a.json", [{"messages": [{"role": "user", "text": "a"}, ANSWER]}], {}, "has no content"),
        ("a.json", [{"prompt": f"[{USER} {USER}]", "completion": "a"}], {}, "not a JSON list"),
        ("a.pdf", "", {}, "Use one of"),
        ("a.parquet", "text", {}, "does not begin as a .parquet file"),
        ("a.jsonl", '{"text": "a", "text": "b"}', {}, "'text' is given twice"),
    ],
)
def test_bad_data_is_refused_with_its_place_and_cause(name, content, settings, message):
    with pytest.raises(errors.DataError, match=f"(?s){message}"):
        load(name, content, **settings)


NO = {"role": "assistant", "content": "No"}


def load_for(task, rows, **settings):
    Path("a.json").write_text(json.dumps(rows))
    return load_dataset(Path("a.json"), DataConfig(**settings), task)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": USER["content"], "chosen": "007", "rejected": "No"},
        {"Question": USER["content"], "chosen": "007", "rejected": "No", "system": ""},
        {"instruction": "Say", "input": "hé", "output": "x", "chosen": "007", "rejected": "No"},
        {"prompt": [USER], "chosen": [ANSWER], "rejected": [NO]},
        {"prompt": USER["content"], "chosen": [ANSWER], "rejected": "No"},
        {"chosen": [USER, ANSWER], "rejected": [USER, NO]},
        {"input": {"messages": [USER]}, "preferred_output": [ANSWER], "non_preferred_output": [NO]},
        {"prompt": "again", "chosen": [USER, ANSWER], "rejected": [USER, NO], "messages": []},
        {"prompt": [USER], "chosen": [USER, ANSWER], "rejected": [USER, NO]},
    ],
)
def test_every_shape_gives_the_same_pair(record):
    [row] = load_for("dpo", [record])
    assert (row.messages, row.rejected.messages) == ((USER, ANSWER), (USER, NO))
    assert row.answers == row.rejected.answers == (1,)


def test_a_label_is_the_same_as_text_or_as_a_number():
    rows = [{"Sentence": "a", "category": label} for label in (10, 10.0, " 10", 2, -1)]
    assert choose_labels(load_for("classify", rows), [], (), {}) == ("-1", "2", "10")


@pytest.mark.parametrize(
    ("task", "record", "settings", "message"),
    [
        ("dpo", {"ask": "a", "chosen": "b", "rejected": "c"}, {}, r"data\.columns\.prompt"),
        ("dpo", {"chosen": [USER, ANSWER], "rejected": [NO, NO]}, {}, "the same prompt"),
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": ""}, {}, "'rejected' is missing"),
        ("classify", {"text": "a", "topic": "b"}, {}, "--data.columns.label COLUMN"),
        ("classify", {"text": "a", "label": ["b", "c"]}, {}, "not one label"),
        ("sft", {"text": "Q: a"}, {"answer_marker": "A:"}, "row 1: the text lacks the answer"),
        ("sft", {"text": "A:\nb"}, {"answer_marker": "A:\\n"}, "a backslash and an n"),
        ("sft", {"text": "Q: a A: "}, {"answer_marker": "A:"}, "nothing follows"),
        ("sft", {"prompt": "a", "completion": "b"}, {"answer_marker": "A:"}, "a text column"),
    ],
)
def test_a_bad_pair_label_or_marker_is_refused(task, record, settings, message):
    with pytest.raises(errors.DataError, match=message):
        load_for(task, [record], **settings)


def test_a_system_prompt_is_not_dropped_with_the_template():
    with pytest.raises(errors.DataError, match="needs the template"):
        load("a.json", [{"system": "Be brief", "prompt": "a", "completion": "b"}], template=False)
