"""However a dataset is saved, it gives the rows that were typed."""

import bz2
import csv
import datetime
import gzip
import io
import json
import re
import tracemalloc
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pandas
import pyarrow
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from remotetune import TuningConfig, errors
from remotetune.recipes.config.sections import DataConfig
from remotetune.recipes.data import limits
from remotetune.recipes.data.formats import json_files
from remotetune.recipes.data.loading import load_dataset
from remotetune.recipes.planning.inputs import Inputs

TYPED = [("Où est le café?", "007"), ('Say "hi",\nplease; now', "1.10"), ("NA", "null")]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in TYPED]

PIECES = ["a", "word", " ", "  ", ",", ";", "\t", "|", '"', "'", "\n", "\\", "é", "😀", "0", "NA"]
CELL = st.lists(st.sampled_from([*PIECES, "\u2028", "{", "["]), min_size=1, max_size=6).map("".join)
ROWS = st.lists(st.tuples(*[CELL.filter(str.strip)] * 2), min_size=1, max_size=4)
ENCODING = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
LINE_END = st.sampled_from(["\n", "\r\n", "\r"])
HEADER = st.sampled_from([("prompt", "completion"), ("Question ", "ANSWER")])
sharing_a_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def pairs(dataset):
    return [tuple(message["content"] for message in row.messages) for row in dataset]


def load(name, content=None, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(name, DataConfig(**options))


def as_csv(rows, **options):
    csv.writer(text := io.StringIO(), lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


@sharing_a_folder
@given(
    ROWS,
    HEADER,
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([[], [[]], [["Export of May"], ["", ""]], [["Tickets, 2024", ""]]]),
    ENCODING,
    LINE_END,
)
def test_any_csv_gives_its_cells(cells, header, separator, quoting, above, encoding, end):
    rows = [*above, header, cells[0], [], ["", ""], *cells[1:]]
    text = as_csv(rows, delimiter=separator, quoting=quoting)
    # If every line is a whole row of a TSV, a quote that spans two is taken for a stray one.
    tabs = {line.count("\t") for line in text.split("\n") if line.strip()}
    assume(tabs != {1} or not any("\n" in "".join(row) for row in cells))
    assert pairs(load("a.csv", text.replace("\n", end).encode(encoding))) == cells


@sharing_a_folder
@given(
    ROWS,
    HEADER,
    st.sampled_from(["lines", "list", "wrapped", "spread"]),
    st.booleans(),
    ENCODING,
    LINE_END,
    st.sampled_from([1, 7, 2**16]),
)
def test_any_json_gives_its_cells(monkeypatch, cells, header, form, escaped, encoding, end, chunk):
    monkeypatch.setattr(json_files, "_CHUNK", chunk)
    records = [dict(zip(header, row, strict=True)) for row in cells]
    values = {"list": [records], "wrapped": [{"version": 1, "data": records}]}.get(form, records)
    indent = None if form == "lines" else 1
    text = "\n\n".join(json.dumps(one, ensure_ascii=escaped, indent=indent) for one in values)
    assert pairs(load("a.json", text.replace("\n", end).encode(encoding))) == cells


@sharing_a_folder
@given(
    st.sampled_from(["a.csv", "a.json", "a.txt", "a.xlsx", "a.parquet", "a.jsonl.gz"]),
    st.sampled_from([json.dumps(RECORDS), as_csv([list(RECORDS[0]), *TYPED])]).map(str.encode),
    st.integers(0, 100),
    st.binary(max_size=4),
    st.integers(0, 100),
)
def test_a_damaged_file_gives_rows_or_a_data_error(name, whole, start, noise, end):
    try:
        assert len(load(name, whole[:start] + noise + whole[end:])) > 0
    except errors.DataError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.parquet", lambda frame, name: frame.to_parquet(name)),
        ("a.arrow", lambda frame, name: frame.to_feather(name)),
        ("a.xlsx", lambda frame, name: frame.to_excel(name, startrow=2, startcol=1)),
        ("a.csv", lambda frame, name: frame.to_csv(name, sep=";", encoding="cp1252")),
        ("a.tsv.gz", lambda frame, name: frame.to_csv(name, sep="\t", index=False)),
        ("a.txt", lambda frame, name: frame.to_csv(name, sep="\t", encoding="utf-16")),
        ("a.json.xz", lambda frame, name: frame.to_json(name, orient="records")),
        ("a.jsonl", lambda frame, name: frame.to_json(name, orient="records", lines=True)),
        ("saved", lambda frame, name: datasets.Dataset.from_pandas(frame).save_to_disk(name)),
    ],
)
def test_what_pandas_and_datasets_save_is_read(name, save):
    save(pandas.DataFrame(RECORDS), name)
    assert pairs(load(name)) == TYPED


