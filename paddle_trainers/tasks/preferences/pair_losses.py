"""The loss of each pair, for each `loss_type`.

`chosen` and `rejected` are the answers' log-probabilities less the reference's, if there is one. Below, a and b stand
for them, h for a - b, and L(x) for -log sigmoid(x).
"""

from dataclasses import dataclass
from typing import TypeAlias

from paddle_trainers.config.preferences import PreferenceSettings
from paddle_trainers.framework import paddle

Tensor: TypeAlias = paddle.Tensor
F = paddle.nn.functional

_LARGEST_LOG_PROB = -1e-7  # a certain answer would have infinite odds


@dataclass(frozen=True)
class PairLoss:
    settings: PreferenceSettings
    smoothing: float = 0.0  # the share of the preferences that is taken to be wrong

    per_token = False  # whether an answer's log-probability is the mean over its tokens, and not the sum
    compares_rows = False  # whether a pair's loss depends on the other pairs of its micro-batch

    def __call__(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        raise NotImplementedError

    def details(self, chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
        """What else is logged of each pair."""
        return {}

    def _logistic(self, lead: Tensor) -> Tensor:
        return -(1 - self.smoothing) * F.log_sigmoid(lead) - self.smoothing * F.log_sigmoid(-lead)


class Sigmoid(PairLoss):
    """DPO: (1 - smoothing) L(beta h) + smoothing L(-beta h)."""

    def __call__(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return self._logistic(self.settings.beta * (chosen - rejected))


class Hinge(PairLoss):
    """SLiC: max(0, 1 - beta h)."""

    def __call__(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return F.relu(1 - self.settings.beta * (chosen - rejected))


class IPO(PairLoss):
    """(h - 1 / (2 beta))^2."""

    per_token = True

    def __call__(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return (chosen - rejected - 0.5 / self.settings.beta).square()


class SimPO(PairLoss):
    """As `Sigmoid`, on beta h - gamma."""

    per_token = True

    def __call__(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return self._logistic(self.settings.beta * (chosen - rejected) - self.settings.simpo_gamma)


class DPOPositive(PairLoss):
    """L(beta h) + lambda max(0, -a)."""

    def __call__(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return -F.log_sigmoid(self.settings.beta * (chosen - rejected)) + self.settings.dpop_lambda * F.relu(-chosen)


class PairedKTO(PairLoss):
    """The mean of sigmoid(beta (B - a)) and sigmoid(beta (b - A)). A and B are the means of a and b, or at least 0."""

    compares_rows = True

    def __call__(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        chosen_loss = F.sigmoid(self.settings.beta * (F.relu(rejected.mean()) - chosen))
        rejected_loss = F.sigmoid(self.settings.beta * (rejected - F.relu(chosen.mean())))
        return (chosen_loss + rejected_loss) / 2


class HardSPPO(PairLoss):
    """(a - 1 / (2 beta))^2 + (b + 1 / (2 beta))^2."""

    def __call__(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        goal = 0.5 / self.settings.beta
        return (chosen - goal).square() + (rejected + goal).square()


class PairedNCA(PairLoss):
    """L(beta a) + L(-beta a) / 2 + L(-beta b) / 2."""

    def __call__(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        beta = self.settings.beta
        return -F.log_sigmoid(beta * chosen) - (F.log_sigmoid(-beta * chosen) + F.log_sigmoid(-beta * rejected)) / 2


class OddsRatio(PairLoss):
    """L(log odds(a) - log odds(b)), where odds(x) = e^x / (1 - e^x)."""

    per_token = True

    def __call__(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return -F.log_sigmoid(_log_odds(chosen) - _log_odds(rejected))

    def details(self, chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
        ratio = _log_odds(chosen) - _log_odds(rejected)
        return {"log_odds_ratio": ratio, "log_odds_chosen": F.log_sigmoid(ratio)}


def _log_odds(log_prob: Tensor) -> Tensor:
    return log_prob - (-log_prob.clip(max=_LARGEST_LOG_PROB).expm1()).log()


PAIR_LOSSES: dict[str, type[PairLoss]] = {
    "sigmoid": Sigmoid,
    "hinge": Hinge,
    "ipo": IPO,
    "simpo": SimPO,
    "dpop": DPOPositive,
    "kto_pair": PairedKTO,
    "sppo_hard": HardSPPO,
    "nca_pair": PairedNCA,
    "or": OddsRatio,
    "orpo": OddsRatio,
}
