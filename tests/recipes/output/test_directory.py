import json
import shutil
from pathlib import Path

import pytest

from remotetune import errors
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.output.directory import OutputFolder
from tests import programs

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "output-1"


def test_a_folder_of_format_1_opens():
    identity = json.loads((FORMAT_1 / "config.json").read_text())["identity"]
    result = OutputFolder(FORMAT_1).check(identity | {"a.later_setting": 1})
    assert [line["step"] for line in result.history] == [1, 2]
    assert result.metrics["eval_loss"] == result.history[-1]["eval_loss"]
    assert result.samples[0].prompt == "Hi"
    assert Adapter.load(str(result.adapter)).rank == 1


def test_a_later_format_asks_for_an_upgrade():
    programs.write({"run/config.json": '{"format_version": 2}'})
    with pytest.raises(errors.OutputError, match="Upgrade remotetune"):
        OutputFolder(Path("run")).check({})


def test_a_finished_run_without_its_adapter_is_not_returned():
    shutil.copytree(FORMAT_1, "run", ignore=shutil.ignore_patterns("adapter"))
    with pytest.raises(errors.OutputError, match="missing or damaged"):
        OutputFolder(Path("run")).result()


@pytest.mark.parametrize("name", ["run/config.json", "run/adapter/mine", "run"])
def test_somebody_elses_files_are_refused(name):
    programs.write({name: '{"model_type": "llama"}'})
    with pytest.raises(errors.OutputError, match="Choose another output"):
        OutputFolder(Path("run").absolute()).check({})


def test_a_second_run_on_one_folder_is_refused_until_the_first_ends():
    folder = OutputFolder(Path("run"))
    with folder.locked(), pytest.raises(errors.OutputError, match="Another run"), folder.locked():
        pass
    with folder.locked():
        assert folder.path.is_dir()
    assert not folder.path.exists()
