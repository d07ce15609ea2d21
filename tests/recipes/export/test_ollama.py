"""Exported Modelfiles in Ollama itself, against transformers."""

import pytest

from remotetune import recipes
from tests import oracles, servers
from tests.recipes.export.runs import DAY, SYSTEM, adapt, chat_tokens
from tests.templates import bot, system, user

pytestmark = [pytest.mark.long, pytest.mark.thorough]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with servers.ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def check_prompt(ollama, name, messages, tokenizer, expected):
    """Ollama shows a prompt's text, to which it may add the start token, and counts its tokens."""
    text = ollama.chat(name, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
    assert expected in (tokenizer.encode(text), tokenizer.encode(text, add_special_tokens=False))
    assert ollama.chat(name, messages)["prompt_eval_count"] == len(expected)


@pytest.mark.parametrize(
    "name", ["llama3", "smollm2", "mistral", "nemo", "qwen2", "qwen3", "gemma3_text", "gemma3"]
)
def test_ollama_makes_the_prompts_of_training(ollama, base, name):
    folder, kwargs = base(name), {"enable_thinking": False} if name == "qwen3" else {}
    adapt(folder, prompt_system=SYSTEM, chat_template_kwargs=kwargs, template_date=str(DAY))
    ollama.create(name, recipes.export(folder, "adapter", "out", format="ollama") / "Modelfile")
    tokenizer, asked = oracles.tokenizer_of(folder), [user("Two teas for Zoë! \n")]
    longer = [user("Tea."), bot("Yes. "), user(" More"), bot("No"), *asked]
    for sent, trained in (
        (asked, [system(SYSTEM), *asked]),
        (longer, [system(SYSTEM), *longer]),
        ([system("Be brief.\n"), *longer], [system("Be brief.\n"), *longer]),
    ):
        check_prompt(ollama, name, sent, tokenizer, chat_tokens(tokenizer, trained, **kwargs))


def test_a_run_on_plain_text_gets_the_users_message_alone(ollama, base):
    folder = base("llama3")
    adapt(folder, prompt_format="text")
    ollama.create("text", recipes.export(folder, "adapter", "out", format="ollama") / "Modelfile")
    tokenizer = oracles.tokenizer_of(folder)
    check_prompt(ollama, "text", [user("Two teas")], tokenizer, tokenizer.encode("Two teas"))
