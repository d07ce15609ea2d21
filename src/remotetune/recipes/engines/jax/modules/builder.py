"""Makes the norms and linear modules of a stack's layers, by Hugging Face's names."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx

from remotetune.recipes.engines.jax import lora
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.modules.lora_linear import LoraLinear
from remotetune.recipes.engines.jax.stacks import LayerShape, Stack
from remotetune.recipes.engines.jax.tunix_imports import qwen3
from remotetune.recipes.models.lora_targets import Shapes


@dataclass(frozen=True)
class Builder:
    arch: Architecture
    # None for the decoder outside its layers.
    stack: Stack | None
    rules: lora.Rules
    rngs: nnx.Rngs

    @property
    def shape(self) -> LayerShape:
        assert self.stack
        return self.stack.shape

    @property
    def linears(self) -> Shapes:
        return dict(self.shape.linears if self.stack else self.arch.outer_linears)

    def rules_of(self, name: str) -> lora.Rules:
        return self.rules.of_module(self.arch.full_names(self.stack, name))

    def norm(self, width: int | None = None) -> nnx.Module:
        """Serves Gemma too, whose own norm in Tunix has a fixed epsilon; see `Slot.offset`."""
        arch = self.arch
        types = {"dtype": arch.dtype, "param_dtype": jnp.float32}
        return qwen3.RMSNorm(width or arch.width, norm_eps=arch.norm_eps, rngs=self.rngs, **types)

    def linear(self, name: str) -> LoraLinear:
        biased = name.rpartition(".")[2] in self.arch.biased
        inputs, outputs = self.linears[name]
        linear = LoraLinear(
            inputs, outputs, use_bias=biased, param_dtype=self.arch.dtype, rngs=self.rngs
        )
        return lora.apply(linear, self.rules_of(name), self.rngs)

    def add_linears(self, module: nnx.Module, path: str) -> None:
        """Gives it every linear module that is directly under this path."""
        for name in self.linears:
            parent, _, attribute = name.rpartition(".")
            if parent == path:
                setattr(module, attribute, self.linear(name))


def parameter(*shape: int) -> nnx.Param:
    return nnx.Param(jnp.zeros(shape))


class Buffer(nnx.Variable):
    """A tensor of the files that is never trained."""
