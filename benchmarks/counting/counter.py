"""Runs torch code without computing it, and counts its kernels, memory and communication.

Fake CUDA tensors fail in autograd on a CPU build. So each result is an ordinary tensor whose shape
was found on the meta device. Nothing writes to it, so it takes none of this machine's memory.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from counting import operators
from counting.memory import LiveMemory
from counting.operators import bytes_of, name_of, tensors_in
from counting.roofline import Launch

# Code branches on token ids, positions and norms' weights, so those are really computed.
_MOST_COMPUTED = 2**16


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self.received_bytes = 0
        self.memory = LiveMemory()
        self._uncomputed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._shapes: dict[Any, Any] = {}
        # Within a fused kernel, what its operators have changed in place.
        self._changed: list[Tensor] | None = None

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with self, self.memory.following_resizes():
            yield

    def fuse(self, name: str, kernels: int, function: Callable[..., Any], *args: Any) -> Any:
        """Counts `function` as reading its inputs and writing its outputs once."""
        if self._changed is not None:
            return function(*args)
        start, changed = len(self.launches), []
        self._changed = changed
        try:
            result = function(*args)
        finally:
            self._changed = None
        given = {id(x.untyped_storage()) for x in tensors_in(args)}
        written = [*(x for x in changed if id(x.untyped_storage()) in given), *tensors_in(result)]
        once = {(x.data_ptr(), x.numel()): x for x in written}
        flops = sum(launch.flops for launch in self.launches[start:])
        self.launches[start:] = [Launch(name, kernels, bytes_of((args, once)), flops)]
        self._hold(result)
        return result

    def stand_in(self, launch: Launch, results: Sequence[Tensor]) -> None:
        """Counts a kernel that a CPU does not have, which would have filled `results`."""
        self._uncomputed.update(x.untyped_storage() for x in results)
        self.launches.append(launch)

    def __torch_dispatch__(
        self,
        operator: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:  # It comes back here with this rank's part.
            return NotImplemented
        inputs = list(tensors_in((args, kwargs)))
        # DTensor finds its own shapes with fake tensors.
        is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        device = kwargs.get("device") or (inputs[0].device if inputs else None)
        if is_fake or str(device) == "meta":
            return operator(*args, **kwargs)
        if name_of(operator) == "gemm_4bit":
            with self:
                return _dequantized_product(*args, **kwargs)
        self._hold(inputs)
        if operator.namespace == "c10d":
            return self._communicate(operator, args, kwargs)
        if operators.is_free(operator):
            result = operator(*args, **kwargs)
        else:
            result = self._run(operator, args, kwargs, inputs)
        self._hold(result)
        return result

    def _run(
        self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: list[Tensor]
    ) -> Any:
        is_known = all(map(self._has_values, inputs))
        if torch.Tag.data_dependent_output in operator.tags:
            if is_known:
                return operator(*args, **kwargs)
            # The engine's probes then find no difference, as they would with real values.
            return name_of(operator) in ("equal", "allclose") or inputs[0].new_zeros(()).item()
        mutated = operators.mutated(operator, args, kwargs)
        if is_known and (mutated or torch.Tag.dynamic_output_shape in operator.tags):
            result = operator(*args, **kwargs)
        elif mutated and all(x.alias_info for x in operator._schema.returns):
            count = len(operator._schema.returns)
            result = tuple(mutated) if count > 1 else mutated[0] if count else None
        elif name_of(operator) == "all_gather_copy_in":
            _, whole, _, count, rank = args  # FSDP's schema does not say that it fills this.
            result = whole.narrow(0, count * rank, count), whole
            mutated = [result[0]]
        else:
            result = tree_map_only(Tensor, _untouched, self._on_meta(operator, args, kwargs))
            if is_known := is_known and all(map(self._has_values, tensors_in(result))):
                result = operator(*args, **kwargs)
        written = list(tensors_in(mutated or result))
        if not is_known:
            self._uncomputed.update(x.untyped_storage() for x in written)
        if self._changed is not None:
            self._changed += tensors_in(mutated)
        self.launches.append(operators.launch_of(operator, args, kwargs, written))
        return result

    def _on_meta(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Many meta kernels are slow Python, and every layer asks the same."""
        key = operator, _signature(args), _signature(list(kwargs.items()))
        if key not in self._shapes:
            args, kwargs = tree_map_only(Tensor, lambda x: _untouched(x, "meta"), (args, kwargs))
            if any(x.name == "device" and x.kwarg_only for x in operator._schema.arguments):
                kwargs = {**kwargs, "device": torch.device("meta")}
            self._shapes[key] = operator(*args, **kwargs)
        return self._shapes[key]

    def _communicate(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.received_bytes += operators.received_bytes(operator, args)
        self.launches.append(Launch(name_of(operator), 1, 0))
        # The fake process group would copy this rank's part to every place.
        is_known = all(map(self._has_values, tensors_in(args)))
        given = args if is_known else tree_map_only(Tensor, lambda x: x.new_empty(0), args)
        _, work = operator(*given, **kwargs)
        return args[0], work

    def _has_values(self, x: Tensor) -> bool:
        is_small = x.numel() <= _MOST_COMPUTED and (x.ndim < 2 or not x.is_floating_point())
        return is_small and x.untyped_storage() not in self._uncomputed

    def _hold(self, value: Any) -> None:
        for tensor in tensors_in(value) if self._changed is None else ():
            self.memory.add(tensor.untyped_storage())


def _untouched(like: Tensor, device: str = "cpu") -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


def _dequantized_product(
    x: Tensor,
    packed: Tensor,
    shape: Sequence[int],
    scales: Tensor,
    block: int,
    kind: str,
    bias: Tensor | None = None,
) -> Tensor:
    """As bitsandbytes multiplies on a GPU above 1,536 rows. With fewer it may take one kernel."""
    matrix = torch.ops.bitsandbytes.dequantize_4bit(packed, scales, block, kind, shape, x.dtype)
    rows = x.reshape(-1, x.shape[-1])
    product = torch.mm(rows, matrix.T) if bias is None else torch.addmm(bias, rows, matrix.T)
    return torch.ops.aten._unsafe_view(product, (*x.shape[:-1], shape[0]))
