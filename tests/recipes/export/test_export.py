"""What export refuses, where it writes, and what its files hold."""

import os
import shutil
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import transformers

from remotetune import errors, recipes
from remotetune.recipes.api.export import placing
from remotetune.recipes.models.gguf import writer
from tests import oracles, programs, tiny
from tests.recipes.export import published


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    oracles.train_adapter(checkpoint("llama"), folder, tiny.ORDERS[:1])
    return folder


@pytest.fixture
def weightless(checkpoint):
    """A copy whose weights cannot be read, so a refusal has to come before they are."""

    def copy(name="llama", **changes):
        shutil.copytree(checkpoint(name), "base")
        for path in Path("base").glob("*.safetensors"):
            path.write_text("")
        published.edit("base/config.json", **changes)
        return "base"

    return copy


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gpt2", {}, "of the type gpt2, and export knows Gemma 3, Llama, Mistral, Qwen2 and Qwen3"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "classifier"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope type 'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "mscale": 2.0}}, "mscale to 2.0"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantized with gptq"),
        ("qwen2", {"head_dim": 8}, "head_dim to 8"),
        ("qwen3", {"attention_bias": True}, "attention_bias to True"),
        ("gemma3_text", {"layer_types": ["full_attention"] * 7}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_a_model_that_llama_cpp_would_compute_otherwise_is_refused(
    weightless, name, changes, words
):
    with pytest.raises(errors.ModelError, match=words):
        recipes.export(weightless(name, **changes), None, "out/a.gguf")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"pre_tokenizer": {"type": "Whitespace"}}, "no pre-tokenizer .*Whitespace"),
        ({"normalizer": {"type": "Lowercase"}}, "no pre-tokenizer .*Lowercase"),
        ({"model": {"type": "Unigram"}}, "a Unigram model"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(weightless, changes, words):
    published.edit(f"{weightless()}/tokenizer.json", **changes)
    with pytest.raises(errors.ModelError, match=words):
        recipes.export("base", None, "a.gguf")


def test_a_byte_fallback_tokenizer_with_other_merges_than_sentencepieces_is_refused(weightless):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "b", "c", "bc", "ab", "abc"]
    merges = [("b", "c"), ("a", "b"), ("ab", "c")]
    tokenizer = transformers.LlamaTokenizer({x: n for n, x in enumerate(pieces)}, merges)
    tokenizer.save_pretrained(weightless())
    Path("base/chat_template.jinja").unlink()
    with pytest.raises(errors.ModelError, match="would merge other pairs"):
        recipes.export("base", None, "a.gguf")


def test_a_template_whose_token_swallows_blanks_is_refused(weightless):
    tokenizer = tiny.tokenizer("{% for m in messages %}<turn> {{ m.content }}{% endfor %}")
    tokenizer.add_tokens([tokenizers.AddedToken("<turn>", rstrip=True)])
    tokenizer.save_pretrained(weightless())
    with pytest.raises(errors.ModelError, match="template's text into other tokens"):
        recipes.export("base", None, "a.gguf")


@pytest.mark.parametrize(
    ("notes", "words"),
    [
        ({"prompt_system": "Never write <|im_end|>."}, "spells a special token"),
        ({"end_tokens": [0, 1, 3]}, "only 3 end tokens"),
    ],
)
def test_notes_that_a_server_cannot_follow_are_refused(weightless, notes, words):
    published.edit(f"{weightless()}/remotetune.json", **notes)
    with pytest.raises(errors.ModelError, match=words):
        recipes.export("base", None, "a.gguf")


