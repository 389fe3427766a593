"""RoBERTa: a BERT whose positions start after its padding id, and whose classifier does not use the pooler."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from paddle_trainers.models.families.bert import BertFamily

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedConfig


class RobertaFamily(BertFamily):
    model_type = "roberta"
    class_prefix = "Roberta"
    default_pad_id = 1
    torch_backbone_name = "roberta"

    def config_class(self) -> type[PretrainedConfig]:
        from paddle_trainers.models.encoders import RobertaConfig

        return RobertaConfig

    def first_position(self, settings: Mapping[str, Any]) -> int:
        pad_id = settings.get("pad_token_id")
        return 1 + (self.default_pad_id if pad_id is None else pad_id)

    def torch_head_layers(self, head_kind: str) -> list[str] | None:
        if head_kind in ("span", "tagging"):
            return super().torch_head_layers(head_kind)
        if head_kind == "multiple_choice":
            return None
        return ["classifier.dense", "classifier.out_proj"]


FAMILY = RobertaFamily()
