"""XLM-RoBERTa, which differs from RoBERTa only in its names and its vocabulary."""

from __future__ import annotations

from typing import TYPE_CHECKING

from paddle_trainers.models.families.roberta import RobertaFamily

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedConfig


class XlmRobertaFamily(RobertaFamily):
    model_type = "xlm-roberta"
    class_prefix = "XLMRoberta"

    def config_class(self) -> type[PretrainedConfig]:
        from paddle_trainers.models.encoders import XlmRobertaConfig

        return XlmRobertaConfig


FAMILY = XlmRobertaFamily()
