"""What is known of a model without transformers is what transformers finds."""

import copy
import json
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
import trl

from remotetune.recipes.config.sections import ModelConfig
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.engines.dimensions import dimensions_of
from remotetune.recipes.engines.torch import loading, lora
from remotetune.recipes.models.families import known_families
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.standalone_tokenizer import StandaloneTokenizer, without_transformers
from tests import tiny
from tests.recipes.families import published

KNOWN = [family for family in known_families().values() if family.linears or family.holds]
UNKNOWN = ["olmoe", "bloom", "mamba"]
DECODERS = [x.model_type for x in KNOWN if not x.is_encoder]
DECODERS += ["gemma4_text-experts", "qwen3_moe-sparse"]


def described(name):
    """A model with no weights. One that `tiny` lacks takes the sizes of its BERT."""
    settings = copy.deepcopy(tiny.CONFIGS.get(name, tiny.CONFIGS["bert"]))
    transformers.AutoConfig.for_model(name.partition("-")[0], **settings).save_pretrained("model")
    return Model.open(ModelConfig(name="model"))


@pytest.mark.parametrize("name", DECODERS + UNKNOWN)
def test_the_modules_and_parameters_are_the_models(name):
    model = described(name)
    network = loading.without_weights(model)
    assert dimensions_of(model).linears == lora.linears(network)
    # Small vectors are counted roughly, and in a tiny model they weigh more.
    assert dimensions_of(model).parameters == pytest.approx(network.num_parameters(), rel=0.02)
    assert (dimensions_of(model).source == "counted") == (name in UNKNOWN)


@pytest.mark.parametrize("name", published.CONFIGS)
def test_the_plan_counts_a_published_model_as_transformers_does(name):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(published.CONFIGS[name]))
    model = Model.open(ModelConfig(name="model"))
    with torch.device("meta"):
        network = getattr(transformers, model.config["architectures"][0])(model.load_config())
    counted = dimensions_of(model)
    assert counted.source == "family"
    assert counted.linears == lora.linears(network)
    assert counted.parameters == pytest.approx(network.num_parameters(), rel=0.01)


def test_a_model_is_counted_once():
    model = described("olmoe")
    with mock.patch.object(loading, "without_weights", wraps=loading.without_weights) as built:
        dimensions_of(model)
        dimensions_of(pickle.loads(pickle.dumps(model)))
    assert built.call_count == 1


@pytest.mark.parametrize("name", [x.model_type for x in KNOWN if x.is_encoder])
def test_an_encoders_modules_are_its_classifiers(name):
    model = described(name)
    network = transformers.AutoModelForSequenceClassification.from_config(model.load_config())
    assert dimensions_of(model).linears == lora.lora_targets(network, ("a", "b"), ()).linears


@pytest.mark.parametrize("template", ["gemma3", "llama3", "phi3", "qwen2_5", "qwen3", None])
def test_rows_get_the_same_tokens_without_transformers(template):
    source = template and Path(trl.__file__).with_name("chat_templates") / f"{template}.jinja"
    tiny.tokenizer(source and source.read_text()).save_pretrained("model")
    Path("model/config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 448}))
    full = Model.open(ModelConfig(name="model"))
    bare = without_transformers(full)
    assert isinstance(bare.tokenizer, StandaloneTokenizer)
    turns = [{"role": role, "content": "é <|im_end|> 12"} for role in ("user", "assistant") * 2]
    for row in (Row("", messages=tuple(turns), answers=(1, 3)), Row("", "Q: a A: b", starts=(7,))):
        assert bare.load_encoder(512).sequences(row) == full.load_encoder(512).sequences(row)
