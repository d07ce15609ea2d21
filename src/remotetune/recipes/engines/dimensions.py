"""A model's dimensions. Where its family does not give them, torch builds it with no weights."""

from remotetune.recipes.models.dimensions import Counted, Dimensions
from remotetune.recipes.models.model_info import Model


def dimensions_of(model: Model) -> Dimensions:
    # Kept as a cached property would be, so that they reach a run's other processes with the model.
    if "dimensions" not in vars(model):
        vars(model)["dimensions"] = Dimensions.of(model, _count)
    found: Dimensions = vars(model)["dimensions"]
    return found


def _count(model: Model) -> Counted | None:
    try:
        from remotetune.recipes.engines.torch import loading, lora

        network = loading.without_weights(model)
        return lora.linears(network), network.num_parameters()
    except Exception:  # The host may have what is missing here, and says so if it has not.
        return None
