"""A LoRA adapter as NumPy arrays under Hugging Face's module names, stored in PEFT's format."""

import functools
import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from remotetune.errors import ModelError
from remotetune.recipes.config.sections import LoraConfig
from remotetune.recipes.files.hub import Repository
from remotetune.recipes.models import peft_experts, tensors
from remotetune.recipes.models.lora_targets import (
    ROUTER,
    LoraTargets,
    Shapes,
    experts,
    generator_for,
    targeted,
)
from remotetune.recipes.models.notes import PEFT_CONFIG, Notes
from remotetune.recipes.models.peft_experts import Pairs
from remotetune.recipes.models.tensors import Tensor, Tensors

T = TypeVar("T")

CONFIG_FILE = PEFT_CONFIG
WEIGHTS_FILE = "adapter_model.safetensors"
# After DPO on a parent adapter: that one's weights, which were the reference. It is a safetensors
# file under another suffix, since some tools load every such file of a folder as the adapter.
REFERENCE_FILE = "reference.tensors"

_PREFIX = "base_model.model."
# Where a name begins with the language model, in a checkpoint or an adapter.
_DECODER = re.compile(
    r"(^|(?<=^base_model\.model\.))(model\.language_model|language_model\.model|model)\."
    r"(?=layers\.|embed_tokens|norm\.|per_layer_)"
)
_TOWERS = re.compile(r"vis(ion|ual)|audio|multi_modal")
_ROWS = ".token_adapter.trainable_tokens_delta"
# For a rank or an alpha that the configuration leaves out.
_PEFTS_DEFAULT = 8
# PEFT options that change what the two matrices mean.
_VARIANTS = ("use_dora", "layer_replication", "use_qalora", "alora_invocation_tokens")
# Initializations that change the model's own weights, as PEFT does again when it loads the adapter.
_REWRITING_INITS = ("pissa", "olora", "corda", "astra", "loftq")


def matrix_key(module: str, letter: str) -> str:
    return f"{_PREFIX}{module}.lora_{letter}.weight"


def head_key(name: str) -> str:
    return _PREFIX + name


def rows_key(table: str) -> str:
    """Despite PEFT's name for them, they are whole rows and not differences."""
    return _PREFIX + table + _ROWS