@pytest.mark.parametrize(
    "make", [list, pandas.DataFrame, datasets.Dataset.from_list, pyarrow.Table.from_pylist]
)
def test_rows_are_taken_from_python(make):
    sources = Inputs.of(TuningConfig(data={"path": make(RECORDS), "eval": make(RECORDS[:1])}))
    assert (pairs(sources.data), pairs(sources.eval)) == (TYPED, TYPED[:1])


@pytest.mark.parametrize("make", [datasets.Dataset.from_list, datasets.Dataset.from_json])
def test_tool_calls_come_out_of_arrow_as_they_went_in(make):
    def row(arguments):
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": arguments}]}
        return {"messages": [{"role": "user", "content": "a"}, call], "Tools": [arguments]}

    rows = [row({"name": "f", "arguments": {key: 1}}) for key in ("city", "query")]
    expected = [(r.messages, r.tools) for r in load("a.jsonl", "\n".join(map(json.dumps, rows)))]
    assert all(tools for _, tools in expected)
    is_file = make == datasets.Dataset.from_json
    (dataset := make("a.jsonl", cache_dir="theirs") if is_file else make(rows)).to_parquet(
        "a.parquet"
    )
    for data in (dataset, "a.parquet"):
        assert [(r.messages, r.tools) for r in Inputs.of(TuningConfig(data=data)).data] == expected


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.tsv", 'prompt\tcompletion\n"a\tb\nc"\td\n', [('"a', "b"), ('c"', "d")]),
        (
            "a.csv",
            'prompt,completion\na,"b\n|Query|Reply|Class|"',
            [("a", "b\n|Query|Reply|Class|")],
        ),
        ("a.json", '{"prompt": "a", "completion": "b", "from": [{"text": "c"}]}', [("a", "b")]),
        (
            "a.json",
            '{"prompt": "a", "completion": [{"role": "CEO"}]}',
            [("a", '[{"role": "CEO"}]')],
        ),
    ],
)
def test_a_cell_is_not_taken_for_the_files_structure(name, text, expected):
    assert pairs(load(name, text)) == expected


def test_a_class_is_read_by_its_name():
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": ["up", "down"]})
    (numbered := rows.class_encode_column("label")).to_parquet("a.parquet")
    for data in (numbered, "a.parquet"):
        dataset = Inputs.of(TuningConfig(data=data, task="classify")).data
        assert [row.label for row in dataset] == ["up", "down"]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Где находится ближайший вокзал?"),
        ("cp932", "一番近い駅はどこですか"),
        ("big5", "請問最近的火車站在哪裡"),
        ("cp1252", "It costs £5"),
        ("cp1252", "How much? It costs £5"),
    ],
)
@pytest.mark.parametrize("ascii_rows", [0, 5000])
def test_a_windows_encoding_is_guessed_with_a_notice(encoding, text, ascii_rows, capsys):
    content = (
        "text\n" + "What is the time in London or Paris and Rome?\n" * ascii_rows + text
    ).encode(encoding)
    assert load("a.tsv", content)[ascii_rows].text == text
    assert f"is read as {encoding}" in capsys.readouterr().err
    named = load("a.tsv", encoding="latin-1")
    assert named[ascii_rows].text == text.encode(encoding).decode("latin-1")


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("word", ["café", "вокзал", "火車站"])
def test_damaged_utf_8_is_never_read_as_a_windows_encoding(mark, word):
    content = f"{mark}text\n{word}\n".encode() + b"caf\xe9 noir\n" + f"{word}\n".encode()
    with pytest.raises(errors.DataError, match=r"(?s)part of it is UTF-8.*data\.encoding"):
        load("a.csv", content)
    rows = load("a.csv", encoding="utf-8", skip_bad_rows=True)
    assert [row.text for row in rows] == [word, word]


