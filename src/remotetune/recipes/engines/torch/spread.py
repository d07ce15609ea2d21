"""A loaded model, laid over the mesh in whichever ways that asks for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from remotetune.recipes.data.pack import Bin
from remotetune.recipes.engines.torch import splitting
from remotetune.recipes.engines.torch.grid import Grid
from remotetune.recipes.engines.torch.pipeline import Pipeline
from remotetune.recipes.engines.torch.trained import Trained
from remotetune.recipes.sections import TrainConfig

T = TypeVar("T")


class Spread:
    def __init__(
        self,
        network: Any,
        trained: Mapping[str, torch.Tensor],
        grid: Grid,
        settings: TrainConfig,
        *,
        splits_heads: bool,
        shards_trained: bool,
    ) -> None:
        """An adapter is small, so FSDP leaves it whole and it travels once a step."""
        sizes = grid.sizes
        self._grid = grid
        self._root = splitting.Root(network)
        # Splitting replaces the parameters, so they are found again by their paths.
        known = {parameter: path for path, parameter in network.named_parameters()}
        paths = {name: known[parameter] for name, parameter in trained.items()}

        def find() -> dict[str, torch.Tensor]:
            present = dict(network.named_parameters())
            return {name: present[path] for name, path in paths.items() if path in present}

        self._pipeline = Pipeline(network, grid) if sizes.pp > 1 else None
        if sizes.tp > 1:
            splitting.split_products(network, grid, attention=splits_heads)
        if sizes.fsdp > 1:
            splitting.shard_weights(self._root, grid, () if shards_trained else find().values())
        elif sizes.splits_weights:
            self._root.to(grid.device)
        parameters = find()
        in_layers = set(self._pipeline.layers.parameters()) if self._pipeline else set()
        staged = {name for name, parameter in parameters.items() if parameter in in_layers}
        head_norms = (".q_norm.weight", ".k_norm.weight") if splits_heads else ()
        by_head = {name for name in parameters if name.endswith(head_norms)}
        self.trained = Trained(parameters, staged, by_head, grid, settings)

    def run(self, work: Callable[[], T]) -> T:
        """Any use of the model that needs no gradient."""
        result: T = self._root(work)
        if self._grid.sizes.fsdp > 1:
            self._root.reshard()
        return result

    def train(self, bins: Sequence[Bin], loss: Callable[[Bin], torch.Tensor]) -> None:
        """Add up the gradient of each bin's loss."""
        if self._pipeline:
            self._pipeline.train(bins, self._root, loss)
            return
        for batch in bins:
            self._root(lambda batch=batch: loss(batch)).backward()
