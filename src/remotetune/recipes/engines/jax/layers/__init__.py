"""The forms of decoder layer, one in each module. A family's record names the one that it has."""

import importlib
from collections.abc import Mapping
from typing import Any, Protocol, cast

from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.modules.builder import Builder


class LayerForm(Protocol):
    # Hugging Face's name for each of a layer's attributes that has another, but for `attn`. An
    # empty one means that what it holds is directly in the layer.
    NAMES: Mapping[str, str]
    # Whether the embedder multiplies by the root of the width.
    SCALES_EMBEDDINGS: bool

    def new_embedder(self, arch: Architecture, rngs: Any, /) -> Any: ...

    def new_layer(self, build: Builder, /) -> Any:
        """Called with the hidden state, a `Context`, the cache of its `attn`, and the mask.

        It returns that cache and the hidden state. Every array in it is read from the files.
        """


def layer_form(arch: Architecture) -> LayerForm:
    return cast(LayerForm, importlib.import_module(f"{__name__}.{arch.support.layer}"))
