import numpy as np
import pytest

from paddle_trainers.data.batching.batches import ROW_ENDS, Collator, check_ids, check_length, dense_mask
from paddle_trainers.data.batching.unpadded import NotPackable, unpad
from paddle_trainers.errors import UserError


def random_item(random):
    """Some rows, and the item that joins them."""
    lengths = random.randint(1, 9, random.randint(1, 4))
    tokens = {key: random.randint(50, size=lengths.sum()) for key in ("input_ids", "labels")}
    positions = np.concatenate([np.arange(length) for length in lengths])
    return lengths, {**tokens, "position_ids": positions, ROW_ENDS: np.repeat(lengths.cumsum(), lengths)}


def test_unpadding_recovers_the_rows_from_every_kind_of_mask():
    random = np.random.RandomState(0)
    for _ in range(100):
        lengths, items = zip(*(random_item(random) for _ in range(random.randint(1, 5))), strict=True)
        batch = Collator(0, multiple=random.randint(1, 9))(items)
        dense = dense_mask(batch[ROW_ENDS]) & batch["attention_mask"].astype(bool)[:, None, None]
        masks = [dense, dense[:, 0].astype("int64"), np.where(dense, 0, -1e9)]
        for variant in [batch, *({**batch, ROW_ENDS: None, "attention_mask": mask} for mask in masks)]:
            rows = unpad(variant)
            assert rows.lengths.tolist() == np.concatenate(lengths).tolist()
            for found, key in [(rows.ids, "input_ids"), (rows.labels, "labels"), (rows.positions, "position_ids")]:
                assert found.tolist() == np.concatenate([item[key] for item in items]).tolist()
        limit = random.randint(1, 30)
        groups = list(rows.groups(limit))
        assert np.concatenate([group.ids for group in groups]).tolist() == rows.ids.tolist()
        assert all(len(g.ids) == g.lengths.sum() and (len(g.ids) <= limit or len(g.lengths) == 1) for g in groups)


def test_the_collator_pads_to_a_length_and_a_multiple():
    rows = [{"input_ids": [5, 6, 7], "labels": [6, 7, 8]}]
    assert Collator(9, multiple=4)(rows)["input_ids"].tolist() == [[5, 6, 7, 9]]
    assert Collator(9, length=5)(rows)["labels"].tolist() == [[6, 7, 8, -100, -100]]


@pytest.mark.parametrize(
    "extra", [{"loss_mask": [[1, 1]]}, {"attention_mask": [[1, 0]]}, {"attention_mask": np.ones((1, 2, 2))}]
)
def test_a_batch_that_means_more_is_not_unpadded(extra):
    with pytest.raises(NotPackable):
        unpad({"input_ids": [[1, 2]], "labels": [[2, 3]], **extra})


def test_ids_must_be_inside_the_table():
    check_ids("input_ids", np.array([0, 9]), 10)
    check_ids("input_ids", np.array([], int), 10)
    check_ids("input_ids", np.array([99]), None)
    for ids in ([0, 10], [-1, 3]):
        with pytest.raises(UserError, match=f"labels holds ids from {ids[0]} to {ids[1]}, and the model has 10 tokens"):
            check_ids("labels", np.array(ids), 10)


def test_a_row_must_fit_the_models_positions():
    check_length(512, 512)
    check_length(9999, None)
    with pytest.raises(UserError, match="513 positions, and the model has 512"):
        check_length(513, 512)
