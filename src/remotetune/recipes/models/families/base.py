"""The record of a model family, which the plan, the mesh and both engines read."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field

from remotetune.recipes.models.lora_targets import Shapes


def llama_linears(width: int, queries: int, keys: int, mlp: int) -> Shapes:
    return {
        "self_attn.q_proj": (width, queries),
        "self_attn.k_proj": (width, keys),
        "self_attn.v_proj": (width, keys),
        "self_attn.o_proj": (queries, width),
        "mlp.gate_proj": (width, mlp),
        "mlp.up_proj": (width, mlp),
        "mlp.down_proj": (mlp, width),
    }


@dataclass(frozen=True)
class JaxSupport:
    # As messages write it.
    name: str
    # The keys of config.json that the family obeys, of: attention_bias, mlp_bias, layer_types,
    # query_pre_attn_scalar and final_logit_softcapping.
    options: tuple[str, ...] = ()
    # The module of `engines/jax/layers/` that builds a layer.
    layer: str = "qwen3"
    # The key of config.json that names the activation, and the one that the layer has.
    activation: tuple[str, str] = ("hidden_act", "silu")
    has_qk_norm: bool = False
    has_qkv_bias: bool = False


@dataclass(frozen=True)
class Family:
    """The defaults are those of an unknown family, which still trains on torch."""

    model_type: str
    _: KW_ONLY
    # Whatever head it was saved with.
    is_encoder: bool = False
    # transformers' defaults for keys that its config.json may leave out.
    defaults: Mapping[str, int] = field(default_factory=dict, hash=False)
    # A layer's linear modules, from the widths of the model, its queries, its keys and its MLP.
    # Without them, the plan has torch build the model.
    linears: Callable[[int, int, int, int], Shapes] | None = None
    layers_path: str = "model.layers"
    mlp_width_keys: tuple[str, ...] = ("n_inner", "intermediate_size", "hidden_dim", "ffn_dim")
    # Whether the head is the embeddings, unless config.json says.
    is_tied: bool = True
    has_position_embeddings: bool = False
    # Whether its files hold a linear module as [inputs, outputs].
    is_transposed: bool = False
    # What it adds to its norms' weights.
    norm_offset: int = 0
    # On torch. Its layers have Llama's projections, and pass on nothing but the hidden state.
    supports_tp_pp: bool = False
    # If its norms and gated MLP are Llama's or Gemma's, which torch fuses: what comes before
    # `RMSNorm` and `MLP` in the names of transformers' classes.
    fused_prefix: str | None = None
    jax: JaxSupport | None = None
