import numpy as np

from paddle_trainers.data.batching.plan import Plan


def test_any_split_of_a_global_batch_takes_the_same_rows_once_each():
    random = np.random.RandomState(0)
    for _ in range(200):
        rows, seed = random.randint(1, 60), random.randint(1000)
        size, accumulation, ranks = random.randint(1, 5, 3).tolist()
        whole = list(Plan(size * accumulation * ranks, seed=seed).epoch(rows, 3))
        assert sorted(sum(whole, [])) == list(range(rows))
        plans = [Plan(size, accumulation, ranks, rank, seed) for rank in range(ranks)]
        dealt = [[plan.deal(step) for step in plan.epoch(rows, 3)] for plan in plans]
        for step, shares in zip(whole, zip(*dealt, strict=True), strict=True):
            assert all(len(share) == accumulation and max(map(len, share)) <= size for share in shares)
            assert sorted(row for share in shares for batch in share for row in batch) == sorted(step)
        assert list(plans[0].epoch(rows, 3, 1)) == whole[1:]


def test_drop_last_leaves_out_only_the_short_step():
    assert list(Plan(2, 2, drop_last=True).epoch(11, 0)) == list(Plan(2, 2).epoch(11, 0))[:2]
