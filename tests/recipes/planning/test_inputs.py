import gc
import gzip
import io
import json
import tarfile
import tempfile
from pathlib import Path

import pytest

from remotetune import errors, recipes
from remotetune.recipes.files import archive
from tests import oracles, tiny


def member(name, kind=tarfile.REGTYPE, size=0, link=""):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.linkname = kind, size, link
    return info


def packed(members):
    """Headers alone, so that a huge member costs nothing to make."""
    Path("a.tar.gz").write_bytes(gzip.compress(b"".join(info.tobuf() for info in members), 1))
    return Path("a.tar.gz")


def test_an_adapter_is_the_same_as_a_folder_url_or_archive(checkpoint):
    folder = checkpoint("llama")
    adapted = oracles.train_adapter(folder, "my run/adapter", tiny.ORDERS[:2])
    for name, inner in (("flat.tar.gz", "."), ("nested.tgz", "model/adapter")):
        with tarfile.open(name, "w:gz") as tar:
            tar.add("my run/adapter", inner)
    data = tiny.write_rows("a.jsonl", tiny.ORDERS[:2])
    expected = oracles.loss(adapted, oracles.tokenizer_of(folder), tiny.ORDERS[:2]).item()
    uris = [Path(name).absolute().as_uri() for name in ("my run/adapter", "flat.tar.gz")]
    for adapter in ("my run", "flat.tar.gz", "nested.tgz", *uris):
        scores = recipes.evaluate({"dtype": "float32"}, data, adapter=adapter)
        assert scores["eval_loss"] == pytest.approx(expected, abs=1e-5), adapter


def test_an_unpacked_adapter_lasts_as_long_as_it_is_needed(tune, checkpoint, monkeypatch):
    """The run's adapter has a tokenizer, which is read well after the archive is unpacked."""
    archive.pack(tune().adapter, Path("a.tar.gz"))
    (temporary := Path("temporary").absolute()).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def left():
        gc.collect()
        return list(temporary.glob("remotetune-*"))

    folder = checkpoint("llama")
    tune(model={"adapter": "a.tar.gz"})
    recipes.sample(folder, ["Hi"], adapter="a.tar.gz", max_new_tokens=1)
    recipes.merge(folder, "a.tar.gz", "merged")
    assert not left()
    adapted = recipes.apply_lora(recipes.load_model(folder, engine="torch"), adapter="a.tar.gz")
    assert left()
    recipes.save_adapter(adapted, "saved")
    del adapted
    assert not left()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([member("a", tarfile.SYMTYPE, link="b")], "is a link"),
        ([member("b"), member("a", tarfile.LNKTYPE, link="b")], "is a link"),
        ([member("a", tarfile.CHRTYPE)], "is a device"),
        ([member("a", tarfile.FIFOTYPE)], "is a device"),
        ([member("a/../../escaped")], "leads out"),
        ([member("/escaped")], "leads out"),
        ([member("a", size=20 * 2**30 + 1)], "over 20 GiB"),
        ([member(f"{n}", tarfile.DIRTYPE) for n in range(20_001)], "over 20,000 members"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_dangerous_archive_is_refused(members, message):
    with pytest.raises(errors.ModelError, match=message):
        archive.unpack(packed(members), Path("out"))
    assert not Path("escaped").exists()


def test_an_archive_at_the_limit_of_members_is_taken():
    folders = [member(f"{n}", tarfile.DIRTYPE) for n in range(19_999)]
    archive.unpack(packed([*folders, member("last")]), Path("out"))
    assert Path("out/last").is_file()


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-40], lambda b: b[:-8] + bytes(8), lambda b: b"no"]
)
def test_a_damaged_archive_is_refused(damage):
    with tarfile.open("a.tar.gz", "w:gz") as tar:
        tar.addfile(member("a", size=4), io.BytesIO(b"data"))
    Path("a.tar.gz").write_bytes(damage(Path("a.tar.gz").read_bytes()))
    with pytest.raises(errors.ModelError, match="Cannot unpack"):
        archive.unpack(Path("a.tar.gz"), Path("out"))


def test_an_archive_with_no_adapter_or_two_says_so():
    for names, message in (("a", "holds no adapter_config"), ("ab", "several folders: a, b")):
        file = "x" if names == "a" else "adapter_config.json"
        with pytest.raises(errors.ModelError, match=message):
            recipes.sample("m", ["a"], adapter=packed([member(f"{n}/{file}") for n in names]))


def test_a_password_in_a_url_is_neither_shown_nor_stored(tune):
    with pytest.raises(errors.DataError, match="Cannot fetch") as caught:
        tune(data={"path": "http://me:hunter2@127.0.0.1/a.jsonl"})
    assert "hunter2" not in str(caught.value)
    result = tune(output="memory://me:hunter2@bucket/run")
    assert "hunter2" not in (result.output / "config.json").read_text()


def test_with_no_model_named_a_run_continues_on_the_adapters_own(tune):
    parent = tune()
    settings = {"data": {"path": "train.jsonl", "eval": "eval.jsonl"}, "samples": []}
    child = recipes.sft(model={"adapter": parent.adapter, "dtype": "float32"}, **settings)
    assert child.metrics["eval_loss_before"] == pytest.approx(parent.metrics["eval_loss"], abs=1e-5)
    config = parent.adapter / "adapter_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "/x"})
    )
    with pytest.raises(errors.ModelError, match="the model that the adapter names"):
        recipes.sft(model={"adapter": parent.adapter}, **settings)
