"""Gives each process a stage of a decoder's layers, and passes the hidden states between them.

`torch.distributed.pipelining` fixes the shapes at the first step, and every microbatch has its own.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import distributed

from remotetune.recipes.data.packing import Microbatch
from remotetune.recipes.engines.torch.device_mesh import RankMesh
from remotetune.recipes.engines.torch.modules.token_rows import input_table


class _HandOver(BaseException):
    """Ends the model's call where the next stage's layers begin."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.hidden = hidden


class Pipeline:
    """Every stage keeps what lies outside the layers: the embeddings, the last norm and the head.

    Outside `train` the stages take turns, and all end with the model's output. So evaluation and
    sampling call the model as they would a whole one.
    """

    def __init__(self, network: Any, rank_mesh: RankMesh) -> None:
        self._rank_mesh = rank_mesh
        self._stage, self._stages = rank_mesh.coordinate("pp"), rank_mesh.sizes.pp
        self._width = network.config.get_text_config().hidden_size
        self._dtype = input_table(network).dtype
        self._is_training = False
        self._received: torch.Tensor | None = None
        self._group = rank_mesh.mesh.get_group("pp")
        # NCCL wants a group's first operation to be one that all its ranks join.
        distributed.all_reduce(torch.zeros(1, device=rank_mesh.device), group=self._group)
        self.layers = layers = network.get_decoder().layers
        owners = [number * self._stages // len(layers) for number in range(len(layers))]
        for number, (layer, owner) in enumerate(zip(layers, owners, strict=True)):
            if owner != self._stage:
                for name, _ in list(layer.named_children()):
                    delattr(layer, name)
                layer.gradient_checkpointing = False
                layer.forward = functools.partial(self._stub, number, owner)
            if owner not in owners[number + 1 :]:
                layer.register_forward_hook(functools.partial(self._broadcast, owner))

    def train(
        self,
        microbatches: Sequence[Microbatch],
        forward: Callable[[Callable[[], Any]], Any],
        loss: Callable[[Microbatch], torch.Tensor],
    ) -> None:
        """Each stage starts a microbatch for each later one, then alternates forward and backward.

        `loss` runs the model, within `forward`. Only the last stage gets as far as the loss.
        """
        running: deque[tuple[torch.Tensor | None, torch.Tensor]] = deque()

        def up_to_the_next_stage(batch: Microbatch) -> torch.Tensor:
            try:
                return loss(batch)
            except _HandOver as handed:
                return handed.hidden

        def start(batch: Microbatch, received: torch.Tensor | None) -> torch.Tensor:
            self._received = None if received is None else received.requires_grad_()
            output: torch.Tensor = forward(lambda: up_to_the_next_stage(batch))
            running.append((received, output))
            return output

        def finish(grad_output: torch.Tensor | None) -> torch.Tensor | None:
            received, output = running.popleft()
            if output.requires_grad:  # The first stages may hold nothing that is trained.
                torch.autograd.backward(output, grad_output)
            return None if received is None else received.grad

        ahead = min(self._stages - 1 - self._stage, len(microbatches))
        self._is_training = True
        try:
            for batch in microbatches[:ahead]:
                self._send_recv(1, start(batch, self._send_recv(-1, None, batch)), None)
            grad_output = None
            for batch, oldest in zip(microbatches[ahead:], microbatches, strict=False):
                output = start(batch, self._send_recv(-1, grad_output, batch))
                grad_output = finish(self._send_recv(1, output, oldest))
            self._send_recv(-1, grad_output, None)
            for oldest in microbatches[len(microbatches) - ahead :]:
                self._send_recv(-1, finish(self._send_recv(1, None, oldest)), None)
        finally:
            self._is_training, self._received = False, None

    def _send_recv(self, side: int, sent: torch.Tensor | None, wanted: Microbatch | None) -> Any:
        """Send to a neighbour and receive from it at once, as either alone could wait for ever."""
        if not 0 <= self._stage + side < self._stages:
            return None
        peer = self._rank_mesh.rank_at("pp", self._stage + side)
        operations, received = [], None
        if sent is not None:
            sent = sent.detach().to(self._dtype).contiguous()
            operations.append(distributed.P2POp(distributed.isend, sent, peer, self._group))
        if wanted:
            shape = (*wanted.tokens.shape, self._width)
            received = torch.empty(shape, dtype=self._dtype, device=self._rank_mesh.device)
            operations.append(distributed.P2POp(distributed.irecv, received, peer, self._group))
        for work in distributed.batch_isend_irecv(operations) if operations else ():
            work.wait()
        return received

    def _stub(
        self, number: int, owner: int, hidden: torch.Tensor, *_: Any, **arguments: Any
    ) -> torch.Tensor | None:
        if self._is_training and owner > self._stage:
            raise _HandOver(hidden)
        # transformers 5.12 has the second name, and 5.27 the first.
        if (cache := arguments.get("cache", arguments.get("past_key_values"))) is not None:
            # The model asks the first layers of its cache how far it has come.
            nothing = hidden[:, None, :, :1]
            cache.update(nothing, nothing, number)
        return self._received if self._is_training else hidden

    def _broadcast(self, owner: int, layer: Any, _: Any, hidden: torch.Tensor) -> torch.Tensor:
        if not self._is_training:
            hidden = hidden.to(self._dtype).contiguous()
            source = self._rank_mesh.rank_at("pp", owner)
            distributed.broadcast(hidden, source, self._group)
        return hidden