def test_a_zero_byte_in_a_short_line_costs_no_other_row():
    rows = load("a.jsonl", b'{"text": "a"}\n\0\0\n{"text": "b"}', skip_bad_rows=True)
    assert [row.text for row in rows] == ["a", "b"]


def test_lines_with_a_zero_byte_do_not_hide_that_a_file_is_utf_8():
    content = "A line of ordinary length with one \0 in it, as logs have.\n" * 100 + "café crème"
    assert load("a.txt", content.encode())[100].text == "café crème"


def test_a_damaged_byte_below_the_sampled_lines_makes_a_bad_row():
    with pytest.raises(errors.DataError, match=r"line 202: the byte 0xE9.*data\.encoding"):
        load("a.csv", ("text\n" + "café\n" * 200).encode() + b"caf\xe9 noir\n")


@pytest.mark.parametrize("first", ["", "вокзал"])
def test_utf_16_with_no_zero_in_its_first_line_is_read(first):
    rows = load("a.txt", f"{first}\nWhere is the station?\n".encode("utf-16-le"))
    assert [row.text for row in rows] == [*filter(None, [first]), "Where is the station?"]


def test_bytes_that_are_not_text_are_refused():
    with pytest.raises(errors.DataError, match=r"(?s)a\.txt has.*the byte 0x80.*data\.encoding"):
        load("a.txt", bytes(range(256)))


def test_ascii_with_control_characters_is_text():
    assert load("a.csv", "text\n\x1b[1ma\n\x1a")[0].text == "\x1b[1ma"


def test_a_json_number_stays_as_it_was_typed():
    assert pairs(load("a.jsonl", '{"prompt": 1e3, "completion": 1.10}')) == [("1e3", "1.10")]


def test_a_workbook_gives_what_its_cells_show():
    book = openpyxl.Workbook()
    for row in (("prompt", "completion"), (7, 0.125), (True, "=) Hi")):
        book.active.append(row)
    book.active["A2"].number_format, book.active["B2"].number_format = "000", "0%"
    book.create_sheet("Notes").append(["Made in May"])
    book.save("a.xlsx")
    assert pairs(load("a.xlsx")) == [("007", "13%"), ("TRUE", "=) Hi")]
    book.create_sheet("More").append(["question", "answer"])
    book["More"].append(["a", "#DIV/0!"])
    book.save("a.xlsx")
    with pytest.raises(errors.DataError, match="several sheets: Sheet, More"):
        load("a.xlsx")
    with pytest.raises(errors.DataError, match="row 2: 'answer' holds Excel's error #DIV/0!"):
        load("a.xlsx", sheet="More")


