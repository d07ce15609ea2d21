"""The parts of a loaded model that an adapter attaches to, under Hugging Face's names."""

import re
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from remotetune.errors import ConfigError, suggestion
from remotetune.recipes.models.tensors import Tensor, Tensors

# For each module that can take an adapter, its (inputs, outputs). A layer's experts have one
# parameter for each projection, such as `mlp.experts.down_proj`, with (experts, inputs, outputs).
Shapes = Mapping[str, tuple[int, ...]]

# The linear modules that weigh a layer's experts.
ROUTER = re.compile(r"\.(gate|shared_expert_gate|router(\.\w+)?)$")


@dataclass(frozen=True)
class LoraTargets:
    linears: Shapes
    # A classifier's labels, and its head as it starts.
    labels: tuple[str, ...]
    head: Tensors
    # How many tokens have an embedding, and which of them the model has never seen.
    embeddings: int
    new_tokens: Sequence[int]
    # Copies some tokens' rows from the embeddings, and from the output head unless it is tied.
    rows: Callable[[Sequence[int]], Tensors]

    def shortest_names(self, modules: Collection[str]) -> list[str]:
        """Short names such as `q_proj`, unless PEFT would match other modules by them."""
        short = set(map(_short, modules))
        matched = {name for name in self.linears if _short(name) in short}
        # An image encoder beside the language model uses the same short names.
        beside_images = any("language_model" in name for name in self.linears)
        # Where there are experts, PEFT takes `gate_proj` for them too, and doubles their rank.
        is_safe = matched == set(modules) and not beside_images and not experts(self.linears)
        # Of a module in a list, the short name is a number, as a whole layer's is.
        return sorted(short if is_safe and not any(map(str.isdigit, short)) else modules)

    @property
    def head_modules(self) -> list[str]:
        """The head's top modules. BERT keeps its pooler inside the encoder."""
        return sorted({"pooler" if ".pooler." in x else x.partition(".")[0] for x in self.head})


def experts(linears: Shapes) -> list[str]:
    return [name for name, shape in linears.items() if len(shape) == 3]


def routers(linears: Shapes) -> list[str]:
    """Neither quantized nor among `all-linear`, since a small change picks other experts."""
    return list(filter(ROUTER.search, linears)) if experts(linears) else []


def targeted(linears: Shapes, targets: Sequence[str]) -> list[str]:
    def names(module: str) -> list[str]:
        """An expert's gate and input are one matrix, which either name means."""
        if len(linears[module]) == 2:
            return [module]
        parts = (module.replace("gate_up_proj", part) for part in ("gate_proj", "up_proj"))
        return [module, module.rpartition(".")[0], *parts]

    chosen = set()
    for target in targets:
        found = {x for x in linears if any(f".{name}".endswith(f".{target}") for name in names(x))}
        if target == "all-linear":
            found = linears.keys() - routers(linears)
        if not found:
            known = sorted(set(map(_short, linears)))
            raise ConfigError(
                f"lora.targets names {target!r}, which is not a linear module in this model's "
                f"layers.{suggestion(target, known)}\n"
                f"  Choose all-linear, or from: {', '.join(known)}"
            )
        chosen |= found
    return [name for name in linears if name in chosen]


def new_head_tensor(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """transformers' usual initialization, drawn by NumPy to be the same on every engine."""
    if len(shape) == 1:
        return np.full(shape, name.endswith("weight"), np.float32)
    return generator_for(name, seed).normal(0, 0.02, shape).astype(np.float32)


def generator_for(name: str, seed: int) -> np.random.Generator:
    """Initial values depend on a weight's name, not on the order in which an engine lists it."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def _short(module: str) -> str:
    return module.rpartition(".")[2]