@pytest.mark.parametrize(
    ("lora", "words"),
    [
        ({"trainable_token_indices": [5]}, "embedding rows.*\n.*format gguf"),
        ({"target_modules": ["lm_head"]}, "tied to the embeddings"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_an_adapter_that_llama_cpp_cannot_apply_is_refused(checkpoint, lora, words):
    model = oracles.train_adapter(checkpoint("llama"), "adapter", tiny.ORDERS[:1], **lora)
    model.save_pretrained("adapter", save_embedding_layers=False)
    with pytest.raises(errors.ModelError, match=words):
        recipes.export({}, "adapter", "a.gguf", format="gguf-lora")


def test_an_adapter_alone_needs_no_weights_and_has_to_fit(weightless, adapter):
    path = recipes.export(weightless(), adapter, "a.gguf", format="gguf-lora")
    assert len(tensors_of(path)) == 2 * 7 * 2
    published.edit("base/config.json", intermediate_size=128)
    with pytest.raises(errors.ModelError, match="does not fit"):
        recipes.export("base", adapter, "b.gguf", format="gguf-lora")
    with pytest.raises(errors.ModelError, match="there is none"):
        recipes.export("base", None, "b.gguf", format="gguf-lora")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"format": "ggufs"}, errors.ConfigError, "Did you mean 'gguf'"),
        ({"dtype": "bfloat16"}, errors.ConfigError, "Did you mean 'bf16'"),
        ({"dtype": "iq1_s"}, errors.ConfigError, "--imatrix"),
        ({"dtype": "q4_0", "format": "gguf-lora"}, errors.ConfigError, "only of a whole model"),
        ({"dtype": "Q4_K_M"}, errors.MissingExtraError, "llama-quantize, which is not on the PATH"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_opened(options, error, words, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(error, match=words):
        recipes.export("./missing", None, "a.gguf", **options)


def test_the_checks_for_a_remote_export_need_only_the_core(checkpoint, adapter):
    code = f"""
import sys
sys.modules.update(transformers=None, gguf=None)
from remotetune import errors, recipes
from remotetune.recipes.api import export
config = export.TuningConfig(model={checkpoint("llama")!r})
tuned = export.open_tuned(config, {str(adapter)!r}, export.TempFolders())
for format, dtype in ("gguf", "Q4_K_M"), ("gguf-lora", "f16"), ("ollama", "q8_0"):
    export.check_exportable(tuned, format, dtype)
try:
    recipes.export({{}}, {str(adapter)!r}, "a.gguf")
except errors.MissingExtraError as error:
    print(error)
"""
    assert "remotetune[gguf]" in programs.python("-c", code)


def test_rows_that_q8s_block_does_not_divide_are_f16_and_vectors_f32():
    tiny.save("llama-biased", "base", intermediate_size=72)
    found = tensors_of(recipes.export("base", None, "a.gguf", dtype="Q8_0"))
    names = ("ffn_up.weight", "ffn_down.weight", "ffn_up.bias", "ffn_norm.weight")
    kinds = [found[f"blk.0.{name}"].tensor_type.name for name in names]
    assert kinds == ["Q8_0", "F16", "F32", "F32"]


@pytest.mark.parametrize("stored", ["head alone", "a copy", "another head"])
def test_a_tied_head_is_written_only_if_it_is_its_own(checkpoint, stored):
    path = Path(shutil.copytree(checkpoint("llama"), "base"), "model.safetensors")
    weights = safetensors.numpy.load_file(path)
    table = weights["model.embed_tokens.weight"]
    weights["lm_head.weight"] = table + (stored == "another head")
    if stored == "head alone":
        del weights["model.embed_tokens.weight"]
    safetensors.numpy.save_file(weights, path)
    found = tensors_of(recipes.export("base", None, "a.gguf", dtype="f32"))
    np.testing.assert_array_equal(found["token_embd.weight"].data, table)
    assert ("output.weight" in found) == (stored == "another head")


def test_a_tokenizer_with_more_tokens_than_rows_is_cut_as_gemmas_is():
    tiny.save("llama", "base", vocab_size=439)
    fields = gguf.GGUFReader(recipes.export("base", None, "a.gguf")).fields
    assert len(fields["tokenizer.ggml.tokens"].contents()) == 439


def test_a_merged_model_exports_as_its_adapter_does(checkpoint, adapter):
    merged = recipes.merge(checkpoint("llama"), adapter, "merged")
    files = [
        recipes.export({}, adapter, "a.gguf"),
        recipes.export({}, merged, "b.gguf"),
        recipes.export(merged, None, "c.gguf"),
    ]
    assert len({path.read_bytes() for path in files}) == 1


def test_the_model_is_never_in_memory_as_a_whole():
    tiny.save("llama", "base", num_hidden_layers=12, hidden_size=256, intermediate_size=512)
    recipes.export("base", None, "imports.gguf")
    tracemalloc.start()
    path = recipes.export("base", None, "a.gguf", dtype="f32")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5


@pytest.mark.parametrize(("value", "words"), [(np.nan, "holds nan"), (1e6, "too large for f16")])
def test_a_weight_that_cannot_be_stored_leaves_no_file(checkpoint, value, words):
    path = Path(shutil.copytree(checkpoint("llama"), "base"), "model.safetensors")
    weights = safetensors.numpy.load_file(path)
    weights["model.layers.1.mlp.up_proj.weight"][0, 0] = value
    safetensors.numpy.save_file(weights, path)
    with pytest.raises(errors.ModelError, match=words):
        recipes.export("base", None, "out/a.gguf", dtype="f16")
    assert os.listdir("out") == []


@pytest.mark.parametrize("format", ["gguf", "gguf-lora", "ollama"])
def test_an_earlier_export_is_replaced_only_when_asked_and_only_whole(adapter, format, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}

    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    assert recipes.export({}, adapter, "out/a", format=format) == Path("out/a").absolute()
    first = contents()
    with pytest.raises(errors.OutputError, match="overwrite=True"):
        recipes.export({}, adapter, "out/a", format=format, dtype="f16")
    with monkeypatch.context() as patched, pytest.raises(errors.OutputError, match="No space"):
        patched.setattr(writer, "_encoded", fill_the_disk)
        recipes.export({}, adapter, "out/a", format=format, dtype="f16", overwrite=True)
    assert contents() == first
    recipes.export({}, adapter, "out/a", format=format, dtype="f16", overwrite=True)
    assert contents().keys() == first.keys()
    assert contents() != first


@pytest.mark.parametrize(
    ("format", "path", "words"),
    [
        ("gguf", "a", "not an earlier export"),
        ("gguf", "a/notes.txt", "is a folder"),
        ("gguf-lora", "a.jinja", "not an earlier export"),
        ("ollama", "a/Modelfile", "not just an earlier model"),
        ("ollama", "a", "is a file"),
    ],
)
def test_nothing_else_is_ever_replaced(adapter, format, path, words):
    programs.write({path: "mine"})
    with pytest.raises(errors.OutputError, match=words):
        recipes.export({}, adapter, "a", format=format, overwrite=True)
    assert Path(path).read_text() == "mine"


def test_a_file_that_appears_during_the_export_is_kept():
    with (
        pytest.raises(errors.OutputError, match="exists"),
        placing("a.gguf", "gguf", overwrite=False) as (partial, final),
    ):
        partial.write_text("GGUF ours")
        final.write_text("GGUF theirs")
    assert Path("a.gguf").read_text() == "GGUF theirs"


def test_a_downloaded_adapter_gets_its_template_beside_it(adapter, capsys):
    made = recipes.export({}, adapter, "host/a.gguf", format="gguf-lora")
    with placing("b.gguf", "gguf-lora", overwrite=False) as (partial, _):
        shutil.copy(made, partial)
    stored = gguf.GGUFReader(made).fields["tokenizer.chat_template"].contents()
    assert Path("b.gguf.jinja").read_text() == stored
    assert f"--chat-template-file {Path('b.gguf.jinja').absolute()}" in capsys.readouterr().err


def test_a_modelfile_quotes_a_system_prompt_and_leaves_the_start_token_to_ollama(checkpoint):
    shutil.copytree(checkpoint("llama"), "base")
    published.edit("base/remotetune.json", prompt_system='a """ {{ .B }} \\n\u00a0\nFROM c')
    text = (recipes.export("base", None, "a", format="ollama") / "Modelfile").read_text()
    _, template, _ = text.split('"""')
    assert (
        r"<|im_start|>system\na \x22\x22\x22 {{ .B }} \\n\U000000a0\nFROM c<|im_end|>" in template
    )
    assert "<s>" not in template


def test_a_template_that_numbers_its_turns_is_refused_for_ollama(weightless):
    numbered = "{% for m in messages %}{{ loop.index }}: {{ m.content }}\n{% endfor %}"
    Path(weightless(), "chat_template.jinja").write_text(numbered)
    with pytest.raises(errors.ModelError, match="Use the format gguf"):
        recipes.export("base", None, "a", format="ollama")
