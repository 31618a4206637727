"""Rows as a prefix tree, and how those are shared out."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rljob.training.prefix_tree import SHARED_TOKEN_COST, PrefixTree, micro_batches_by_prefix

# Of so few tokens that many begin alike. 256 differs from 0 only in its second byte.
ROWS = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=12).map(np.int32), max_size=30)


def groups(count, size, prompt, reply):
    rng = np.random.default_rng(0)
    prompts = [np.r_[7, 8, 9, rng.integers(1000, size=prompt - 3)] for _ in range(count)]
    return [
        np.int32([*prompt_ids, member, *rng.integers(1000, size=reply - 1)])
        for member in range(size)
        for prompt_ids in prompts
    ]


def computed(rows, passes):
    return [[sum(PrefixTree.of([rows[index] for index in own]).added) for own in shares if own] for shares in passes]


@given(ROWS.filter(len), st.booleans())
def test_each_rows_path_spells_it_and_ends_in_what_it_adds(rows, share):
    tree, size = PrefixTree.of(rows, share), 0
    for row, path, added in zip(rows, tree.paths, tree.added, strict=True):
        assert tree.tokens_T[path].tolist() == row.tolist()
        assert tree.positions_T[path].tolist() == list(range(len(row)))
        assert added > 0 and path[-added:].tolist() == list(range(size, size := size + added))
        assert share or added == len(row)
    assert size == len(tree.tokens_T)


@given(ROWS, st.integers(1, 4), st.integers(1, 60), st.integers(1, 30))
def test_every_row_is_in_one_pass_and_no_pass_outgrows_its_memory(rows, ranks, budget, room):
    passes = micro_batches_by_prefix(rows, ranks, budget, room)
    assert sorted(row for shares in passes for own in shares for row in own) == list(range(len(rows)))
    assert all(len(shares) == ranks and any(shares) for shares in passes)
    for own in (own for shares in passes for own in shares if len(own) > 1):
        added = sum(PrefixTree.of([rows[index] for index in own]).added)
        assert added + SHARED_TOKEN_COST * (sum(len(rows[index]) for index in own) - added) <= max(budget, room)


def test_a_groups_prompt_is_computed_once_however_its_rows_arrive():
    rows = groups(16, 8, prompt=2048, reply=32)
    loads = computed(rows, micro_batches_by_prefix(rows, 4, 8192, 4096))
    assert sum(map(sum, loads)) <= 16 * (2048 + 8 * 32)
    assert all(len(shares) == 4 and max(shares) == min(shares) for shares in loads)


def test_a_prompt_longer_than_the_budget_is_shared_where_the_longest_row_would_fit():
    rows = groups(1, 8, prompt=2048, reply=32)
    assert computed(rows, micro_batches_by_prefix(rows, 1, 1024, 4096)) == [[2048 + 8 * 32]]


def test_one_group_is_split_so_that_no_rank_is_idle():
    rows = groups(1, 8, prompt=100, reply=500)
    assert computed(rows, micro_batches_by_prefix(rows, 4, 8192, 4096)) == [[100 + 2 * 500] * 4]
