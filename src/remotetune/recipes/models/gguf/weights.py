"""The tensors of a model or an adapter, under llama.cpp's names and in its layout."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from remotetune.errors import ModelError
from remotetune.recipes.models.export import Change
from remotetune.recipes.models.families.base import llama_linears
from remotetune.recipes.models.gguf import rope
from remotetune.recipes.models.gguf.architecture import Architecture
from remotetune.recipes.models.gguf.refusal import refusal
from remotetune.recipes.models.lora import Adapter, renamed
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.sharded_weights import HEAD, Shards
from remotetune.recipes.models.tensors import Tensor, grown

_EMBEDDINGS = "model.embed_tokens.weight"
_LINEARS = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_ROTATED = re.compile(r"\.attn_[qk]\.")
_MERGE_IN = "Use the format gguf, which merges the adapter in."


@dataclass(frozen=True)
class LazyTensor:
    """A file lists all its tensors before the first one's values."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def of_model(
    model: Model, architecture: Architecture, changes: Mapping[str, Change]
) -> list[LazyTensor]:
    """`changes` goes by the stored names."""
    shards = Shards(model.repository)
    stored_vocabulary = architecture.config.size("vocab_size")

    def read(key: str, source: str, shape: tuple[int, ...], name: str) -> Tensor:
        tensor = shards.expect(source, shape)
        return _laid_out(name, changes[key](tensor, ()) if key in changes else tensor, architecture)

    def lazy(source: str, name: str, shape: tuple[int, ...]) -> LazyTensor:
        key = shards.key(source) or source
        return LazyTensor(name, shape, functools.partial(read, key, source, shape, name))

    def table(source: str, name: str) -> LazyTensor:
        rows, width = architecture.vocabulary, architecture.config.width
        stored = lazy(source, name, (stored_vocabulary, width))
        return LazyTensor(name, (rows, width), lambda: grown(stored.read(), rows))

    # Of embeddings and a head that are tied, either one may be what is stored.
    embeddings = HEAD if architecture.is_tied and not shards.key(_EMBEDDINGS) else _EMBEDDINGS
    tensors = [table(embeddings, "token_embd.weight")]
    if not architecture.is_tied or (
        embeddings != HEAD and (shards.key(HEAD) in changes or shards.has_own_head())
    ):
        tensors.append(table(HEAD, "output.weight"))
    tensors += (lazy(*entry) for entry in _decoder(architecture))
    if (divisors := rope.frequency_divisors(architecture.config)) is not None:
        tensors.append(_held("rope_freqs.weight", divisors))
    return tensors


def check_alone(model: Model, adapter: Adapter | None) -> Adapter:
    """That llama.cpp can apply all of the adapter to the model. Needs no transformers."""
    if adapter is None:
        raise refusal("gguf-lora holds an adapter, and there is none", "Use the format gguf.")
    if adapter.tokens or model.settings.add_tokens:
        raise refusal("the run trained embedding rows, which gguf-lora cannot hold", _MERGE_IN)
    for module in renamed(adapter.weights, {}):
        if not _module_name(module):
            raise refusal(f"the adapter changes {module}, which gguf-lora cannot hold", _MERGE_IN)
    return adapter


def of_adapter(model: Model, architecture: Architecture, adapter: Adapter) -> list[LazyTensor]:
    """Fetches none of the model's weights."""
    if model.new_tokens:
        raise refusal("the tokenizer has new tokens, which gguf-lora cannot hold", _MERGE_IN)
    shapes = {name: shape for _, name, shape in _decoder(architecture)}
    shapes["output.weight"] = (architecture.vocabulary, architecture.config.width)
    tensors: list[LazyTensor] = []
    for module, (a, b) in renamed(adapter.weights, {}).items():
        name, shape = f"{_module_name(module)}.weight", (len(b), a.shape[-1])
        if name == "output.weight" and architecture.is_tied:
            raise refusal("the adapter changes a head that is tied to the embeddings")
        if shapes.get(name) != shape:
            raise ModelError(
                f"The adapter does not fit {model.settings.name}, which has no {module} with the "
                f"shape {shape}.\n  Use the model that the adapter was trained on."
            )
        tensors += (
            _held(f"{name}.lora_a", a),
            _held(f"{name}.lora_b", _laid_out(name, b, architecture)),
        )
    return tensors


def _held(name: str, tensor: Tensor) -> LazyTensor:
    return LazyTensor(name, tensor.shape, lambda: tensor)


def _module_name(module: str) -> str | None:
    found = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module)
    if found and found[2] in _LINEARS:
        return f"blk.{found[1]}.{_LINEARS[found[2]]}"
    return "output" if f"{module}.weight" == HEAD else None


def _decoder(architecture: Architecture) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each tensor but the tables: transformers' name, GGUF's name and its shape."""
    config, support = architecture.config, architecture.support
    yield "model.norm.weight", "output_norm.weight", (config.width,)
    for layer in range(config.layers):
        source, block = f"model.layers.{layer}", f"blk.{layer}"
        for module, name in support.norms:
            yield f"{source}.{module}.weight", f"{block}.{name}.weight", (config.width,)
        for letter in "qk" * support.has_qk_norm:
            norm = f"{letter}_norm.weight"
            yield f"{source}.self_attn.{norm}", f"{block}.attn_{norm}", (config.head_dim,)
        for module, (inputs, outputs) in llama_linears(config, layer).items():
            name = _LINEARS[module]
            yield f"{source}.{module}.weight", f"{block}.{name}.weight", (outputs, inputs)
            option = "mlp_bias" if module.startswith("mlp.") else "attention_bias"
            is_qkv = name in ("attn_q", "attn_k", "attn_v")
            if architecture.obeyed(option) or (support.has_qkv_bias and is_qkv):
                yield f"{source}.{module}.bias", f"{block}.{name}.bias", (outputs,)


def _laid_out(name: str, tensor: Tensor, architecture: Architecture) -> Tensor:
    if name.endswith("norm.weight"):
        scale = architecture.query_scale if name.endswith(".attn_q_norm.weight") else 1
        return (tensor.astype(np.float32) + architecture.norm_offset) * scale
    if architecture.support.interleaves_rope and _ROTATED.search(name):
        return rope.interleaved(tensor, architecture.config.head_dim)
    return tensor
