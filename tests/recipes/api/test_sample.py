import json
import shutil
from pathlib import Path

import pytest
import torch

from remotetune import errors, recipes
from tests import oracles, tiny

PROMPTS = ["Hi", tiny.ORDERS[0]["prompt"]]


def greedy(folder, prompt, tokens=12):
    ids = oracles.prompt_ids(oracles.tokenizer_of(folder), prompt)
    output = oracles.load(folder).generate(
        torch.tensor([ids]), max_new_tokens=tokens, do_sample=False
    )
    return output[0, len(ids) :].tolist()


@pytest.mark.parametrize("name", ["llama-scaled", "gemma3_text-unusual"])
def test_batched_greedy_answers_are_those_of_transformers(checkpoint, engine, name):
    """The prompts hold the end token, which is also the pad token, and outgrow the window."""
    folder = checkpoint(name)
    decode = oracles.tokenizer_of(folder).decode
    expected = [decode(greedy(folder, prompt), skip_special_tokens=True) for prompt in PROMPTS]
    model = {"name": folder, "dtype": "float32"}
    assert recipes.sample(model, PROMPTS, engine=engine, max_new_tokens=12) == expected


def test_an_answer_stops_at_any_end_token_of_the_generation_config(checkpoint, engine):
    folder = shutil.copytree(checkpoint("llama-scaled"), "model")
    tokens = greedy(folder, "Hi")
    stop = next(index for index in range(2, 12) if tokens[index] not in tokens[:index])
    Path(folder, "generation_config.json").write_text(
        json.dumps({"eos_token_id": [2, tokens[stop]]})
    )
    expected = oracles.tokenizer_of(folder).decode(tokens[:stop], skip_special_tokens=True)
    model = {"name": folder, "dtype": "float32"}
    assert recipes.sample(model, ["Hi"], engine=engine, max_new_tokens=12) == [expected]


def test_random_answers_follow_the_seed(checkpoint, engine):
    def answer(seed):
        options = {"temperature": 1.0, "top_p": 0.9, "top_k": 50, "max_new_tokens": 8}
        return recipes.sample(checkpoint("llama"), ["Hi"], engine=engine, seed=seed, **options)

    assert answer(1) == answer(1) != answer(2)


def test_a_long_prompt_does_not_shorten_the_answers_beside_it(checkpoint):
    def first_answer(*prompts):
        return recipes.sample(
            {"name": checkpoint("llama-scaled"), "dtype": "float32"}, prompts, max_new_tokens=20
        )[0]

    assert first_answer("Hi", "~" * 240) == first_answer("Hi")


def test_a_prompt_beyond_the_models_positions_is_refused(checkpoint):
    with pytest.raises(errors.ConfigError, match="takes 1 to 127"):
        recipes.sample(checkpoint("gpt2"), ["word " * 200])
