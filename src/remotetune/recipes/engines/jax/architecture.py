"""A model's shape, from its config.json and never from its name. Imports no framework."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from remotetune.errors import ModelError
from remotetune.recipes.engines.jax.stacks import LayerShape, Stack, stacks_of
from remotetune.recipes.models import rope
from remotetune.recipes.models.families import known_families
from remotetune.recipes.models.families.base import Family, JaxSupport
from remotetune.recipes.models.lora_targets import Shapes
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.stored_quantization import stays_quantized
from remotetune.recipes.models.text_config import TextConfig

NO_WINDOW = 2**30


@dataclass(frozen=True)
class Architecture:
    family: Family
    support: JaxSupport
    dtype: str
    # With the new tokens, and as the files have it.
    vocabulary: int
    stored_vocabulary: int
    # How many labels a classifier has, and otherwise 0.
    classes: int
    width: int
    heads: int
    norm_eps: float
    attention_scale: float
    # By how much queries grow with their position, and in steps of how many positions.
    query_growth: tuple[float, int] | None
    tied_head: bool
    logit_cap: float | None
    biased: frozenset[str]
    experts_per_token: int
    # Whether the weights of a token's experts are scaled to add up to 1.
    normalizes_experts: bool
    # Of recurrent layers: the width of a key, and how many tokens the convolution spans.
    recurrent_key_dim: int
    convolution: int
    # Of the table that gives each layer an input of its own: the stored rows, and an input's width.
    layer_input_vocabulary: int
    layer_input_width: int
    # The items of `Shapes` for the decoder outside its layers.
    outer_linears: tuple[tuple[str, tuple[int, ...]], ...]
    stacks: tuple[Stack, ...]
    # One entry for each layer.
    windows: tuple[int, ...]
    ropes: tuple[rope.Rope, ...]

    @classmethod
    def of(cls, model: Model, dtype: str, classes: int = 0) -> Self:
        support, outer = check_supported(model), model.load_config()
        config = outer.get_text_config()
        # transformers fills in the defaults, but may not know a newer way to give a size.
        given = {key: value for key, value in model.text_settings.items() if value is not None}
        sizes = TextConfig(config.to_dict() | given)
        options: dict[str, Any] = {key: getattr(config, key, None) for key in support.options}
        usual = "sliding_attention" if options.get("sliding_window") else "full_attention"
        kinds = options.get("layer_types") or [usual] * sizes.layers
        shapes = list(_layer_shapes(model.family, support, sizes, kinds))
        rotations = [config.rope_parameters.get(kind, config.rope_parameters) for kind in kinds]
        for settings in rotations:
            _check_rope(model, support, settings)
        biased = {"q_proj", "k_proj", "v_proj"} if support.has_qkv_bias else set()
        if options.get("attention_bias"):
            biased |= {"q_proj", "k_proj", "v_proj", "o_proj"}
        if options.get("mlp_bias"):
            biased |= {"gate_proj", "up_proj", "down_proj"}
        growth = support.has_growing_queries and rotations[0].get("llama_4_scaling_beta")
        step = rotations[0].get("original_max_position_embeddings")
        scale = options.get("query_pre_attn_scalar", sizes.head_dim) ** -0.5
        return cls(
            family=model.family,
            support=support,
            dtype=dtype,
            vocabulary=model.embeddings,
            stored_vocabulary=config.vocab_size,
            classes=classes,
            width=sizes.width,
            heads=sizes.heads,
            norm_eps=config.rms_norm_eps,
            attention_scale=scale if support.scales_scores else 1.0,
            query_growth=(growth, step) if growth else None,
            tied_head=bool(outer.tie_word_embeddings),
            logit_cap=options.get("final_logit_softcapping"),
            biased=frozenset(biased),
            experts_per_token=sizes.experts_per_token,
            normalizes_experts=options.get("norm_topk_prob", True),
            recurrent_key_dim=sizes.size("linear_key_head_dim"),
            convolution=sizes.size("linear_conv_kernel_dim"),
            layer_input_vocabulary=sizes.size("vocab_size_per_layer_input"),
            layer_input_width=sizes.size("hidden_size_per_layer_input"),
            outer_linears=tuple(model.family.outer_linears(sizes).items()),
            stacks=tuple(stacks_of(shapes)),
            windows=tuple(
                config.sliding_window if kind == "sliding_attention" else NO_WINDOW
                for kind in kinds
            ),
            ropes=tuple(map(rope.rope_of, rotations, (shape.head_dim for shape in shapes))),
        )

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def has_token_head(self) -> bool:
        """One that is not the embeddings."""
        return not (self.tied_head or self.classes)

    @property
    def prefix(self) -> str:
        """Where transformers puts the decoder in the model, which PEFT's names start with."""
        return self.family.layers_path.rpartition(".")[0]

    @property
    def tunix_sizes(self) -> dict[str, Any]:
        """For Tunix's configurations. The modules that the other sizes shape are all replaced."""
        replaced = dict.fromkeys(("hidden_dim", "num_heads", "head_dim", "num_kv_heads"), 1)
        sizes = {"num_layers": self.layers, "embed_dim": self.width, "param_dtype": self.dtype}
        return replaced | sizes

    def full_names(self, stack: Stack | None, name: str) -> tuple[str, ...]:
        """In each layer of the stack, or else in the decoder outside its layers."""
        if stack is None:
            return (f"{self.prefix}.{name}",)
        return tuple(f"{self.family.layers_path}.{number}.{name}" for number in stack.numbers)

    @property
    def shapes(self) -> Shapes:
        return {
            full_name: shape
            for stack in (*self.stacks, None)
            for name, shape in (stack.shape.linears if stack else self.outer_linears)
            for full_name in self.full_names(stack, name)
        }


