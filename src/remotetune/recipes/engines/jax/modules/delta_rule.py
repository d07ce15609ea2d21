"""The gated delta rule over a tree that is laid out depth first, with each node computed once.

Along a row, a head's state fades, and each token adds its key times an update: the part of its
value that the state does not yet give for that key. So a state is a sum over a token's ancestors,
and can be read as attention reads its keys. The nodes are taken in blocks. A block reads the
latest state that suits all of its nodes, and the ancestors after that state one by one. Where rows
share nothing, that is the state just before it. No shape depends on the tree.

The gradient is written out, since JAX cannot differentiate a loop of unknown length.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

BLOCK = 64
# In a tree no larger, to read every ancestor costs less than to keep states.
_SMALL = 512
# The results that a recomputed layer keeps.
KEPT = "delta rule"


class Ancestry(NamedTuple):
    """All are [rows, length]."""

    # The node before each in its row, or -1, and the first of its row.
    parents: jax.Array
    roots: jax.Array
    # Node `i` is seen by those from `i` up to `ends[i]`. None sees padding.
    ends: jax.Array


class _Block(NamedTuple):
    """All are [rows, heads, nodes, width]."""

    queries: jax.Array
    keys: jax.Array
    values: jax.Array
    # Turns what the state before the block lacks of the values into the updates.
    solver: jax.Array
    faded: jax.Array


class _Schedule(NamedTuple):
    # [blocks, rows, 1, nodes]
    ends: jax.Array
    # For each block: how many blocks the state that it reads has taken in, and which blocks after
    # those hold ancestors of its nodes, as a count and a padded list.
    bases: jax.Array
    counts: jax.Array
    others: jax.Array


def ancestry_of(mask: jax.Array) -> Ancestry:
    """From the [rows, queries, keys] of attention."""
    index = jnp.arange(mask.shape[-1])
    above = mask & (index < index[:, None])
    parents = jnp.where(above, index, -1).max(2)
    roots = jnp.where(above, index, index[:, None]).min(2)
    return Ancestry(parents, roots, jnp.where(mask, index[:, None] + 1, index).max(1))


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    rates: jax.Array,
    fading: jax.Array,
    ancestry: Ancestry,
    state: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """Each node's reading. Given a `state` for every row to continue, also the last node's.

    The first three are [rows, length, heads, width]. `rates` scale the updates, and `fading` is
    the logarithm of what a node leaves of the state. Both are [rows, length, heads].
    """
    rows, length = keys.shape[:2]
    size = min(BLOCK, length)
    spare = -length % size

    def padded(x: jax.Array, mode: str = "constant") -> jax.Array:
        return jnp.pad(x, ((0, 0), (0, spare), *[(0, 0)] * (x.ndim - 2)), mode)

    def in_blocks(x: jax.Array) -> jax.Array:
        return x.reshape(rows, -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    # Spare nodes continue the last one, and change nothing.
    ends = padded(jnp.where(ancestry.ends == length, length + spare, ancestry.ends))
    has_states = state is not None or length > _SMALL
    schedule = _schedule(ends, padded(ancestry.roots, "edge") * (state is None), size, has_states)
    if state is None:  # XLA drops all the work on an empty one.
        state = jnp.zeros((rows, keys.shape[2], keys.shape[3] * has_states, values.shape[3]))
    faded = checkpoint_name(in_blocks(_faded(padded(fading), ends)), KEPT)
    queries, keys, values, rates = (
        in_blocks(padded(x)) for x in (queries, keys, values, rates[..., None])
    )
    numbers = jnp.arange(len(keys))
    seen = jax.vmap(functools.partial(_seen, schedule))(numbers, numbers)
    weights = _weights(faded, faded, seen)
    # Each update depends on those of the node's ancestors in the block.
    solver = _inverse(rates * weights * (keys @ keys.mT)) * rates.mT
    earlier, updates, state = _recur(_Block(queries, keys, values, solver, faded), state, schedule)
    mixed = earlier + (weights * (queries @ keys.mT)) @ updates
    return mixed.transpose(1, 0, 3, 2, 4).reshape(rows, -1, *mixed.shape[2::2])[:, :length], state


@jax.custom_jvp
def _inverse(lower: jax.Array) -> jax.Array:
    """Of the identity plus what lies below the diagonal, for blocks that double in size.

    JAX's own triangular solver can hang on a CPU with two cores.
    """
    index = jnp.arange(lower.shape[-1])
    # The size of the two blocks on the diagonal that each entry joins, as a power of 2.
    levels = jnp.where(index < index[:, None], 31 - jax.lax.clz(index ^ index[:, None]), -1)

    def double(level: jax.Array, inverse: jax.Array) -> jax.Array:
        return inverse - inverse @ jnp.where(levels == level, lower, 0) @ inverse

    start = jnp.eye(len(index)) - jnp.where(levels == 0, lower, 0)
    with jax.default_matmul_precision("highest"):
        return jax.lax.fori_loop(1, (len(index) - 1).bit_length(), double, start)


@_inverse.defjvp
def _inverse_jvp(inputs: Any, tangents: Any) -> Any:
    inverse = checkpoint_name(_inverse(*inputs), KEPT)
    return inverse, -inverse @ jnp.tril(tangents[0], -1) @ inverse


def _faded(fading: jax.Array, ends: jax.Array) -> jax.Array:
    """The sum over each node and its ancestors, as two terms along a last axis.

    Only differences of these sums matter, which float32 would lose far into a row. So the first
    term is coarse enough to add up exactly, and the second is small.
    """
    coarse = jax.lax.stop_gradient(jnp.round(fading * 64) / 64)
    terms = jnp.stack([coarse, fading - coarse], -1)
    return jax.vmap(lambda x, at: x.at[at].add(-x, mode="drop").cumsum(0))(terms, ends)


def _schedule(ends: jax.Array, roots: jax.Array, size: int, has_states: bool) -> _Schedule:
    rows, length = ends.shape
    numbers = jnp.arange(length // size)
    ends = ends.reshape(rows, -1, size)
    # The state at a block's last node suits what descends from that, and rows that start
    # later from nothing.
    lasts = numbers * size + size - 1
    suits = (jnp.arange(length)[:, None] < ends[:, None, :, -1]) | (roots[..., None] > lasts)
    is_earlier = numbers < numbers[:, None]
    suits = suits.reshape(rows, -1, size, len(numbers)).all((0, 2)) & is_earlier & has_states
    bases = jnp.where(suits, numbers + 1, 0).max(1)
    reaches = ends.max((0, 2)) > numbers[:, None] * size
    is_read = is_earlier & reaches & (numbers >= bases[:, None])
    others = jnp.argsort(~is_read, axis=1)
    return _Schedule(ends.swapaxes(0, 1)[:, :, None], bases, is_read.sum(1), others)


def _seen(schedule: _Schedule, number: jax.Array, other: jax.Array) -> jax.Array:
    """[rows, 1, nodes of one block, nodes of the other]"""
    index = jnp.arange(size := schedule.ends.shape[-1])
    own = number * size + index[:, None]
    return (other * size + index <= own) & (own < schedule.ends[other][:, :, None])


def _weights(own: jax.Array, theirs: jax.Array, seen: jax.Array) -> jax.Array:
    """How much is left at each node of what each other has added."""
    coarse, fine = (own[..., term, None] - theirs[..., None, :, term] for term in range(2))
    return jnp.exp(jnp.where(seen, coarse + fine, -jnp.inf))


# These two give what a block's keys and queries read, and a term of the state at its last node.
def _from_state(seen: jax.Array, own: Any, state: jax.Array, theirs: jax.Array) -> Any:
    probes, faded = own
    weights = _weights(faded, theirs, seen)
    read = jnp.tile(weights, (2, 1)) * (probes[..., : state.shape[-2]] @ state)
    return read, weights[..., -1:, :] * state


def _from_nodes(
    width: int, seen: jax.Array, own: Any, keys: jax.Array, updates: jax.Array, theirs: Any
) -> Any:
    probes, faded = own
    weights = _weights(faded, theirs, seen)
    read = (jnp.tile(weights, (2, 1)) * (probes @ keys.mT)) @ updates
    return read, (keys[..., :width].mT * weights[..., -1:, :]) @ updates


def _finish(seen: jax.Array, block: _Block, read: jax.Array, state: jax.Array) -> Any:
    by_keys, by_queries = jnp.split(read, 2, axis=-2)
    updates = block.solver @ (block.values - by_keys)
    weights = _weights(block.faded[..., -1:, :], block.faded, seen[..., -1:, :])
    return by_queries, updates, state + (block.keys[..., : state.shape[-2]].mT * weights) @ updates


def _probes(block: _Block) -> Any:
    return jnp.concatenate([block.keys, block.queries], -2), block.faded


def _base(schedule: _Schedule, number: jax.Array, faded: jax.Array) -> Any:
    """The number of the state that a block reads, which nodes see it, and how far it has faded."""
    base = schedule.bases[number]
    last = jnp.maximum(base - 1, 0)
    seen = _seen(schedule, number, last)[..., -1:] | (base == 0)
    return base, seen, faded[last][..., -1:, :] * (base > 0)


@jax.custom_vjp
def _recur(blocks: _Block, state: jax.Array, schedule: _Schedule) -> Any:
    """What the queries read from before their block, the updates, and the last state."""
    return _forward(blocks, state, schedule)[0]


def _forward(blocks: _Block, first: jax.Array, schedule: _Schedule) -> Any:
    def run_block(carried: Any, parts: Any) -> Any:
        (states, updates), (number, block) = carried, parts
        own = _probes(block)

        def visit(turn: jax.Array, sums: Any) -> Any:
            other = schedule.others[number, turn]
            theirs = blocks.keys[other], updates[other], blocks.faded[other]
            seen = _seen(schedule, number, other)
            return _sum(sums, _from_nodes(states.shape[-2], seen, own, *theirs))

        base, seen, faded = _base(schedule, number, blocks.faded)
        sums = _from_state(seen, own, states[base], faded)
        read, state = jax.lax.fori_loop(0, schedule.counts[number], visit, sums)
        _, update, state = _finish(_seen(schedule, number, number), block, read, state)
        return (_put(states, number + 1, state), _put(updates, number, update)), read

    count = len(blocks.keys)
    start = jnp.broadcast_to(first, (count + 1, *first.shape)), jnp.zeros_like(blocks.values)
    (states, updates), reads = jax.lax.scan(run_block, start, (jnp.arange(count), blocks))
    if not states.size and jax.default_backend() == "cpu":  # Memory is not short there.
        states, updates, reads = (checkpoint_name(x, KEPT) for x in (states, updates, reads))
    results = jnp.split(reads, 2, axis=-2)[1], updates, states[-1]
    return results, (blocks, schedule, states, updates, reads)


def _backward(kept: Any, grads: Any) -> Any:
    blocks, schedule, states, updates, reads = kept

    def run_block(carried: Any, parts: Any) -> Any:
        # What later blocks have found for the states, and for the keys, updates and fading.
        (grad_states, grad_nodes), (number, block, read, grad_earlier) = carried, parts
        own, pull_probes = jax.vjp(_probes, block)
        finish = functools.partial(_finish, _seen(schedule, number, number))
        # The state is only added to, so its value does not matter.
        grad_block, grad_read, grad_state = jax.vjp(finish, block, read, states[0])[1](
            (grad_earlier, grad_nodes[1][number], grad_states[number + 1])
        )

        def visit(turn: jax.Array, sums: Any) -> Any:
            other = schedule.others[number, turn]
            theirs = blocks.keys[other], updates[other], blocks.faded[other]
            function = functools.partial(
                _from_nodes, states.shape[-2], _seen(schedule, number, other)
            )
            grad_own, *grad_theirs = jax.vjp(function, own, *theirs)[1]((grad_read, grad_state))
            added = (_add(x, other, grad) for x, grad in zip(sums[1], grad_theirs, strict=True))
            return _sum(sums[0], grad_own), tuple(added)

        base, seen, faded = _base(schedule, number, blocks.faded)
        _, pull_back = jax.vjp(functools.partial(_from_state, seen), own, states[base], faded)
        grad_own, grad_base, grad_faded = pull_back((grad_read, grad_state))
        grad_own, grad_nodes = jax.lax.fori_loop(
            0, schedule.counts[number], visit, (grad_own, grad_nodes)
        )
        grad_block = _sum(grad_block, *pull_probes(grad_own))
        return (_add(grad_states, base, grad_base), grad_nodes), (grad_block, grad_faded)

    grad_earlier, grad_updates, grad_last = grads
    grad_nodes = jnp.zeros_like(blocks.keys), grad_updates, jnp.zeros_like(blocks.faded)
    (grad_states, (grad_keys, _, grad_faded)), (grad_blocks, grad_bases) = jax.lax.scan(
        run_block,
        (jnp.zeros_like(states).at[-1].set(grad_last), grad_nodes),
        (jnp.arange(len(reads)), blocks, reads, grad_earlier),
        reverse=True,
    )
    at_lasts = jax.ops.segment_sum(grad_bases, schedule.bases - 1, len(reads))
    grad_faded = grad_blocks.faded + grad_faded.at[..., -1:, :].add(at_lasts)
    grad_blocks = grad_blocks._replace(keys=grad_blocks.keys + grad_keys, faded=grad_faded)
    return grad_blocks, grad_states[0], None


def _sum(first: Any, second: Any) -> Any:
    return jax.tree.map(operator.add, first, second)


def _put(stack: jax.Array, number: jax.Array, x: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(stack, x, number, 0)


def _add(stack: jax.Array, number: jax.Array, x: jax.Array) -> jax.Array:
    return _put(stack, number, stack[number] + x)


_recur.defvjp(_forward, _backward)
