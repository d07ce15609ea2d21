import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from remotetune.recipes.data import sampling
from remotetune.recipes.data.packing import Packer, pack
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
PACKING = st.sampled_from(["tree", "concat", "none"])


@given(EXAMPLES, PACKING, st.integers(1, 40), st.booleans(), st.integers(1, 4))
def test_each_label_sees_exactly_the_tokens_before_it_in_its_own_row(
    examples, packing, micro_batch_tokens, paired, ranks
):
    seen = []
    owners = np.repeat(range(len(examples)), [len(example.sequences) for example in examples])
    packer = Packer(examples, packing, paired=paired)
    groups = list(packer.groups(micro_batch_tokens, ranks))
    assert all(len(group) == ranks for group in groups)
    assert packer.shapes(micro_batch_tokens, ranks) == [
        [(*batch.tokens.shape, len(batch.nodes)) for batch in group if batch] for group in groups
    ]
    for batch in filter(None, itertools.chain(*groups)):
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


def sizes_by_group(rows, limit, ranks):
    packer = Packer([Example.of_ids(ids) for ids in rows], "tree", paired=False)
    return [[x.tokens.size if x else 0 for x in group] for group in packer.groups(limit, ranks)]


def test_ranks_get_even_shares_of_rows_of_uneven_length():
    draw = np.random.default_rng(0)
    lengths = draw.lognormal(np.log(150), 0.8, (20, 64)).astype(int) + 2
    steps = ([draw.integers(50_000, size=length) for length in step] for step in lengths)
    groups = np.array([group for rows in steps for group in sizes_by_group(rows, 2048, 8)])
    assert groups.sum() / (8 * groups.max(1).sum()) > 0.95


def test_rows_that_share_a_document_go_to_one_rank():
    """Each rank's share is a long document and a short one, which the trie has far apart."""
    system, documents = [7] * 20, [[n] * (600 if n < 4 else 200) for n in range(8)]
    rows = [[*system, *text, *[question] * 11] for question in range(10, 14) for text in documents]
    assert sizes_by_group(rows, 2048, 4) == [[20 + 600 + 200 + 8 * 10] * 4]


def test_padded_microbatches_of_a_group_have_about_one_shape():
    rows = [Example.of_ids(range(length + 1)) for length in [100] * 4 + [10] * 40]
    groups = Packer(rows, "none", paired=False).groups(100, 4)
    assert [{x.tokens.shape for x in group} for group in groups] == [{(1, 100)}, {(10, 10)}]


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
