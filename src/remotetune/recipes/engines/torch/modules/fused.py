"""Gives a model's frozen modules a forward and backward pass that keep less and copy less.

The modules and their parameters stay where transformers and PEFT put them. Those that are not
known here, or are in int8, trained or split, run as they came.
"""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from remotetune.recipes.engines.torch.modules import mlp, norm, projections, rotation
from remotetune.recipes.engines.torch.modules.matmul import compute_dtype
from remotetune.recipes.engines.torch.modules.projections import Projections
from remotetune.recipes.models.families import known_families

_ROTATE = "apply_rotary_pos_emb"
# Their decorators offer the hub's rotation and rename old arguments, and we need neither.
_WRAPPERS = ("kernels.", "transformers.")
_QKV = ("q_proj", "k_proj", "v_proj")


def install(network: torch.nn.Module) -> None:
    families = [family for family in known_families().values() if family.fused_prefix]
    norm_offsets = {f"{family.fused_prefix}RMSNorm": family.norm_offset for family in families}
    mlps = {f"{family.fused_prefix}{end}" for family in families for end in ("MLP", "TextMLP")}
    attentions = {f"{family.fused_prefix}Attention" for family in families}
    for module in network.modules():
        kind: Any = type(module)
        # A model's own code may give another class the same name.
        name = kind.__name__ if kind.__module__.startswith("transformers.models.") else ""
        if projections.is_frozen(module):
            _replace(module, _linear)
        elif name in norm_offsets and hasattr(module, "weight"):
            if not module.weight.requires_grad:
                offset = norm_offsets[name]
                _replace(module, norm.forward, offset, norm.is_reversible(module, offset))
        elif name in mlps and _are_frozen(module, ("gate_proj", "up_proj", "down_proj")):
            if (activation := type(getattr(module, "act_fn", None)).__name__) in mlp.ACTIVATIONS:
                _replace(module, mlp.forward, activation)
        elif name in attentions and _are_frozen(module, _QKV):
            _replace(module, _attention, _with_our_rotation(kind))


@contextlib.contextmanager
def without_adapters(network: torch.nn.Module) -> Iterator[None]:
    """For adapters that add nothing yet. Those that are not fused are still computed."""
    layers = list(filter(projections.has_adapter, network.modules()))
    for layer in layers:
        layer.is_left_out = True
    try:
        yield
    finally:
        for layer in layers:
            del layer.is_left_out


def _replace(module: Any, forward: Callable[..., Any], *settings: Any) -> None:
    """A cycle would keep the weights on the device after the run, until Python collects it."""
    own = weakref.ref(module)
    module.forward = lambda *inputs, **named: forward(own(), *settings, *inputs, **named)


def _are_frozen(module: Any, names: Sequence[str]) -> bool:
    return all(projections.is_frozen(getattr(module, name, None)) for name in names)


def _linear(module: Any, x: Tensor) -> Tensor:
    return _project([module], x)[0]


def _project(modules: Sequence[Any], x: Tensor) -> Any:
    group = Projections(modules)
    return _Projection.apply(x.to(compute_dtype(x)), group, *group.trained)


@functools.cache
def _with_our_rotation(kind: Any) -> Any:
    """The class's own `forward`, as a copy, so that the user's other models stay as they are."""
    theirs = inspect.unwrap(
        kind.forward, stop=lambda x: not x.__globals__["__name__"].startswith(_WRAPPERS)
    )
    if _ROTATE not in theirs.__code__.co_names:
        return kind.forward
    names = theirs.__globals__ | {_ROTATE: rotation.replacing(theirs.__globals__[_ROTATE])}
    ours = types.FunctionType(theirs.__code__, names, None, theirs.__defaults__, theirs.__closure__)
    ours.__kwdefaults__ = theirs.__kwdefaults__
    return ours


def _attention(module: Any, forward: Any, hidden_states: Tensor, *inputs: Any, **named: Any) -> Any:
    return forward(_Projected(module, hidden_states), hidden_states, *inputs, **named)


class _Projected:
    """Stands for an attention module whose queries, keys and values have been made in one pass."""

    def __init__(self, module: Any, x: Tensor) -> None:
        self._module = module
        own = [getattr(module, name) for name in _QKV]
        for name, one, result in zip(_QKV, own, _project(own, x), strict=True):
            setattr(self, name, lambda y, one=one, result=result: result if y is x else one(y))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Projections, *_: Tensor) -> tuple[Tensor, ...]:
        rows = x.reshape(-1, x.shape[-1])
        ctx.save_for_backward(rows if group.trained else None)
        ctx.group, ctx.shape = group, x.shape
        # A view would make torch refuse a model that changes its output in place.
        return tuple(y.view(*x.shape[:-1], y.shape[1]).detach() for y in group.forward(rows))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        [rows], group = ctx.saved_tensors, ctx.group
        grads = [grad.reshape(-1, grad.shape[-1]) for grad in grad_outputs]
        grad_x = group.input_gradient(grads, is_wanted=ctx.needs_input_grad[0])
        rest = projections.accumulate(group.trained, group.trained_gradients(rows, grads))
        return None if grad_x is None else grad_x.view(ctx.shape), None, *rest
