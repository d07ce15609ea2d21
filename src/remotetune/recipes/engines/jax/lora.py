"""Applies Qwix's LoRA and quantization to linear modules."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import qwix
from flax import nnx

from remotetune.recipes.engines.jax.modules.lora_linear import LoraLinear
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.quantization import nf4_block


@dataclass(frozen=True)
class Rules:
    quantize: str
    # The full names of the modules that are quantized, and of those that have an adapter.
    quantized: frozenset[str]
    adapted: frozenset[str] = frozenset()
    rank: int = 0
    alpha: float = 0.0
    dropout: float = 0.0
    # Those whose embeddings are trained.
    tokens: tuple[int, ...] = ()

    def with_adapter(self, adapter: Adapter, dropout: float) -> Self:
        sizes: dict[str, Any] = {"rank": adapter.rank, "alpha": adapter.alpha, "dropout": dropout}
        return replace(self, adapted=frozenset(adapter.weights), tokens=adapter.tokens, **sizes)

    def of_module(self, names: tuple[str, ...]) -> Self:
        """For the one that has these names in the layers of a stack."""
        quantize = "none" if self.quantized.isdisjoint(names) else self.quantize
        rank = 0 if self.adapted.isdisjoint(names) else self.rank
        return type(self)(quantize, frozenset(), rank=rank, alpha=self.alpha, dropout=self.dropout)


def apply(linear: LoraLinear, rules: Rules, rngs: nnx.Rngs) -> LoraLinear:
    """Qwix finds the weights by running the module once."""
    linear.rules = rules
    if rules.quantize == "none" and not rules.rank:
        return linear
    x = jnp.zeros((1, 1, linear.in_features), linear.param_dtype)
    rewritten: LoraLinear = qwix.apply_lora_to_model(linear, _provider(linear, 0), x, rngs=rngs)
    return rewritten


def prepare(module: nnx.Module, dropout_key: jax.Array | None) -> None:
    """For one pass. Qwix's dropout cannot be turned off, so the model has none and this adds it."""
    rngs = None if dropout_key is None else nnx.Rngs(dropout=dropout_key)
    for _, parent in list(nnx.iter_modules(module)):
        for name, linear in list(vars(parent).items()):
            if not (isinstance(linear, LoraLinear) and linear.rules.rank):
                continue
            if rngs:
                provider = _provider(linear, linear.rules.dropout)
                dropping = qwix.apply_lora_to_model(linear, provider, rngs=rngs, skip_nnx_init=True)
                dropping.set_attributes(qwix_rngs=rngs)
                setattr(parent, name, dropping)
            elif jax.default_backend() == "cpu":
                linear.adapter_scale = linear.rules.alpha / linear.rules.rank


def _provider(linear: LoraLinear, dropout: float) -> qwix.LoraProvider:
    rules = linear.rules
    settings: dict[str, Any] = {}
    if rules.quantize != "none":
        # int8 has one scale for each output.
        tile = nf4_block(linear.in_features) if rules.quantize == "nf4" else None
        settings = {"weight_qtype": rules.quantize, "tile_size": tile}
    if not rules.rank:
        return qwix.LoraProvider([qwix.QuantizationRule(**settings)])
    rule = qwix.LoraRule(rank=rules.rank, alpha=rules.alpha, dropout=dropout, **settings)
    return qwix.LoraProvider([rule])
