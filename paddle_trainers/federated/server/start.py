"""The server's copy of the starting model: which parameters are shared, and the MLM head for the synthetic set."""

from collections.abc import Sequence

import numpy as np

from paddle_trainers.config.federated import ASSIGN, TUNE, RunSettings
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.federated.messages import Arrays
from paddle_trainers.federated.model import PARTS, ATCModel
from paddle_trainers.federated.server.aggregation import weighted_sum
from paddle_trainers.framework import paddle
from paddle_trainers.models.head_spec import HeadSpec

_OWN = ("classifier.layers.0.weight", "classifier.layers.0.bias")


class Start:
    def __init__(self, run: RunSettings) -> None:
        self.run = run
        self.model = ATCModel(
            run.model_name_or_path, HeadSpec("span", 1, "cls"), layers=run.encoder_layers, seed=run.seed
        )
        self._check_private()

    def _check_private(self) -> None:
        """A mistyped name would send what was meant to stay."""
        run, names = self.run, list(self.model.arrays())
        stages = {"assign_private": ASSIGN, "private": TUNE} if run.method == "atc" else {"private": TUNE}
        for key, stage in stages.items():
            for part in run.private_in(stage):
                if not any(part in name for name in names):
                    known = ["encoder.embeddings", "encoder.encoder.layers", "encoder.pooler", "classifier", *PARTS]
                    raise UserError(
                        f"{key} has {part!r}, which is in no parameter's name.{nearest(part, known)} The names begin "
                        f"with {', '.join(known)}."
                    )
            if not all(run.is_private(stage, name) for name in _OWN):
                raise UserError(f"Each client's classifier has its own labels. Add classifier to {key}.")
            if run.method != "isolated" and not self.shared(stage):
                raise UserError(f"{key} leaves no parameter to share. Shorten it, or set method to isolated.")
        for name in names if run.method == "atc" and run.rounds else ():
            if run.is_private(ASSIGN, name) and name.startswith("mlm_head"):
                raise UserError(f"The server makes the synthetic set with {name}. Take it out of assign_private.")
            if run.is_private(ASSIGN, name) and not run.is_private(TUNE, name):
                raise UserError(f"assign_private keeps {name} on the client, and private does not. Add it to private.")

    def shared(self, stage: str) -> Arrays:
        """The starting values of what a stage shares."""
        parts = ("encoder", *self.run.parts(stage))
        arrays = self.model.arrays().items()
        return {name: x.copy() for name, x in arrays if name.startswith(parts) and not self.run.is_private(stage, name)}

    @paddle.no_grad()
    def likeliest_tokens(self, states: np.ndarray, models: Sequence[Arrays]) -> np.ndarray:
        """The argmax, at each position, of the mean of these models' MLM heads."""
        heads = [{name: x for name, x in model.items() if name.startswith("mlm_head.")} for model in models]
        self.model.take(weighted_sum(heads, [1 / len(heads)] * len(heads)))
        return np.stack([self.model.mlm_head(paddle.to_tensor(row)).numpy().argmax(axis=1) for row in states])
