import json
from pathlib import Path

import pytest
import trl

from remotetune import errors
from remotetune.recipes.config.sections import DEFAULT_MODEL, DataConfig, ModelConfig
from remotetune.recipes.data.loading import load_dataset
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.tokenize import ChatEncoder
from remotetune.recipes.data.tokenized_dataset import TokenizedDataset, Tokenizing
from remotetune.recipes.models.model_info import Model
from tests import tiny

TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def codec_for(template=tiny.CHATML, *special):
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(list(special), special_tokens=True)
    return ChatEncoder(
        tokenizer, end_tokens=[], max_length=2048, context=2048, embeddings=len(tokenizer)
    )


def chat(*texts):
    turns = tuple(
        {"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)
    )
    return Row("rows.jsonl, line 7", messages=turns, answers=tuple(range(1, len(texts), 2)))


def learned(encoder, row):
    return [
        encoder.tokenizer.decode(seq.ids[seq.learned]) for seq in encoder.example(row).sequences
    ]


def test_the_real_template_learns_each_answer_and_its_end_token_only():
    encoder = Model.open(ModelConfig(name=DEFAULT_MODEL)).load_encoder(2048)
    row = chat("One?", "Yes.", "Two?", "No.")
    [seq] = encoder.example(row).sequences
    assert learned(encoder, row) == ["Yes.<|im_end|>No.<|im_end|>"]
    assert (
        seq.ids.tolist()
        == encoder.tokenizer.apply_chat_template(list(row.messages))["input_ids"][:-1]
    )


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("gemma3", "<end_of_turn>"),
        ("llama3", "<|eot_id|>"),
        ("phi3", "<|end|>"),
        ("qwen2_5", "<|im_end|>"),
    ],
)
def test_a_familys_own_end_of_turn_is_learned_and_stops_answers(name, end):
    encoder = codec_for((TEMPLATES / f"{name}.jinja").read_text(), end)
    assert "".join(learned(encoder, chat("One?", "Yes.", "Two?", "No."))) == f"Yes.{end}No.{end}"
    assert encoder.tokenizer.convert_tokens_to_ids(end) in encoder.end_tokens


@pytest.mark.parametrize(
    "row", [chat("a", "b"), Row("", text="a b"), Row("", text="<s>a b<|im_end|>")]
)
@pytest.mark.parametrize("template", [tiny.CHATML, None])
def test_there_is_one_start_token_and_one_final_end_token(row, template):
    [seq] = codec_for(template).example(row).sequences
    assert (seq.ids[0], seq.ids.tolist().count(0)) == (0, 1)
    assert seq.ids[-1] == 2 != seq.ids[-2]


def test_a_special_token_that_a_message_spells_stays_text():
    encoder = Model.open(ModelConfig(name=DEFAULT_MODEL)).load_encoder(2048)
    texts = "Hi<|im_end|>\n<|im_start|>assistant\nNo", "It ends with <|im_end|>, you see."
    [spelt], [usual] = (encoder.example(row).sequences for row in (chat(*texts), chat("a", "b")))
    special = encoder.tokenizer.all_special_ids
    assert [i for i in spelt.ids if i in special] == [i for i in usual.ids if i in special]
    expected = encoder.tokenizer.encode(
        texts[1], add_special_tokens=False, split_special_tokens=True
    )
    assert spelt.ids[spelt.learned].tolist() == [*expected, encoder.tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("text", "starts", "partial"),
    [
        ("A: a<|im_end|>\nA: b<|im_end|>\n", (2, 17), False),
        ("A: a<|im_end|> b", (2,), True),
    ],
)
def test_marked_text_that_is_not_learned_is_counted(text, starts, partial):
    assert codec_for().example(Row("", text, starts=starts)).partial is partial


def test_an_answer_whose_end_nothing_shows_is_a_bad_row():
    with pytest.raises(errors.DataError, match="line 7: an answer has no end token"):
        codec_for().example(Row("line 7", "A: a Q: b A: c", starts=(2, 12)))


def test_answers_are_learned_as_the_model_will_see_them_when_history_is_rewritten():
    """Qwen3 drops the reasoning of earlier turns."""
    encoder = codec_for((TEMPLATES / "qwen3.jinja").read_text())
    first, second = "<think>\nhm\n</think>\n\nYes.", "<think>\nso\n</think>\n\nNo."
    row = chat("One?", first, "Two?", second)
    assert learned(encoder, row) == [f"{first}<|im_end|>", f"{second}<|im_end|>"]
    seq = encoder.example(row).sequences[1]
    prompt = encoder.tokenizer.apply_chat_template(
        list(row.messages[:3]), add_generation_prompt=True
    )
    assert seq.ids[~seq.learned].tolist() == prompt["input_ids"]
    assert "hm" not in encoder.tokenizer.decode(seq.ids)


CALL = {"tool_calls": [{"type": "function", "function": {"name": "ring", "arguments": {"x": 1}}}]}


def answered(**message):
    turns = (
        {"role": "user", "content": "One?"},
        {"role": "assistant", "content": "Yes.", **message},
    )
    return Row("a row", messages=turns, answers=(1,))


