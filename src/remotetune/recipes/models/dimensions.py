"""The sizes of a model's parts, and the names of its linear modules, without its weights."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

from remotetune.recipes.models.lora_targets import Shapes

if TYPE_CHECKING:
    from remotetune.recipes.models.model_info import Model

# Whether the head is the embeddings, unless config.json says.
_LIKE_LLAMA = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "granite", "olmo2", "phi3"), False),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text", "cohere", "smollm3"), True),
}
_BERTS = {"bert": "bert", "roberta": "roberta", "xlm-roberta": "roberta"}


@dataclass(frozen=True)
class Dimensions:
    # `family`: its layout is known here. `counted`: transformers has built it, with no weights.
    source: Literal["family", "counted", "guessed"]
    layers: int
    width: int
    # Of the experts that a token goes through, if there are any.
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    # The embeddings, and the output head if it is its own.
    tables: int
    linears: Shapes
    # Norms, biases, positions, experts and an image encoder.
    other_parameters: int

    @classmethod
    def of(cls, model: "Model") -> Self:
        layers = model.size("num_hidden_layers", "n_layer", "n_layers", "num_layers") or 1
        width = model.width or 1
        heads = model.size("num_attention_heads", "n_head", "n_heads", "num_heads") or 1
        keys = ("n_inner", "intermediate_size", "hidden_dim", "ffn_dim")
        mlp = model.size(*keys[: 1 if model.type == "gpt2" else None]) or 4 * width
        expert = model.size("moe_intermediate_size") or mlp
        experts = model.size("num_local_experts", "num_experts", "n_routed_experts") or 0
        is_tied = model.text_settings.get(
            "tie_word_embeddings",
            model.config.get("tie_word_embeddings", _LIKE_LLAMA.get(model.type, True)),
        )
        is_known = model.type in (*_LIKE_LLAMA, *_BERTS, "gpt2", "distilbert")
        sizes = cls(
            source="family" if is_known else "guessed",
            layers=layers,
            width=width,
            mlp_width=expert * (model.size("num_experts_per_tok") or 1) if experts else mlp,
            heads=heads,
            kv_heads=model.size("num_key_value_heads") or heads,
            head_dim=model.size("head_dim") or width // heads,
            vocabulary=model.size("vocab_size") or 0,
            tables=1 if is_tied else 2,
            linears={},
            other_parameters=0,
        )
        linears = sizes._linears(model.type, has_experts=bool(experts))
        if not is_known and (counted := _counted(model)):
            linears, total = counted
            sizes = dataclasses.replace(sizes, source="counted", linears=linears)
            return dataclasses.replace(sizes, other_parameters=total - sizes.parameters)
        others = (2 * layers + 1) * width + 3 * layers * experts * width * expert
        others += _position_parameters(model) + _image_parameters(model)
        return dataclasses.replace(sizes, linears=linears, other_parameters=others)

    @property
    def parameters(self) -> int:
        in_linears = sum(inputs * outputs for inputs, outputs in self.linears.values())
        return self.tables * self.vocabulary * self.width + in_linears + self.other_parameters

    def _linears(self, family: str, *, has_experts: bool) -> Shapes:
        width, mlp = self.width, self.mlp_width
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        square, up, down = (width, width), (width, mlp), (mlp, width)
        prefix = "model.language_model.layers" if family == "gemma3" else "model.layers"
        if family == "gpt2":
            prefix = "transformer.h"
            attention = {"attn.c_attn": (width, 3 * width), "attn.c_proj": square}
            rest = {"mlp.c_fc": up, "mlp.c_proj": down}
        elif family == "distilbert":
            prefix = "distilbert.transformer.layer"
            attention = {f"attention.{name}_lin": square for name in ("q", "k", "v", "out")}
            rest = {"ffn.lin1": up, "ffn.lin2": down}
        elif family in _BERTS:
            prefix = f"{_BERTS[family]}.encoder.layer"
            names = ("self.query", "self.key", "self.value", "output.dense")
            attention = {f"attention.{name}": square for name in names}
            rest = {"intermediate.dense": up, "output.dense": down}
        else:
            inward = {"q": queries, "k": keys, "v": keys}
            opening = {"gate": mlp, "up": mlp}
            if family == "phi3":
                inward, opening = {"qkv": queries + 2 * keys}, {"gate_up": 2 * mlp}
            attention = {f"self_attn.{name}_proj": (width, size) for name, size in inward.items()}
            attention["self_attn.o_proj"] = (queries, width)
            rest = {f"mlp.{name}_proj": (width, size) for name, size in opening.items()}
            rest = {} if has_experts else rest | {"mlp.down_proj": down}
        return {
            f"{prefix}.{layer}.{name}": shape
            for layer in range(self.layers)
            for name, shape in (attention | rest).items()
        }


def _counted(model: "Model") -> tuple[Shapes, int] | None:
    """The linear modules and the number of parameters, if torch can build the model here."""
    try:
        from remotetune.recipes.engines.torch import loading, lora

        network = loading.without_weights(model)
        return lora.linears(network), network.num_parameters()
    except Exception:  # The host may have what is missing here, and says so if it has not.
        return None


def _position_parameters(model: "Model") -> int:
    has_table = model.type in (*_BERTS, "gpt2", "distilbert")
    positions = model.size("max_position_embeddings", "n_positions") or 0
    return positions * (model.width or 0) * has_table


def _image_parameters(model: "Model") -> int:
    sizes = model.config.get("vision_config") or {}
    width, mlp = sizes.get("hidden_size", 0), sizes.get("intermediate_size", 0)
    layers = sizes.get("num_hidden_layers", 0) * width * (4 * width + 2 * mlp)
    # From a patch's pixels, and on to the language model.
    ends = width * (3 * sizes.get("patch_size", 0) ** 2 + (model.width or 0))
    return int(layers + ends)
