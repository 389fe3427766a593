"""The server's copy of the starting model: which parameters are shared, and the MLM head for the synthetic set."""

from collections.abc import Sequence

import numpy as np

from paddle_trainers.config.federated import ASSIGN, CLASSIFIER_PARAMETERS, TUNE, RunSettings
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.federated.messages import Arrays
from paddle_trainers.federated.model import PARTS, ATCModel
from paddle_trainers.federated.server.aggregation import weighted_sum
from paddle_trainers.framework import paddle
from paddle_trainers.models.head_spec import HeadSpec
from paddle_trainers.models.heads import Head
from paddle_trainers.models.tensors import to_array

_NAME_PREFIXES = ("encoder.embeddings", "encoder.encoder.layers", "encoder.pooler", "classifier", *PARTS)


class StartingModel:
    """Has every part that a client can have, and checks the lists of private parameters against their names."""

    def __init__(self, run: RunSettings) -> None:
        self.run = run
        any_head = HeadSpec("span", depth=1, pooling="cls")
        self.model = ATCModel(
            run.model_name_or_path,
            any_head,
            layers=run.encoder_layers,
            seed=run.seed,
            copy_cross_attention=run.copy_cross_attention,
        )
        self.digest = self.model.base_digest
        self.width: int = self.model.config.hidden_size
        self.positions: int = self.model.config.max_position_embeddings
        if run.method == "atc":
            self._check_private_list("assign_private", ASSIGN)
        self._check_private_list("private", TUNE)
        if run.method == "atc" and run.rounds:
            self._check_hand_over()

    @property
    def description(self) -> str:
        """Tells these starting weights from others, in a resumed run, an earlier Assign stage and a baseline."""
        return f"{self.digest} with copy_cross_attention" if self.run.copy_cross_attention else self.digest

    def _check_private_list(self, key: str, stage: str) -> None:
        """A mistyped name would send what was meant to stay."""
        names = list(self.model.views())
        for text in self.run.private_in(stage):
            if not any(text in name for name in names):
                raise UserError(
                    f"{key} has {text!r}, which is in no parameter's name.{nearest(text, _NAME_PREFIXES)} The names "
                    f"begin with {', '.join(_NAME_PREFIXES)}."
                )
        if not self.run.shares_heads and not all(self.run.is_private(stage, name) for name in CLASSIFIER_PARAMETERS):
            raise UserError(
                f"Each client's classifier has its own labels. Add classifier to {key}, or use method=fedavg with "
                "share_heads."
            )
        if self.run.method != "isolated" and not self.shared(stage, "classification"):
            raise UserError(f"{key} leaves no parameter to share. Shorten it, or set method to isolated.")

    def _check_hand_over(self) -> None:
        """Contrast cannot use on the server what Assign has kept from it."""
        for name in self.model.views():
            if not self.run.is_private(ASSIGN, name):
                continue
            if name.startswith("mlm_head"):
                raise UserError(f"The server makes the synthetic set with {name}. Take it out of assign_private.")
            if not self.run.is_private(TUNE, name):
                raise UserError(f"assign_private keeps {name} on the client, and private does not. Add it to private.")

    def shared(self, stage: str, task: str, outputs: int | None = None) -> Arrays:
        """The starting values of what a client shares in a stage. `outputs` are those of a shared classifier."""
        parts = ("encoder", *self.run.parts(stage, task))
        arrays = {name: array for name, array in self.model.views().items() if name.startswith(parts)}
        if outputs:
            arrays |= self._classifier(outputs)
        return {name: array.copy() for name, array in arrays.items() if not self.run.is_private(stage, name)}

    def _classifier(self, outputs: int) -> Arrays:
        """As each client starts its own. The server does not know the labels' names."""
        spec = HeadSpec("single_label", depth=1, pooling="cls", labels=tuple(map(str, range(outputs))))
        head = Head(spec, self.model.config, causal=False, seed=self.run.seed)
        return {name: to_array(parameter) for name, parameter in head.named_parameters("classifier")}

    @paddle.no_grad()
    def likeliest_tokens(self, states: np.ndarray, models: Sequence[Arrays]) -> np.ndarray:
        """The argmax, at each position, of the mean of these models' MLM heads."""
        heads = [{name: array for name, array in model.items() if name.startswith("mlm_head.")} for model in models]
        equal_weights = [1 / len(heads)] * len(heads)
        self.model.load_arrays(weighted_sum(heads, equal_weights))
        tokens = []
        for row in states:
            logits = self.model.mlm_head(paddle.to_tensor(row))
            tokens.append(logits.numpy().argmax(axis=1))
        return np.stack(tokens)
