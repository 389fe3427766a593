import numpy as np

from paddle_trainers.data.batching.groups import split_by_tokens


def test_groups_hold_every_row_once_and_stay_within_the_limit():
    random = np.random.RandomState(0)
    for _ in range(500):
        tokens = random.randint(0, 40, random.randint(0, 20))
        limit = random.randint(1, 120)
        groups = [np.arange(len(tokens))[rows] for rows in split_by_tokens(tokens, limit)]
        assert [row for group in groups for row in group] == list(range(len(tokens)))
        assert all(len(group) == 1 or tokens[group].sum() <= limit for group in groups)


def test_groups_are_about_equal():
    assert split_by_tokens(np.full(12, 10), 100) == [slice(0, 6), slice(6, 12)]


def test_without_a_limit_the_rows_are_one_group():
    assert split_by_tokens(np.array([500, 700]), None) == [slice(0, 2)]
    assert split_by_tokens(np.array([], int), None) == []