WHEN = datetime.datetime(2024, 1, 31, 14, 5, 9)
ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
PHONE = "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####"
STYLED = [
    (1234.5, '"$"#,##0.00', "$1,234.50"),
    (-1234.5, "$#,##0", "-$1,235"),
    (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
    (-5, "#,##0_);[Red](#,##0)", "(5)"),
    (-1234.5, ACCOUNTING, "$(1,234.50)"),
    (1234.5, openpyxl.styles.numbers.BUILTIN_FORMATS[44], "$1,234.50"),
    (0, ACCOUNTING, "$-"),
    (" a", ACCOUNTING, " a"),
    (2.5, '0.0# "kg"', "2.5 kg"),
    (0.5, "#.00", ".50"),
    (-0.001, "0.00", "0.00"),
    (-1.25, "General", "-1.25"),
    (1234567, '0.0,,"M"', "1.2M"),
    (99960, "0.00E+00", "1.00E+05"),
    (1.75, "# ?/?", "1 3/4"),
    (12345678, "000-00-0000", "012-34-5678"),
    (2125550100, PHONE, "(212) 555-0100"),
    (5550100, PHONE, "555-0100"),
    (WHEN, "dd/mm/yyyy hh:mm", "31/01/2024 14:05"),
    (WHEN, "[$-409]dddd, mmmm d, yyyy;@", "Wednesday, January 31, 2024"),
    (WHEN, "d-mmm-yy", "31-Jan-24"),
    (WHEN.date(), "mm-dd-yy", "2024-01-31"),
    (WHEN.time(), "h:mm AM/PM", "2:05 PM"),
    (WHEN.time(), "mm:ss.0", "05:09.0"),
    (datetime.timedelta(hours=30, minutes=7), "[h]:mm:ss", "30:07:00"),
]


def save_styled(cells):
    book = openpyxl.Workbook()
    book.active.append(("prompt", "other", "completion"))
    for value, style, *_ in cells:
        book.active.append(("a", "b", value))
        book.active.cell(book.active.max_row, 3).number_format = style
    book.save("a.xlsx")


def test_everyday_formats_are_read_as_they_are_shown():
    save_styled(STYLED)
    assert [answer for _, answer in pairs(load("a.xlsx"))] == [shown for *_, shown in STYLED]


@pytest.mark.parametrize(
    ("value", "style", "cause"),
    [("=A2&B2", "General", "never computed"), (WHEN, "[$-407]d. mmmm", "has the format")],
)
def test_a_cell_whose_text_is_unknown_is_bad_only_where_it_is_used(value, style, cause):
    save_styled([(value, style)])
    with pytest.raises(errors.DataError, match=f"row 2: 'completion' .*{cause}"):
        load("a.xlsx")
    assert pairs(load("a.xlsx", columns={"completion": "other"})) == [("a", "b")]


def test_a_formulas_value_is_read_unless_it_is_a_librarys_zero():
    def with_value(value):
        with zipfile.ZipFile("a.xlsx") as old, zipfile.ZipFile("b.xlsx", "w") as new:
            for name in old.namelist():
                new.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>%d</v>" % value, old.read(name)))
        return load("b.xlsx")

    save_styled([("=LEN(A2)", "General")])
    assert pairs(with_value(1)) == [("a", "1")]
    with pytest.raises(errors.DataError, match="never computed"):
        with_value(0)


@pytest.mark.parametrize(
    ("unit", "texts"),
    [(None, ["a, b", "c", "d"]), ("paragraph", ["a, b\nc", "d"]), ("file", ["a, b\nc\n\nd"])],
)
def test_plain_text_is_cut_as_asked(unit, texts):
    assert [row.text for row in load("a.txt", "a, b\r\nc\r\n\r\nd\r\n", text_rows=unit)] == texts


def test_prose_with_the_names_of_columns_is_no_table():
    lines = ["It has a question, answer, context, and id.", "| Input | Output |"]
    assert [row.text for row in load("a.txt", "\n".join(lines))] == lines


def test_bad_rows_are_skipped_only_when_asked_and_are_counted(capsys):
    text = '{"text": "a"}\n' + '{"text": ""}\n' * 7 + '{"text": "b"}\n'
    with pytest.raises(errors.DataError, match=r"(?s)7 bad row.*line 2.*line 6.*skip_bad_rows"):
        load("a.jsonl", text)
    for _ in range(2):  # The second comes from the cache.
        dataset = load("a.jsonl", skip_bad_rows=True)
        assert ([row.text for row in dataset], dataset.facts.skipped) == (["a", "b"], 7)
        assert "7 bad row(s) of 9 in a.jsonl are skipped" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n")]
)
def test_an_endless_row_is_refused_without_being_held(name, start):
    size = 8 * limits.LONGEST_ROW
    packed = gzip.compress(start.encode()) + gzip.compress(b"x" * 2**20) * (size >> 20)
    tracemalloc.start()
    try:
        with pytest.raises(errors.DataError, match="longer than the limit"):
            load(f"{name}.gz", packed)
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("depth", [limits.DEEPEST_NESTING + 1, 100_000])
def test_endless_nesting_is_refused(depth):
    with pytest.raises(errors.DataError, match="nested deeper than the limit"):
        load("a.jsonl", '{"text": "a", "more": ' + "[" * depth + "]" * depth + "}")


@pytest.mark.parametrize("level", [1, 5, 9])
def test_bzip2_is_read_at_every_level(level):
    assert [row.text for row in load("a.csv.bz2", bz2.compress(b"text\na\n", level))] == ["a"]


def test_a_download_that_was_cut_short_is_named():
    with pytest.raises(errors.DataError, match=r"Cannot read a\.json\.bz2"):
        load("a.json.bz2", bz2.compress(json.dumps(RECORDS).encode())[:-9])


def test_the_cache_follows_the_file_and_repairs_itself():
    first = load("a.csv", "text\na\n")
    assert load("a.csv").folder == first.folder
    (first.folder / "rows.jsonl").write_text("")
    assert (load("a.csv")[0].text, load("a.csv", "text\nb\n")[0].text) == ("a", "b")
