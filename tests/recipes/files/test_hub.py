import json
import shutil
import time
from pathlib import Path

import huggingface_hub.constants
import huggingface_hub.hf_api
import pytest

from remotetune import errors, recipes
from remotetune.recipes.config.sections import ModelConfig
from remotetune.recipes.files.hub import Repository
from remotetune.recipes.models.model_info import Model
from tests import servers, tiny

NAME = "me/model"


@pytest.fixture
def hub(checkpoint, monkeypatch):
    """Serves a sharded model, with an end token that only generation_config.json has."""
    constants, waits = huggingface_hub.constants, []
    with servers.hub() as (url, _, files):
        files |= {path.name: path.read_bytes() for path in Path(checkpoint("qwen3")).iterdir()}
        files["generation_config.json"] = json.dumps({"eos_token_id": [2, 3]}).encode()
        point_at(url, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("cache").absolute()))
        monkeypatch.setattr("huggingface_hub.utils._http.time", Clock(waits))
        yield files, waits


class Clock:
    """Notes the client's waits between its tries, and skips them."""

    def __init__(self, waits):
        self.sleep = waits.append

    def __getattr__(self, name):
        return getattr(time, name)


def point_at(url, monkeypatch):
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It keeps its first endpoint.


def end_tokens():
    return Model.open(ModelConfig(name=NAME)).load_encoder(None).end_tokens


@pytest.mark.parametrize("failure", [429, 503, 403, None])
@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja"])
def test_a_file_that_the_hub_fails_to_give_is_an_error_until_it_is_cached(hub, name, failure):
    files, _ = hub
    content, files[name] = files[name], failure
    with pytest.raises(errors.ModelError, match=f"its {name} cannot be fetched"):
        end_tokens()
    files[name] = content
    assert end_tokens() == [2, 3]
    files[name] = failure
    assert end_tokens() == [2, 3]


def test_a_file_that_the_model_lacks_is_no_error(hub):
    del hub[0]["generation_config.json"]
    assert end_tokens() == [2]


@pytest.mark.parametrize("how", ["unreachable", "unlisted", "HF_HUB_OFFLINE"])
def test_a_cached_sharded_model_works_offline_at_once(hub, tune, how, monkeypatch):
    result = tune(model={"name": NAME}, samples=["Hi"], sample_tokens=4)
    if how != "unreachable":  # As other tools leave a cache, with no record of what is absent.
        [repository] = Path("cache").glob("models--*")
        for path in repository.iterdir():
            if path.name not in ("blobs", "refs", "snapshots"):
                shutil.rmtree(path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", how == "HF_HUB_OFFLINE")
    point_at(f"http://127.0.0.1:{servers.free_port()}", monkeypatch)
    answers = recipes.sample({}, ["Hi"], adapter=result.adapter, max_new_tokens=4)
    assert answers == [result.samples[0].after]
    assert (recipes.merge({}, result.adapter, "merged") / "generation_config.json").is_file()
    assert hub[1] == []


def test_an_adapter_keeps_to_its_bases_commit_also_when_the_base_is_named(hub, tune, monkeypatch):
    adapter, asked, real = tune(model={"name": NAME}).adapter, [], Repository.open.__func__

    def opened(cls, name, revision, **options):
        asked.extend([revision] * (name == NAME))
        return real(cls, name, revision, **options)

    monkeypatch.setattr(Repository, "open", classmethod(opened))
    for model in ({}, NAME, {"name": NAME, "revision": "main"}):
        recipes.sample(model, [tiny.ORDERS[0]["prompt"]], adapter=adapter, max_new_tokens=1)
    assert asked == ["a" * 40, "a" * 40, "main"]


def test_a_cached_model_works_when_every_connection_is_lost(hub):
    assert end_tokens() == [2, 3]
    hub[0].update(dict.fromkeys(hub[0]))
    assert (end_tokens(), hub[1]) == ([2, 3], [])


def test_a_whole_model_on_the_hub_remembers_its_run(hub, tune):
    result = tune(data={"system": "Use JSON."}, lora={"rank": 0})
    hub[0].clear()
    hub[0].update({path.name: path.read_bytes() for path in result.adapter.iterdir()})
    scores = recipes.evaluate(NAME, "eval.jsonl")
    assert scores["eval_loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-4)


def test_a_hub_that_fails_during_full_tuning_costs_nothing(hub, tune, monkeypatch):
    files = hub[0]
    files["preprocessor_config.json"] = b"{}"
    stepped = "remotetune.recipes.training.progress.Progress.stepped"
    monkeypatch.setattr(stepped, lambda *_: files.update(dict.fromkeys(files, 503)))
    result = tune(model={"name": NAME}, lora={"rank": 0})
    assert (result.adapter / "preprocessor_config.json").is_file()
