"""Fuses a function's passes over memory into one kernel on a GPU, with `torch.compile`."""

import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from remotetune.recipes.engines import kernel_check

# With fewer, the host is slower than the GPU either way.
_FEWEST_ROWS = 128
# A kernel is tuned for the size that it first sees, and has to round alike after a resume.
_TRIAL_ROWS = 512


def on_gpu(tensor: Tensor) -> bool:
    return bool(tensor.is_cuda)


class Kernel:
    """For a function that changes none of its arguments, and needs no gradient.

    Its tensors have a row for each token, except for vectors, which are weights. It is compiled
    once for any number of rows, and compared with the plain function before its first use.
    """

    def __init__(self, function: Callable[..., Any], launches: int = 1) -> None:
        self.function, self.launches = function, launches
        self._compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        if not on_gpu(arguments[0]) or len(arguments[0]) < _FEWEST_ROWS:
            return self.function(*arguments)
        kind = tuple(map(_kind, arguments))
        if kind not in self._compiled:
            self._compiled[kind] = self._checked(arguments)
        return self._compiled[kind](*arguments)

    def _checked(self, arguments: Sequence[Any]) -> Callable[..., Any]:
        # torch compiles a function's code only eight times, so each kind has a copy.
        copy = types.FunctionType(self.function.__code__.replace(), self.function.__globals__)
        trial = list(_trial(arguments))
        compiled: list[Callable[..., Any]] = []

        def run(*arguments: Any) -> Any:
            return compiled[0](*map(_with_any_rows, arguments))

        def errors() -> Iterator[float]:
            compiled.append(_compile(copy))
            results = run(*trial), self.function(*trial)
            found, wanted = (x if isinstance(x, tuple) else (x,) for x in results)
            for got, plain in zip(found, wanted, strict=True):
                yield float((got.float() - plain.float()).norm() / plain.float().norm())

        name = f"The fused kernel for {self.function.__name__.strip('_').replace('_', ' ')}"
        return run if kernel_check.passes(name, errors) else self.function


def _compile(function: Callable[..., Any]) -> Any:
    """Left to itself, torch times several orders of summing and takes the fastest."""
    return torch.compile(function, dynamic=False, options={"deterministic": True})


def _kind(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return argument.dtype, argument.device, argument.shape[argument.ndim > 1 :]


def _with_any_rows(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    tensor = argument.detach().contiguous()
    if tensor.ndim > 1:
        torch._dynamo.mark_dynamic(tensor, 0)
    return tensor


def _trial(arguments: Sequence[Any]) -> Iterator[Any]:
    """Random rows, since a real gradient may be zero or have overflowed."""
    draw = torch.Generator(arguments[0].device).manual_seed(0)
    for x in arguments:
        if not isinstance(x, Tensor) or x.ndim == 1:
            yield x.detach() if isinstance(x, Tensor) else x
        elif x.is_floating_point():
            yield x.new_empty(_TRIAL_ROWS, *x.shape[1:]).normal_(generator=draw)
        else:
            yield x[torch.arange(_TRIAL_ROWS, device=x.device) % len(x)]
