"""BERT and the other encoders."""

from functools import partial

from remotetune.recipes.models.families.base import Family
from remotetune.recipes.models.lora_targets import Shapes
from remotetune.recipes.models.text_config import TextConfig


def _bert(config: TextConfig, layer: int) -> Shapes:
    width, mlp = config.width, config.mlp_width
    names = ("self.query", "self.key", "self.value", "output.dense")
    attention = {f"attention.{name}": (width, width) for name in names}
    return attention | {"intermediate.dense": (width, mlp), "output.dense": (mlp, width)}


def _distilbert(config: TextConfig, layer: int) -> Shapes:
    width, mlp = config.width, config.mlp_width
    attention = {f"attention.{name}_lin": (width, width) for name in ("q", "k", "v", "out")}
    return attention | {"ffn.lin1": (width, mlp), "ffn.lin2": (mlp, width)}


_encoder = partial(Family, is_encoder=True, has_position_embeddings=True, bears_float16=True)
_OTHERS = ("albert", "deberta", "deberta-v2", "electra", "modernbert", "mpnet")

FAMILIES = [
    _encoder("bert", linears=_bert, layers_path="bert.encoder.layer"),
    _encoder("roberta", linears=_bert, layers_path="roberta.encoder.layer"),
    _encoder("xlm-roberta", linears=_bert, layers_path="roberta.encoder.layer"),
    _encoder("distilbert", linears=_distilbert, layers_path="distilbert.transformer.layer"),
    *(Family(name, is_encoder=True) for name in _OTHERS),
]
