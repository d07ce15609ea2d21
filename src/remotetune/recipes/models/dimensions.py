"""The sizes of a model's parts, and the names of its linear modules, without its weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

from remotetune.recipes.models.families.base import llama_linears
from remotetune.recipes.models.lora_targets import Shapes
from remotetune.recipes.models.model_info import Model

# The linear modules and the number of parameters, as transformers builds the model.
Counted = tuple[Shapes, int]

_GATED_MLP = ("gate_proj", "up_proj", "down_proj")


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
    def of(cls, model: Model, count: Callable[[Model], Counted | None]) -> Self:
        """`count` is called only if the family's linear modules are not known."""
        family, width = model.family, model.width or 1
        layers = model.size("num_hidden_layers", "n_layer", "n_layers", "num_layers") or 1
        heads = model.size("num_attention_heads", "n_head", "n_heads", "num_heads") or 1
        kv_heads = model.size("num_key_value_heads") or heads
        head_dim = model.size("head_dim") or width // heads
        mlp = model.size(*family.mlp_width_keys) or 4 * width
        expert = model.size("moe_intermediate_size") or mlp
        experts = model.size("num_local_experts", "num_experts", "n_routed_experts") or 0
        mlp = expert * (model.size("num_experts_per_tok") or 1) if experts else mlp
        is_tied = (model.config | model.text_settings).get("tie_word_embeddings", family.is_tied)
        layer = (family.linears or llama_linears)(width, heads * head_dim, kv_heads * head_dim, mlp)
        others = (2 * layers + 1) * width + 3 * layers * experts * width * expert
        if family.has_position_embeddings:
            positions = model.size("max_position_embeddings", "n_positions") or 0
            others += positions * (model.width or 0)
        sizes = cls(
            source="family" if family.linears else "guessed",
            layers=layers,
            width=width,
            mlp_width=mlp,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            vocabulary=model.size("vocab_size") or 0,
            tables=1 if is_tied else 2,
            linears={
                f"{family.layers_path}.{number}.{name}": shape
                for number in range(layers)
                for name, shape in layer.items()
                if not (experts and name.endswith(_GATED_MLP))
            },
            other_parameters=others + _image_parameters(model),
        )
        if family.linears or not (counted := count(model)):
            return sizes
        sizes = replace(sizes, source="counted", linears=counted[0], other_parameters=0)
        return replace(sizes, other_parameters=counted[1] - sizes.parameters)

    @property
    def parameters(self) -> int:
        in_linears = sum(inputs * outputs for inputs, outputs in self.linears.values())
        return self.tables * self.vocabulary * self.width + in_linears + self.other_parameters


def _image_parameters(model: Model) -> int:
    sizes = model.config.get("vision_config") or {}
    width, mlp = sizes.get("hidden_size", 0), sizes.get("intermediate_size", 0)
    layers = sizes.get("num_hidden_layers", 0) * width * (4 * width + 2 * mlp)
    # From a patch's pixels, and on to the language model.
    ends = width * (3 * sizes.get("patch_size", 0) ** 2 + (model.width or 0))
    return int(layers + ends)
