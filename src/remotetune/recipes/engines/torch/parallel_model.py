"""A loaded model, laid over the mesh in whichever ways that asks for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from remotetune.recipes.config.sections import TrainConfig
from remotetune.recipes.data.packing import Microbatch
from remotetune.recipes.engines.torch import deferred_weights, tp_fsdp
from remotetune.recipes.engines.torch.device_mesh import RankMesh
from remotetune.recipes.engines.torch.pipeline_parallel import Pipeline
from remotetune.recipes.engines.torch.trainable_params import TrainableParams

T = TypeVar("T")


class ParallelModel:
    def __init__(
        self,
        network: Any,
        trained: Mapping[str, str],
        rank_mesh: RankMesh,
        settings: TrainConfig,
        dtype: torch.dtype,
        *,
        splits_heads: bool,
        shards_trained: bool,
    ) -> None:
        """`trained` gives each trained parameter's path, since splitting replaces parameters.

        Nothing else may refer to those, or the device would go on holding them whole. An adapter
        is small, so FSDP leaves it whole and its gradient is sent once a step.
        """
        sizes = rank_mesh.sizes
        self._rank_mesh = rank_mesh
        self._root = tp_fsdp.Root(network)
        self._pipeline = Pipeline(network, rank_mesh) if sizes.pp > 1 else None
        share = deferred_weights.Share()
        if sizes.tp == 1:  # Otherwise FSDP cuts tp's part, so each matrix is read whole.
            share = deferred_weights.Share(rank_mesh.coordinate("fsdp"), sizes.fsdp)
        # A layer at a time, so that the device never has more than one that is whole.
        for unit in (*tp_fsdp.layers(network), self._root) if sizes.splits_weights else ():
            deferred_weights.load(unit, rank_mesh.device, share)
            if sizes.fsdp > 1:
                unit.apply(tp_fsdp.expose_scales)
            if sizes.tp > 1 and unit in network.get_decoder().layers:
                tp_fsdp.split_products(unit, rank_mesh, attention=splits_heads)
            tp_fsdp.move(unit, rank_mesh.device)
            if sizes.fsdp > 1:
                tp_fsdp.shard_weights(unit, rank_mesh, dtype, trained_too=shards_trained)
        present = dict(network.named_parameters())
        parameters = {name: present[path] for name, path in trained.items() if path in present}
        in_layers = set(self._pipeline.layers.parameters()) if self._pipeline else set()
        staged = {name for name, parameter in parameters.items() if parameter in in_layers}
        head_norms = (".q_norm.weight", ".k_norm.weight") if splits_heads else ()
        by_head = {name for name in parameters if name.endswith(head_norms)}
        self.trained = TrainableParams(parameters, staged, by_head, rank_mesh, settings)

    def run(self, work: Callable[[], T]) -> T:
        """Any use of the model that needs no gradient."""
        result: T = self._root(work)
        if self._rank_mesh.sizes.fsdp > 1:
            self._root.reshard()
        return result

    def train(
        self, microbatches: Sequence[Microbatch], loss: Callable[[Microbatch], torch.Tensor]
    ) -> None:
        """Add up the gradient of each microbatch's loss."""
        if self._pipeline:
            self._pipeline.train(microbatches, self._root, loss)
            return
        for batch in microbatches:
            self._root(lambda batch=batch: loss(batch)).backward()