def check_supported(model: Model) -> JaxSupport:
    """Goes by config.json as it is written, so it needs no transformers."""
    if not (support := model.family.jax):
        *others, last = sorted({one.jax.name for one in known_families().values() if one.jax})
        runs = f"it runs {', '.join(others)} and {last}"
        raise _refusal(model, f"the {model.type!r} architecture; {runs}")
    if stays_quantized(model.config):
        raise _refusal(model, "weights that are stored quantized")
    given, (key, expected) = model.text_settings, support.activation
    if given.get(key, expected) != expected:
        raise _refusal(model, f"the activation {given[key]!r}")
    for feature in ("attn_logit_softcapping", "use_bidirectional_attention"):
        if given.get(feature) and given[feature] != "vision":  # That leaves text as it is.
            raise _refusal(model, feature)
    if given.get("is_causal") is False:
        raise _refusal(model, "attention that is not causal")
    ropes = given.get("rope_parameters") or given.get("rope_scaling") or {}
    for one in [value for value in ropes.values() if isinstance(value, dict)] or [ropes]:
        _check_rope(model, support, one)
    return support


def _layer_shapes(
    family: Family, support: JaxSupport, sizes: TextConfig, kinds: list[str]
) -> Iterator[LayerShape]:
    assert family.linears
    borrowed = kinds[sizes.layers - sizes.size("num_kv_shared_layers") :]
    for number, kind in enumerate(kinds):
        own, linears = support.layer_config(sizes, number), family.linears(sizes, number)
        shares = kind if kind in borrowed else None
        yield LayerShape(tuple(linears.items()), own.head_dim, own.kv_heads, shares)


def _check_rope(model: Model, support: JaxSupport, settings: dict[str, Any]) -> None:
    kind, is_partial = rope.kind_of(settings), settings.get("partial_rotary_factor", 1) != 1
    is_known = kind in rope.KINDS and settings.get("factor", 1) is not None
    if not is_known or (is_partial and kind != "proportional" and not support.has_partial_rope):
        raise _refusal(model, f"the rope settings {settings}")


def _refusal(model: Model, what: str) -> ModelError:
    return ModelError(
        f"The JAX engine cannot run {model.settings.name}: it does not support {what}.\n"
        "  The torch engine runs transformers' causal models and encoders: pass engine='torch'."
    )
