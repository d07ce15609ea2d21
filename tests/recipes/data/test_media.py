"""A row with an image, audio or video is refused, in each form that data sets give it."""

import datasets
import pytest

from remotetune.errors import DataError
from remotetune.recipes.config.sections import DataConfig
from remotetune.recipes.data.in_memory import as_file
from remotetune.recipes.data.loading import load_dataset

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
ANSWER = {"role": "assistant", "content": "A cat."}
PLAIN = {"prompt": "What is this?", "completion": "A cat."}
PARTS = [{"type": "image"}, {"type": "text", "text": "What is this?"}]


def asked(**message):
    return {"messages": [{"role": "user", "content": "What is this?", **message}, ANSWER]}


def load(rows, task="sft", **settings):
    return load_dataset(as_file(rows), DataConfig(**settings), task)


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (asked(content=PARTS), "'image'"),
        (asked(content=[{"type": "video_url", "video_url": {"url": "a.mp4"}}]), "'video_url'"),
        (asked(content=[{"type": "input_audio", "input_audio": {"data": "AA"}}]), "'input_audio'"),
        (asked(images=["iVBORw0KGgo" * 8]), "'images' holds an image"),
        (PLAIN | {"prompt": PARTS}, "'image'"),
        (asked() | {"images": ["photos/a cat.JPG"]}, "'images' holds an image"),
        (asked() | {"images": '["cat.png"]'}, "'images' holds an image"),
        (PLAIN | {"Image": "https://example.com/cat"}, "'Image' holds an image"),
        (PLAIN | {"image": PNG}, "'image' holds an image"),
        (PLAIN | {"audio": {"array": [0.1], "sampling_rate": 16000}}, "'audio' holds audio"),
        (PLAIN | {"videos": ["cat.mp4"]}, "'videos' holds a video"),
    ],
)
def test_a_row_with_media_is_refused(row, said):
    with pytest.raises(DataError, match=f"{said}, and only text is tuned"):
        load([row])


def test_a_vision_data_set_of_pairs_is_refused_as_parquet():
    row = {"prompt": "What?", "chosen": "A", "rejected": "B", "images": [{"bytes": PNG}]}
    rows = datasets.Dataset.from_list([row]).cast_column("images", [datasets.Image()])
    rows.to_parquet("pairs.parquet")

    with pytest.raises(DataError, match="'images' holds an image"):
        load("pairs.parquet", "dpo")


def test_rows_without_media_are_kept_when_the_others_are_skipped():
    cells = [["cat.png"], [], None, "", "A caption.", {"bytes": None, "path": None}]

    assert len(load([PLAIN | {"images": cell} for cell in cells], skip_bad_rows=True)) == 5


def test_a_column_that_is_named_for_a_role_is_text():
    rows = [{"prompt": "Name the file.", "image": "cat.png"}]

    [row] = load(rows, columns={"prompt": "prompt", "completion": "image"})

    assert row.messages[-1]["content"] == "cat.png"