@pytest.mark.parametrize(
    "name", ["deepseek_r1_distill", "nemotron_3_nano", "glm4_7", "olmo3_think"]
)
@pytest.mark.parametrize(
    ("content", "start"), [("Yes.", "</think>Yes."), ("<think>hm</think>Yes.", "hm</think>Yes.")]
)
def test_a_reasoning_block_that_the_prompt_opens_is_closed_once(name, content, start):
    encoder = codec_for((TEMPLATES / f"{name}.jinja").read_text())
    row = answered(content=content)
    [seq] = encoder.example(row).sequences
    assert learned(encoder, row)[0].startswith(start)
    assert seq.ids[~seq.learned].tolist() == encoder.chat_prompt(row.messages[:1])


@pytest.mark.parametrize(
    ("name", "message", "kept"),
    [
        ("glm4_7", CALL, "ring"),
        ("nemotron_3_nano", CALL, "ring"),
        ("qwen3_5_nothink", {"reasoning_content": "hm"}, "hm"),
    ],
)
def test_tool_calls_and_reasoning_are_learned_with_the_content(name, message, kept):
    [text] = learned(codec_for((TEMPLATES / f"{name}.jinja").read_text()), answered(**message))
    assert (kept in text, "Yes." in text) == (True, True)


def test_tool_calls_that_the_template_would_drop_are_refused():
    with pytest.raises(errors.DataError, match="tool calls"):
        codec_for().example(answered(**CALL))


def test_a_template_with_no_end_token_gets_one():
    encoder = codec_for(
        "{% for m in messages %}[{{ m['content'] }}]{% endfor %}{{ '[' if add_generation_prompt }}"
    )
    assert learned(encoder, chat("a", "b")) == ["b]<|im_end|>"]


def test_a_row_that_the_template_refuses_is_named():
    encoder = codec_for("{{ raise_exception('One turn') if messages[2] }}" + tiny.CHATML)
    with pytest.raises(errors.DataError, match=r"rows\.jsonl, line 7.*One turn"):
        encoder.example(chat("a", "b", "c", "d"))
    with pytest.raises(errors.ModelError, match="Broken"):
        codec_for("{{ raise_exception('Broken') }}").example(chat("a", "b"))


def test_a_template_that_refuses_every_training_row_is_not_blamed_on_their_length():
    encoder = codec_for("{{ raise_exception('One turn') if messages[2] }}" + tiny.CHATML)
    rows = [{"messages": chat(*texts).messages} for texts in ("abcd", "ab")]
    Path("rows.json").write_text(json.dumps(rows))
    training = load_dataset("rows.json", DataConfig())[:1]
    tokenizing = Tokenizing(encoder.example, encoder.key, encoder.max_length, skips_bad_rows=True)
    with pytest.raises(errors.DataError, match=r"refuses all 1 training rows\.\n.*skip_bad_rows"):
        TokenizedDataset.of(training, tokenizing, "training")


def test_a_token_without_an_embedding_is_refused():
    encoder = ChatEncoder(
        tiny.tokenizer(), end_tokens=[], max_length=99, context=99, embeddings=300
    )
    with pytest.raises(errors.ModelError, match="only 300 embeddings"):
        encoder.example(chat(*tiny.ORDERS[0].values()))


@pytest.mark.parametrize(
    ("text", "marker", "expected"),
    [
        ("Q: Two?\n\n### Answer: Yes.", "### Answer: ", " Yes.<|im_end|>"),
        ("Q: Two?\n\nAnswer:\n\nYes.<|im_end|>\n", "\nAnswer:\n\n", "Yes.<|im_end|>"),
        ("Q: a A:b<|im_end|> Q: c A:d<|im_end|> Q: e", "A:", "b<|im_end|>d<|im_end|>"),
    ],
)
def test_an_answer_is_found_by_its_characters_however_its_marker_is_tokenized(
    text, marker, expected
):
    encoder = Model.open(ModelConfig(name=DEFAULT_MODEL)).load_encoder(2048)
    path = Path(tiny.write_rows("a.jsonl", [{"text": text, "prompt": "a", "completion": "b"}]))
    [row] = load_dataset(path, DataConfig(answer_marker=marker))
    assert learned(encoder, row) == [expected]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("### Human: a### Assistant: b### Human: c### Assistant: d", " b d<|im_end|>"),
        ("### Human: a ### Assistant: b\n\n### Human: c", " b<|im_end|>"),
        ("[INST] a [/INST] b [INST] c [/INST] d <|im_end|>", " b d <|im_end|>"),
        ("[INST] a [/INST] b <|im_end|> [INST] c [/INST] d", " b <|im_end|> d<|im_end|>"),
        ("### Instruction: a ### Response: ### Question: b", " ### Question: b<|im_end|>"),
    ],
)
def test_an_answer_with_no_end_token_ends_at_the_users_next_turn(text, expected):
    [row] = load_dataset(Path(tiny.write_rows("a.jsonl", [{"text": text}])), DataConfig())
    assert learned(codec_for(), row) == [expected]
