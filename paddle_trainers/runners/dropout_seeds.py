"""A pass draws all its dropout seeds before it starts, so that a block that is recomputed repeats its masks."""

from typing import NamedTuple

import numpy as np

from paddle_trainers.models.block import SeedOrder, StackSpec

_SEED_LIMIT = 2**31


class BlockSeeds(NamedTuple):
    attention_weights: int = 0
    attention_output: int = 0
    cross_weights: int = 0
    cross_output: int = 0
    mlp_activation: int = 0
    mlp_output: int = 0


class PassSeeds(NamedTuple):
    blocks: list[BlockSeeds]
    embedding: int = 0
    final: int = 0


class SeedSource:
    """Draws from NumPy's global generator, in the stack's `seed_order`."""

    def __init__(self, spec: StackSpec) -> None:
        self.spec = spec
        # This one comes before the adapters draw theirs.
        self._embedding = int(np.random.randint(_SEED_LIMIT)) if spec.seed_order is SeedOrder.EMBEDDING_FIRST else 0

    def draw(self) -> PassSeeds:
        blocks = self.spec.blocks
        if self.spec.seed_order is SeedOrder.NONE:
            return PassSeeds([BlockSeeds()] * len(blocks))

        if self.spec.seed_order is SeedOrder.EMBEDDING_FIRST:
            rows = np.random.randint(_SEED_LIMIT, size=(len(blocks), 3)).tolist()
            seeds = [BlockSeeds(weights, output, mlp_output=mlp_output) for weights, output, mlp_output in rows]
            return PassSeeds(seeds, self._embedding)

        *rows, last_row = np.random.randint(_SEED_LIMIT, size=(len(blocks) + 1, 6)).tolist()
        if blocks[0].cross_attention:
            seeds = [BlockSeeds(*row) for row in rows]
        else:
            seeds = [BlockSeeds(row[0], row[1], mlp_activation=row[2], mlp_output=row[3]) for row in rows]
        return PassSeeds(seeds, embedding=last_row[0], final=last_row[1])
