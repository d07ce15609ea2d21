import pytest
from huggingface_hub import hf_hub_download

from remotetune.recipes.models import tensors
from remotetune.recipes.models.lora_targets import LoraTargets
from remotetune.recipes.models.untrained_tokens import untrained_tokens


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("SmolLM2-135M-Instruct", []),
        pytest.param("SmolLM2-135M", [1, 2], marks=pytest.mark.thorough),
    ],
)
def test_a_real_models_chat_tokens_are_untrained_until_it_is_tuned_for_chat(name, expected):
    with tensors.opened(hf_hub_download(f"HuggingFaceTB/{name}", "model.safetensors")) as file:
        table = file.get_tensor("model.embed_tokens.weight")
    lora_targets = LoraTargets({}, (), {}, len(table), (), lambda tokens: {"table": table[tokens]})
    # <|endoftext|>, <|im_start|> and <|im_end|>, of its 17 special tokens.
    assert untrained_tokens(lora_targets, [0, 1, 2], range(17)) == expected
