"""The delta rule, sinks, nf4 and experts' products, against the plainest way to compute each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix

from remotetune.recipes.engines.jax import attention_kernels, gpu_attention, layer_scan
from remotetune.recipes.engines.jax.modules import delta_rule, grouped_matmul, nf4
from remotetune.recipes.engines.jax.stacks import LayerShape, stacks_of


def random_forest(rng, length, branching):
    """Each node's parent, and the mask of attention."""
    parents, path, mask = [], [], np.zeros((length, length), bool)
    for node in range(length):
        if rng.random() < branching:
            del path[rng.integers(len(path) + 1) :]
        parents.append(path[-1] if path else -1)
        path.append(node)
        mask[node, path] = True
    return np.array(parents), mask


def token_by_token(parents, first, *parts):
    def add_node(states, inputs):
        node, parent, query, key, value, rate, fading = inputs
        state = states[parent] * jnp.exp(fading)[:, None, None]
        update = rate[:, None] * (value - jnp.einsum("hk,hkv->hv", key, state))
        state += key[:, :, None] * update[:, None]
        return states.at[node].set(state), jnp.einsum("hk,hkv->hv", query, state)

    start = jnp.zeros((len(parents) + 1, 2, 4, 4)) + (0 if first is None else first)
    states, read = jax.lax.scan(add_node, start, (jnp.arange(len(parents)), parents, *parts))
    return read, states[-2]


@jax.jit
def both_ways(parents, mask, first, parts, grads):
    ancestry = delta_rule.ancestry_of(mask)
    wanted = slice(1 if first is None else 2)

    def results(function):
        found, pull_back = jax.vjp(lambda *inputs: function(*inputs)[wanted], first, parts)
        return jax.tree.leaves((found, pull_back(grads[wanted])))

    return (
        results(lambda state, x: delta_rule.attend(*x, ancestry, state)),
        results(lambda state, x: jax.vmap(token_by_token)(parents, state, *x)),
    )


@pytest.mark.parametrize(("length", "continues"), [(300, False), (600, False), (300, True)])
@pytest.mark.parametrize("branching", [0, 0.01, 0.05, 0.5])
def test_the_delta_rule_follows_each_row_of_a_tree(branching, length, continues):
    rng, size = np.random.default_rng(0), (2, length, 2)
    forests = [random_forest(rng, size[1], branching) for _ in range(size[0])]
    queries, keys, values, grad_read = rng.normal(0, 0.4, (4, *size, 4))
    first, grad_state = rng.normal(size=(2, 2, 2, 4, 4))
    first = first if continues else None
    # A few tokens wipe the state, and leave sums too large for float32 to take differences of.
    fading = -rng.uniform(0, 0.02, size) - 3000 * (rng.random(size) < 0.01)
    parts = queries, keys, values, rng.uniform(0, 0.3, size), fading
    with jax.default_matmul_precision("highest"):
        results = both_ways(
            *map(np.stack, zip(*forests, strict=True)), first, parts, (grad_read, grad_state)
        )
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max(), rtol=0)


@pytest.mark.parametrize("rows", [[1024], [100, 30, 500, 394]])
def test_rows_that_share_nothing_take_time_in_proportion_to_their_length(rows):
    row = np.repeat(np.arange(len(rows)), rows)
    ancestry = delta_rule.ancestry_of((np.tri(len(row), dtype=bool) & (row == row[:, None]))[None])
    schedule = jax.jit(delta_rule._schedule, static_argnums=(2, 3))
    assert not schedule(ancestry.ends, ancestry.roots, delta_rule.BLOCK, True).counts.any()


