import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from remotetune.recipes.data import sampling
from remotetune.recipes.data.packing import pack
from remotetune.recipes.data.tokens import Example, Tokens

# Few distinct tokens, so that rows often share prefixes or repeat.
TOKEN = st.tuples(st.sampled_from([0, 1, 256]), st.booleans())
SEQUENCE = st.lists(TOKEN, min_size=2, max_size=8).map(
    lambda pairs: Tokens(
        np.array([token for token, _ in pairs], np.int32),
        np.array([False, *(learned for _, learned in pairs[1:-1]), True]),
    )
)
EXAMPLES = st.lists(
    st.lists(SEQUENCE, min_size=1, max_size=2).map(
        lambda sequences: Example(tuple(sequences), False)
    ),
    min_size=1,
    max_size=8,
)


@given(EXAMPLES, st.sampled_from(["tree", "concat", "none"]), st.integers(1, 40), st.booleans())
def test_each_label_sees_exactly_the_tokens_before_it_in_its_own_row(
    examples, packing, micro_batch_tokens, paired
):
    seen = []
    owners = np.repeat(range(len(examples)), [len(example.sequences) for example in examples])
    for batch in pack(examples, packing, micro_batch_tokens, paired=paired):
        width, sequences = batch.tokens.shape[1], np.unique(batch.sequence_ids)
        is_alone = len(set(owners[sequences]) if paired else sequences) == 1
        assert batch.tokens.size <= micro_batch_tokens or is_alone
        if paired:
            assert np.flatnonzero(np.isin(owners, owners[sequences])).tolist() == sequences.tolist()
        for node, target, row in zip(batch.nodes, batch.targets, batch.sequence_ids, strict=True):
            line, index = divmod(node, width)
            visible = [i for i in range(width) if i <= index < batch.subtree_end[line, i]]
            assert batch.positions[line, visible].tolist() == list(range(len(visible)))
            seen.append((row, [*batch.tokens[line, visible].tolist(), target]))
    expected = [
        (row, seq.ids[: index + 1].tolist())
        for row, seq in enumerate(seq for example in examples for seq in example.sequences)
        for index in np.flatnonzero(seq.learned)
    ]
    assert sorted(seen) == sorted(expected)


@given(EXAMPLES)
def test_a_tree_holds_each_distinct_prefix_once(examples):
    sequences = [seq.ids.tolist() for example in examples for seq in example.sequences]
    [batch] = pack(examples, "tree", 1000)
    assert batch.tokens.size == len(
        {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids))}
    )


def test_each_epoch_has_every_row_once_in_a_new_order():
    steps = list(itertools.islice(sampling.batches(10, 4, shuffle=True, seed=0), 6))
    first, second = ([row for step in steps[i : i + 3] for row in step] for i in (0, 3))
    assert [len(step) for step in steps] == [4, 4, 2] * 2
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_a_tenth_is_held_out_by_default_up_to_a_hundred():
    assert [len(sampling.held_out(rows, None, 0)) for rows in (9, 50, 5000)] == [0, 5, 100]
    assert [len(sampling.held_out(50, fraction, 0)) for fraction in (0, 0.001, 0.5)] == [0, 1, 25]
    assert (
        sampling.held_out(50, None, 0)
        == sampling.held_out(50, None, 0)
        != sampling.held_out(50, None, 1)
    )