def renamed(values: Mapping[str, T], linears: Shapes) -> dict[str, T]:
    """Under the names that they have in the model with these modules.

    One language model has other names alone than within a multimodal model.
    """
    starts = (found[0] for found in map(_DECODER.match, linears) if found)
    start = next(starts, "model.")
    return {_DECODER.sub(start, name): value for name, value in values.items()}


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    # For each module, A as [rank, inputs] and B as [outputs, rank]. Experts add a first axis.
    weights: dict[str, tuple[Tensor, Tensor]]
    # A classifier's head, and the name of each of its outputs.
    head: Tensors = field(default_factory=dict)
    labels: tuple[str, ...] = ()
    # The tokens whose embeddings are trained, and those rows of each table.
    tokens: tuple[int, ...] = ()
    rows: Tensors = field(default_factory=dict)
    # How it was trained, as far as is known.
    notes: Notes = field(default_factory=Notes)

    @classmethod
    def new(cls, lora: LoraConfig, lora_targets: LoraTargets, seed: int) -> Self:
        """PEFT's usual initialization, drawn by NumPy to be the same on every engine."""
        weights = {}
        for name in targeted(lora_targets.linears, lora.targets):
            *stack, inputs, outputs = lora_targets.linears[name]
            a = generator_for(name, seed).uniform(-1, 1, (*stack, lora.rank, inputs))
            b = np.zeros((*stack, outputs, lora.rank), np.float32)
            weights[name] = ((a / math.sqrt(inputs)).astype(np.float32), b)
        return cls(lora.rank, lora.resolved_alpha, weights).fitted_to(lora_targets)

    @classmethod
    def load(cls, name: str) -> Self:
        repository = Repository.open(name, None, holding=CONFIG_FILE)
        config = repository.json(CONFIG_FILE)
        _check_plain(name, config)
        rest = _read_tensors(repository)
        weights, rows = {}, {}
        for key in list(rest):
            if found := re.fullmatch(r"(.+)\.lora_A\.weight", key):
                if (partner := f"{found[1]}.lora_B.weight") in rest:
                    weights[found[1]] = (rest.pop(key), rest.pop(partner))
            elif key.endswith(_ROWS):
                rows[key.removesuffix(_ROWS)] = rest.pop(key)
        classifies = config.get("task_type") == "SEQ_CLS"
        unexpected = [key for key in rest if not classifies or "lora_" in key]
        if unexpected or not weights:
            raise _not_plain(name, next(iter(unexpected), "no weights"))
        rank, alpha, weights = _at_one_rank(name, config, weights)
        notes = Notes.read(repository)
        return cls(
            rank,
            alpha,
            weights,
            head=rest,
            labels=notes.labels or tuple(_numbered_labels(rest)),
            tokens=_tokens(name, config),
            rows=rows,
            notes=notes,
        )

    @property
    def shapes(self) -> Shapes:
        pairs = self.weights.items()
        return {name: (*a.shape[:-2], a.shape[-1], b.shape[-2]) for name, (a, b) in pairs}

    @property
    def experts(self) -> list[str]:
        return experts(self.shapes)

    @property
    def modules(self) -> list[str]:
        """The linear ones."""
        return [name for name, (a, _) in self.weights.items() if a.ndim == 2]

    def named_for(self, linears: Shapes) -> Self:
        """This adapter under a model's own names, if all of it fits."""
        weights, rows = renamed(self.weights, linears), renamed(self.rows, linears)
        # Two names for one module are those of some other model.
        named = (
            replace(self, weights=weights, rows=rows) if len(weights) == len(self.weights) else self
        )
        for name, shape in named.shapes.items():
            _check_fits(name, shape, linears.get(name))
        return named

    def fitted_to(self, lora_targets: LoraTargets) -> Self:
        """This adapter, if it fits, with the head and new rows that the model needs."""
        return self.named_for(lora_targets.linears)._completed(lora_targets)

    def _completed(self, lora_targets: LoraTargets) -> Self:
        for name, tensor in self.head.items():
            _check_fits(name, tensor.shape, getattr(lora_targets.head.get(name), "shape", None))
        if max(self.tokens, default=0) >= lora_targets.embeddings:
            raise ModelError(
                f"The adapter has an embedding for token {max(self.tokens)}, which the tokenizer "
                "lacks.\n  Name the one that it was trained with in model.tokenizer."
            )
        tokens = tuple(sorted({*self.tokens, *lora_targets.new_tokens}))
        rows = lora_targets.rows(tokens) if tokens else {}
        for name, values in self.rows.items():
            if name in rows:
                _check_fits(name, values.shape[1:], rows[name].shape[1:])
                rows[name][np.searchsorted(tokens, self.tokens)] = values
            elif name != "lm_head":  # A classifier has none, and PEFT may store one that is tied.
                _check_fits(name, values.shape, None)
        head = lora_targets.head | self.head
        return replace(self, head=head, labels=lora_targets.labels, tokens=tokens, rows=rows)

    def tensors(self) -> Tensors:
        """Under PEFT's names."""
        matrices = {
            matrix_key(name, letter): matrix
            for name, pair in self.weights.items()
            for letter, matrix in zip("AB", pair, strict=True)
        }
        head = {head_key(name): tensor for name, tensor in self.head.items()}
        return matrices | head | {rows_key(name): rows for name, rows in self.rows.items()}

    def with_values(self, values: Tensors) -> Self:
        """This adapter with other values for its `tensors()`."""
        keys = {name: (matrix_key(name, "A"), matrix_key(name, "B")) for name in self.weights}
        weights = {name: (values[a], values[b]) for name, (a, b) in keys.items()}
        head = {name: values[head_key(name)] for name in self.head}
        rows = {name: values[rows_key(name)] for name in self.rows}
        return replace(self, weights=weights, head=head, rows=rows)

    def reference(self, name: str) -> Self | None:
        """The parent that DPO measured this adapter against, if it is kept in `name` too."""
        path = Repository.open(name, None, holding=CONFIG_FILE).file(REFERENCE_FILE)
        return self.with_values(tensors.read(path)) if path else None

    def digest(self) -> str:
        total = hashlib.sha256(repr((self.rank, float(self.alpha))).encode())
        for name, (a, b) in sorted(self.weights.items()):
            total.update(name.encode() + a.tobytes() + b.tobytes())
        for name, tensor in sorted((self.head | self.rows).items()):
            total.update(name.encode() + tensor.tobytes())
        return total.hexdigest()

    def save(
        self, folder: Path, *, base: Repository, dropout: float, lora_targets: LoraTargets
    ) -> None:
        self.save_config(folder, base=base, dropout=dropout, lora_targets=lora_targets)
        write_weights(self.tensors(), folder)

    def save_config(
        self, folder: Path, *, base: Repository, dropout: float, lora_targets: LoraTargets
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        config: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if self.labels else "CAUSAL_LM",
            "base_model_name_or_path": base.name,
            "revision": base.revision,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha % 1 == 0 else self.alpha,
            # PEFT refuses dropout together with experts.
            "lora_dropout": 0.0 if self.experts else dropout,
            "target_modules": lora_targets.shortest_names(self.modules),
            "bias": "none",
            "inference_mode": True,
        }
        if self.experts:
            config["target_parameters"] = sorted(self.experts)
        if self.head:
            config["modules_to_save"] = lora_targets.head_modules
        if self.tokens:
            config["trainable_token_indices"] = dict.fromkeys(self.rows, self.tokens)
        text = json.dumps(config, indent=2, ensure_ascii=False)
        (folder / CONFIG_FILE).write_text(text + "\n", "utf-8")


