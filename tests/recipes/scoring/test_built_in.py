import pytest
import sacrebleu

from remotetune.recipes.scoring import built_in


def said(content, *calls):
    calls = [{"type": "function", "function": {"name": n, "arguments": x}} for n, x in calls]
    return [{"role": "assistant", "content": content, **({"tool_calls": calls} if calls else {})}]


@pytest.mark.parametrize(
    ("name", "answer", "reference", "score"),
    [
        ("exact_match", " Paris\n", "Paris", 1),
        ("exact_match", "paris", "Paris", 0),
        ("exact_match", said("Paris"), said("Paris"), 1),
        ("exact_match", said("", ("f", {"a": 1, "b": 2})), said("", ("f", {"b": 2, "a": 1})), 1),
        ("exact_match", said("", ("f", {"a": 1})), said("", ("f", {"a": 2})), 0),
        ("last_number", "3 + 4 = 7, so she has $1,200.00.", "12 * 100\n#### 1200", 1),
        ("last_number", "It is 1,200", "#### 200", 0),
        ("last_number", "Take 1,2,3", "3", 1),
        ("last_number", "It fell by -5", "5", 0),
        ("last_number", "He owes -$5", "\N{MINUS SIGN}5", 1),
        ("last_number", "pages 3-5", "5", 1),
        ("last_number", "about .5", "0.50", 1),
        ("last_number", "Done.5", "5", 1),
        ("last_number", "I do not know.", "5", 0),
        ("last_number", "5", "five", None),
        ("json_match", '{"b": [1.0], "a": null}', '{"a":null,"b":[1]}', 1),
        ("json_match", '{"a": true}', '{"a": 1}', 0),
        ("json_match", '{"a": "1"}', '{"a": 1}', 0),
        ("json_match", '{"a": 1', '{"a": 1}', 0),
        ("json_match", "no", "no", None),
    ],
)
def test_an_answer_is_compared_with_the_rows_own(name, answer, reference, score):
    assert built_in.BUILT_IN[name]([answer], [reference]) == [score]


def test_only_a_whole_answer_of_strict_json_is_valid():
    answers = [' {"a": [1]}\n', "NaN", "{'a': 1}", '```json\n{"a": 1}\n```', "", "[" * 10**5]
    assert built_in.json_valid(answers) == [1, 0, 0, 0, 0, 0]


def test_chrf_is_sacrebleus():
    answers, references = ["Où est la gare ?", ""], ["Où se trouve la gare ?", "Oui"]
    theirs = [
        sacrebleu.sentence_chrf(a, [b]).score for a, b in zip(answers, references, strict=True)
    ]
    assert built_in.chrf(answers, references) == theirs
