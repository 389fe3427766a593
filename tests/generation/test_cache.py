import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.generation.cache import KVCache


def test_each_row_keeps_its_own_text_as_beams_fork_and_end():
    """An entry holds its token, so a row's entries must spell its text."""
    texts = [[1, 2, 3], [4]]
    cache = KVCache(1, 1, "float32", np.array([3, 1]), max_new_tokens=5, num_beams=3)
    (layer,) = cache.layers

    def store(row, position):
        entry = cache.cursor.slots[row] * cache.cursor.capacity + position
        paddle.scatter_(layer, paddle.to_tensor([entry]), paddle.full([1, 1], texts[row][position]))

    for row, text in enumerate(texts):
        for position in range(len(text)):
            store(row, position)
    for step, rows in enumerate([[0, 0, 1], [1, 1, 1, 2, 2], [2, 0, 0, 4], [3, 3, 3]], start=1):
        cache.advance(np.array(rows))
        texts = [[*texts[parent], 10 * step + row] for row, parent in enumerate(rows)]
        for row in range(len(rows)):
            store(row, cache.cursor.positions[row])
        by_slot = layer.numpy().reshape(-1, cache.cursor.capacity)
        ends = zip(cache.cursor.slots, cache.cursor.positions, strict=True)
        assert [by_slot[slot, : last + 1].tolist() for slot, last in ends] == texts
    assert cache.prompt_of_rows.tolist() == [1, 1, 1]