def write_weights(values: Mapping[str, Tensor], folder: Path) -> None:
    """An adapter's `tensors()`, as PEFT stores them. The file is replaced at once."""
    stored = dict(values)
    found = (re.fullmatch(rf"{_PREFIX}(.+)\.lora_A\.weight", key) for key in values)
    pairs = {
        name: (stored.pop(matrix_key(name, "A")), stored.pop(matrix_key(name, "B")))
        for name in (one[1] for one in found if one)
    }
    for name, (a, b) in peft_experts.packed(pairs).items():
        stored |= {matrix_key(name, "A"): a, matrix_key(name, "B"): b}
    tensors.write(stored, partial := folder / ".weights.partial")
    partial.replace(folder / WEIGHTS_FILE)


def _check_plain(name: str, config: Mapping[str, Any]) -> None:
    variants = [key for key in _VARIANTS if config.get(key)]
    if (start := str(config.get("init_lora_weights")).lower()).startswith(_REWRITING_INITS):
        variants.append(f"init_lora_weights={start!r}")
    if config.get("peft_type") != "LORA" or variants:
        raise _not_plain(name, ", ".join(variants) or str(config.get("peft_type")))


def _at_one_rank(name: str, config: Mapping[str, Any], stored: Pairs) -> tuple[int, float, Pairs]:
    """The rank, alpha and weights. PEFT may give a module others, as it does an expert's gate.

    A lower rank is filled up with zeros, which get no gradient.
    """

    def setting(key: str, patterns: str, module: str) -> Any:
        given = (config.get(patterns) or {}).items()
        found = (value for pattern, value in given if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(found, config.get(key, _PEFTS_DEFAULT))

    rank_of = functools.partial(setting, "r", "rank_pattern")
    weights = peft_experts.unpacked(stored, config.get("target_parameters") or (), rank_of)
    rank = max(map(rank_of, weights))
    alphas = {}
    for module, (a, _) in weights.items():
        if (own := rank_of(module)) != a.shape[-2]:
            raise ModelError(
                f"{CONFIG_FILE} of {name} gives the rank {own}, and its weights have the rank "
                f"{a.shape[-2]}.\n  Use the two files as they were saved together."
            )
        # rsLoRA divides alpha by the root of the rank, where LoRA divides it by the rank.
        factor = math.sqrt(own) if config.get("use_rslora") else 1
        alphas[module] = setting("lora_alpha", "alpha_pattern", module) * factor * (rank / own)
    alpha = max(alphas.values())
    for module, (a, b) in weights.items():
        if (a.shape[-2], alphas[module]) != (rank, alpha):
            whole, spare = [(0, 0)] * (a.ndim - 2), (0, rank - a.shape[-2])
            b = b * (alphas[module] / (alpha or 1))
            weights[module] = np.pad(a, [*whole, spare, (0, 0)]), np.pad(b, [*whole, (0, 0), spare])
    return rank, alpha, weights


def _check_fits(name: str, ours: tuple[int, ...], theirs: tuple[int, ...] | None) -> None:
    if ours != theirs:
        has = f"has the shape {theirs}" if theirs else "cannot take an adapter"
        advice = "Use the model that the adapter was trained on."
        if not theirs and (ROUTER.search(name) or _TOWERS.search(name)):
            advice += (
                " If this is it, `remotetune merge` takes adapters of routers and encoders too, "
                "and its result can be the model."
            )
        raise ModelError(
            f"The adapter does not fit this model: it has {name} with the shape {ours}, which in "
            f"the model {has}.\n  {advice}"
        )


def _read_tensors(repository: Repository) -> Tensors:
    path = repository.file(WEIGHTS_FILE)
    if path is None:
        raise ModelError(
            f"{repository.name} has no {WEIGHTS_FILE}.\n  Save it again with a recent PEFT."
        )
    stored = tensors.read(path)
    return {key.removeprefix(_PREFIX): value.astype(np.float32) for key, value in stored.items()}


def _numbered_labels(head: Tensors) -> list[str]:
    """PEFT keeps no names. The head's last matrix is its narrowest."""
    outputs = min((len(tensor) for tensor in head.values() if tensor.ndim == 2), default=0)
    return [str(number) for number in range(outputs)]


def _tokens(name: str, config: Mapping[str, Any]) -> tuple[int, ...]:
    given = config.get("trainable_token_indices") or []
    lists = {tuple(ids) for ids in (given.values() if isinstance(given, dict) else [given])}
    if len(lists) > 1:
        raise _not_plain(name, "other trainable tokens in each table")
    return lists.pop()


def _not_plain(name: str, found: str) -> ModelError:
    return ModelError(
        f"{name} is not a plain LoRA adapter (found: {found}).\n"
        "  Merge it into its model with PEFT's merge_and_unload(), and use that as the model."
    )
