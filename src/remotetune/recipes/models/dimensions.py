"""The sizes of a model's parts, and the names of its linear modules, without its weights."""

import collections
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

from remotetune.recipes.models.families.base import llama_linears, mixtral_linears
from remotetune.recipes.models.lora_targets import Shapes
from remotetune.recipes.models.model_info import Model

# The linear modules and the number of parameters, as transformers builds the model.
Counted = tuple[Shapes, int]


@dataclass(frozen=True)
class Dimensions:
    # `family`: its layout is known here. `counted`: transformers has built it, with no weights.
    source: Literal["family", "counted", "guessed"]
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    experts_per_token: int
    vocabulary: int
    # The embeddings, and the output head if it is its own.
    tables: int
    linears: Shapes
    # Of the tables that a token is looked up in besides the embeddings.
    table_parameters: int
    # Of the vision and audio encoders.
    tower_parameters: int
    # Norms, biases, positions and routers.
    other_parameters: int

    @classmethod
    def of(cls, model: Model, count: Callable[[Model], Counted | None]) -> Self:
        """`count` is called only if the family's linear modules are not known."""
        family, config = model.family, model.text_config
        is_tied = (model.config | model.text_settings).get("tie_word_embeddings", family.is_tied)
        in_layer = family.linears or (mixtral_linears if config.experts else llama_linears)
        linears = {
            f"{family.layers_path}.{number}.{name}": shape
            for number in range(config.layers)
            for name, shape in in_layer(config, number).items()
        }
        decoder = family.layers_path.rpartition(".")[0]
        linears |= {f"{decoder}.{x}": shape for x, shape in family.outer_linears(config).items()}
        vectors = (2 + config.experts) * config.layers + 1
        if family.has_position_embeddings:
            vectors += config.size("max_position_embeddings", "n_positions")
        sizes = cls(
            source="family" if family.linears else "guessed",
            layers=config.layers,
            width=config.width,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            experts_per_token=config.experts_per_token,
            vocabulary=config.size("vocab_size"),
            tables=1 if is_tied else 2,
            linears=linears,
            table_parameters=sum(map(math.prod, family.outer_tables(config).values())),
            tower_parameters=family.tower_parameters(model.config),
            other_parameters=vectors * config.width,
        )
        if family.linears or not (counted := count(model)):
            return sizes
        sizes = replace(sizes, source="counted", linears=counted[0], other_parameters=0)
        return replace(sizes, other_parameters=counted[1] - sizes.parameters)

    @property
    def parameters(self) -> int:
        in_tables = self.tables * self.vocabulary * self.width + self.table_parameters
        in_linears = sum(map(math.prod, self.linears.values()))
        return in_tables + in_linears + self.tower_parameters + self.other_parameters

    @cached_property
    def kinds(self) -> list[tuple[str, tuple[int, ...], int]]:
        """`linears` without their layers' numbers: each name and shape, and how many have those."""
        alike = ((re.sub(r"\.\d+\.", ".", name), shape) for name, shape in self.linears.items())
        return [(*kind, count) for kind, count in collections.Counter(alike).items()]

    @cached_property
    def share_of_experts(self) -> float:
        """Of the parameters in `linears`."""
        stacked = sum(math.prod(shape) for shape in self.linears.values() if len(shape) == 3)
        return stacked and stacked / sum(map(math.prod, self.linears.values()))

    def inputs_of(self, *ends: str) -> float:
        """The width that a token has going into these modules, as the mean over the layers."""
        found = ((shape, count) for name, shape, count in self.kinds if name.endswith(ends))
        return sum(count * self.uses(shape) * shape[-2] for shape, count in found) / self.layers

    def uses(self, shape: tuple[int, ...]) -> int:
        """How many of a module's matrices a token goes through."""
        return self.experts_per_token if len(shape) == 3 else 1
