"""The forms of decoder layer, one in each module. A family's record names the one that it has."""

import importlib
from collections.abc import Mapping
from typing import Any, Protocol, cast

from remotetune.recipes.engines.jax.architecture import Architecture


class LayerForm(Protocol):
    # The attribute for each of a layer's norms, and Hugging Face's name for it.
    NORMS: Mapping[str, str]
    # Whether the embedder multiplies by the root of the width.
    SCALES_EMBEDDINGS: bool

    def new_embedder(self, arch: Architecture, rngs: Any, /) -> Any: ...

    def new_layer(self, arch: Architecture, rngs: Any, /) -> Any:
        """The decoder replaces its `attn`, its norms and the linear modules of its `mlp`."""


def layer_form(arch: Architecture) -> LayerForm:
    return cast(LayerForm, importlib.import_module(f"{__name__}.{arch.support.layer}"))