@pytest.mark.parametrize("backend", ["cpu", "tpu"])
def test_each_row_meets_its_own_expert(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    rng = np.random.default_rng(0)
    rows, grads = jnp.array(rng.normal(size=(2, 50, 6)))
    matrices = grouped_matmul.Matrices(*jnp.array(rng.normal(size=(3, 5, 6, 6))))

    @jax.jit
    def errors(sizes, experts):
        def plain(rows, matrices):
            whole = (matrices.kernel + matrices.a @ matrices.b).at[experts]
            return jnp.einsum("ni,nio->no", rows, whole.get(mode="fill", fill_value=0))

        def results(function):
            result, pull_back = jax.vjp(function, rows, matrices)
            return jax.tree.leaves((result, pull_back(grads)))

        ours = results(lambda rows, matrices: grouped_matmul.multiply(rows, sizes, matrices, None))
        return jnp.stack([abs(a - b).max() for a, b in zip(ours, results(plain), strict=True)])

    # The last count is of rows that belong to another device's experts.
    for sizes in ([3, 0, 30, 16, 1, 0], [0, 0, 0, 0, 50, 0], [9, 1, 0, 2, 0, 38], [0] * 5 + [50]):
        with jax.default_matmul_precision("highest"):
            assert errors(np.array(sizes[:5]), np.repeat(np.arange(6), sizes)).max() < 1e-4


@pytest.mark.parametrize(
    ("kinds", "count"),
    [
        ("A" * 32, 1),
        ("AAAB" * 8, 2),
        ("AAAAB" * 3 + "CCCCD" * 4, 4),
        ("A" + "B" * 47, 2),
        ("AAAAAB" * 4 + "AB", 4),
    ],
)
def test_the_number_of_compiled_layers_does_not_grow_with_depth(kinds, count):
    stacks = list(stacks_of([LayerShape((), 1, 1, kind) for kind in kinds]))
    assert len(stacks) == count
    placed = sorted((number, stack.shape.shares) for stack in stacks for number in stack.numbers)
    assert placed == list(enumerate(kinds))


def test_sinks_as_a_key_before_the_row_give_plain_attention(monkeypatch):
    """XLA's attention stands in for cuDNN's, with the arguments that cuDNN would get."""
    real = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *x, implementation=None, **rest: real(*x, **rest)
    )
    rng = np.random.default_rng(0)
    mask = random_forest(rng, 40, 0.2)[1]
    *parts, grads = (jnp.array(rng.normal(size=(40, heads, 8))) for heads in (4, 2, 2, 4))

    def plain(parts, sinks):
        return attention_kernels.plain(*(x[None] for x in (*parts, mask)), sinks, 1.0)[0]

    def results(attend):
        mixed, pull_back = jax.vjp(attend, parts, jnp.arange(4.0))
        return jax.tree.leaves((mixed, pull_back(grads)))

    with jax.default_matmul_precision("highest"):
        pairs = jax.jit(
            lambda: (results(lambda x, own: gpu_attention.attend(*x, mask, own)), results(plain))
        )()
    for found, expected in zip(*pairs, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "shape", "block"), [("float32", (128, 6), 64), ("bfloat16", (3, 96, 6), 32)]
)
@pytest.mark.parametrize("backend", ["cpu", "tpu"])
def test_nf4_has_qwixs_values(backend, dtype, shape, block, monkeypatch):
    rng = np.random.default_rng(0)
    scales = rng.uniform(0.01, 2, (*shape[:-2], shape[-2] // block, shape[-1])).astype(dtype)
    matrix = qwix.QArray(rng.integers(16, size=shape).astype(jnp.uint4), scales, qtype="nf4")
    expected = jax.jit(qwix.dequantize)(matrix)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    found = jax.jit(lambda x: nf4.dequantize(x))(matrix)  # JAX would reuse the other's trace.
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("dtype", ["uint4", "bfloat16"])
def test_a_loop_holds_no_wider_copy_of_a_stack(dtype):
    def total(stack):
        def add(x, index):
            return x @ layer_scan.part_at(stack, index).astype(x.dtype), None

        return jax.lax.scan(add, jnp.ones((2, 128)), np.arange(len(stack)))[0]

    stack = jax.ShapeDtypeStruct((64, 128, 128), jnp.dtype(dtype))
    compiled = jax.jit(total).lower(stack).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < stack.size / 2
