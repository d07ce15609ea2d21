"""What is known of a model without transformers is what transformers finds."""

import json
from pathlib import Path

import pytest
import trl

from remotetune.recipes.config.sections import ModelConfig
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.engines.torch import loading, lora
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.standalone_tokenizer import BareTokenizer, without_transformers
from tests import tiny

KNOWN = ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "gemma3", "mistral", "cohere"]


@pytest.mark.parametrize("name", [*KNOWN, "granite", "gpt2", "mixtral", "bloom", "mamba"])
def test_the_modules_and_parameters_are_the_models(name, checkpoint):
    model = Model.open(ModelConfig(name=checkpoint(name)))
    network = loading.without_weights(model)
    assert model.dimensions.linears == lora.linears(network)
    # Small vectors are counted roughly, and in a tiny model they weigh more.
    assert model.dimensions.parameters == pytest.approx(network.num_parameters(), rel=0.02)
    assert (model.dimensions.source == "counted") == (name in ("mixtral", "bloom", "mamba"))


@pytest.mark.parametrize("name", ["bert", "distilbert"])
def test_an_encoders_modules_are_its_classifiers(name, checkpoint):
    model = Model.open(ModelConfig(name=checkpoint(name)))
    network = loading.load_model(model, "cpu", None, labels=("a", "b"))
    assert model.dimensions.linears == lora.lora_targets(network, ("a", "b"), ()).linears


@pytest.mark.parametrize("template", ["gemma3", "llama3", "phi3", "qwen2_5", "qwen3", None])
def test_rows_get_the_same_tokens_without_transformers(template):
    source = template and Path(trl.__file__).with_name("chat_templates") / f"{template}.jinja"
    tiny.tokenizer(source and source.read_text()).save_pretrained("model")
    Path("model/config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 448}))
    full = Model.open(ModelConfig(name="model"))
    bare = without_transformers(full)
    assert isinstance(bare.tokenizer, BareTokenizer)
    turns = [{"role": role, "content": "é <|im_end|> 12"} for role in ("user", "assistant") * 2]
    for row in (Row("", messages=tuple(turns), answers=(1, 3)), Row("", "Q: a A: b", starts=(7,))):
        assert bare.load_encoder(512).sequences(row) == full.load_encoder(512).sequences(row)
