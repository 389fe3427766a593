"""A backbone with named heads, of which one is active."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.config.adapter_types import check_name
from paddle_trainers.data.batching.batches import as_array
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.framework import paddle
from paddle_trainers.models.config import CONVERTIBLE
from paddle_trainers.models.encoders import first_position
from paddle_trainers.models.head_spec import DEFAULT_HEAD, HeadSpec, describe_heads
from paddle_trainers.models.heads import Head
from paddle_trainers.models.tensors import assign, to_array

Tensor: TypeAlias = paddle.Tensor


class TaskModel(paddle.nn.Layer):
    """Holds a BertModel as `bert`, or a causal model's layers under their own name, such as `llama`."""

    def __init__(self, backbone: Any, lm_head: Any = None) -> None:
        super().__init__()
        self.config, self.base_model_prefix = backbone.config, backbone.base_model_prefix
        self.add_sublayer(self.base_model_prefix, backbone)
        self.lm_head, self.heads, self.active_head = lm_head, paddle.nn.LayerDict(), DEFAULT_HEAD
        self.causal = self.base_model_prefix != "bert"
        self.first_position = first_position(self.config.to_dict())
        self.base_name: str | None = None
        self.base_digest: str | None = None

    @property
    def backbone(self) -> Any:
        return getattr(self, self.base_model_prefix)

    @property
    def head(self) -> Head:
        if self.active_head not in self.heads:
            raise UserError("The model has no head. Give it one, as add_head(model, 'single_label', labels=[...]).")
        return self.heads[self.active_head]

    @property
    def labels(self) -> list[str]:
        """The name of each output of the active head."""
        return list(self.head.spec.labels)

    @property
    def implied_padding(self) -> int | None:
        """The id that is padding where there is no mask. A causal model's pad token is often text too."""
        return None if self.causal else self.config.pad_token_id

    def use_head(self, name: str) -> None:
        """Makes this the head that runs and is trained."""
        if name not in self.heads:
            known = list(self.heads.keys())
            raise UserError(f"The model has no head {name!r}.{nearest(name, known)} It has: {', '.join(known)}.")
        self.active_head = name
        self.config.task_head = describe_heads({key: head.spec for key, head in self.heads.items()}, name)

    def set_head(self, spec: HeadSpec, name: str = DEFAULT_HEAD, seed: int = 0) -> None:
        """Adds a new head, in the place of any of that name, and makes it active."""
        self.put_head(self.new_head(spec, seed), name)

    def put_head(self, head: Head, name: str) -> None:
        if check_name(name, "a head").casefold() in (key.casefold() for key in self.heads if key != name):
            raise UserError(f"A head's name differs from {name!r} only in case, which file names may not. Change it.")
        self.heads[name] = head
        self.use_head(name)

    def new_head(self, spec: HeadSpec, seed: int = 0) -> Head:
        if spec.kind == "yes_no" and self.lm_head is None:
            raise UserError("A yes_no head reads a causal language model's logits, and this model has none.")
        if self.causal and spec.pooling == "cls":
            raise UserError("A causal model's first token sees nothing of the text. Set pooling to last or mean.")
        head = Head(spec, self.config, causal=self.causal, seed=seed)
        if spec.depth > 1 and not spec.per_token and not self.causal and self.backbone.pooler.is_trained:
            for part in ("weight", "bias"):
                assign(getattr(head.layers[0], part), to_array(getattr(self.backbone.pooler.dense, part)))
        if spec.depth and self.config.dtype != "float32":
            head.to(dtype=self.config.dtype)
        head.training = self.training
        return head

    def get_input_embeddings(self) -> Any:
        return self.backbone.get_input_embeddings()

    def outputs(self, states: Tensor, lengths: np.ndarray) -> Tensor:
        """The active head's outputs, from the final states of the tokens that it `reads`."""
        x, spec = self.head(states, lengths), self.head.spec
        if spec.kind != "yes_no":
            return x.astype("float32")
        axis = 0 if self.lm_head.transpose_y else 1
        yes, no = paddle.gather(self.lm_head.weight, paddle.to_tensor(spec.tokens), axis).unbind(axis)
        return (x @ (yes - no).unsqueeze(1)).astype("float32")

    def forward(self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None) -> Any:
        """Takes rows padded on either side. Gives [rows, outputs], or for spans and tags [rows, length, outputs].

        [rows, choices, length] gives [rows, choices]. Under Parallel the result is a list, with an entry a member.
        """
        inputs, results = (input_ids, attention_mask, token_type_ids), []
        if (held := adapters_of(self)) is None or len(held.branches) < 2:
            return self.run_head(*inputs)
        for number in range(len(held.branches)):
            with held.branch(number, self):
                results.append(self.run_head(*inputs))
        return results

    def run_head(self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None) -> Tensor:
        if (ids := as_array(input_ids)).ndim == 3:
            flat = (
                x if x is None else as_array(x).reshape(-1, ids.shape[2]) for x in (ids, attention_mask, token_type_ids)
            )
            return self.run_head(*flat).reshape([len(ids), -1])
        real = ids != self.implied_padding if attention_mask is None else as_array(attention_mask).astype(bool)
        positions = (real.cumsum(axis=1) - 1).clip(0) + self.first_position
        inputs = {"input_ids": ids, "attention_mask": real, "position_ids": positions}
        if token_type_ids is not None and not self.causal:
            inputs["token_type_ids"] = as_array(token_type_ids)
        inputs = {key: paddle.to_tensor(x.astype(np.int64)) for key, x in inputs.items()}
        if (held := adapters_of(self)) is not None:
            held.real = real
        states, lengths = self.backbone(**inputs, use_cache=False, return_dict=False)[0], real.sum(axis=1)
        if self.head.spec.per_token:
            return self.outputs(states, lengths)
        tokens, wanted = np.flatnonzero(real), self.head.reads(lengths)
        index = paddle.to_tensor(tokens if wanted is None else tokens[wanted])
        return self.outputs(paddle.gather(states.flatten(0, 1), index), lengths)


def as_task_model(model: Any, *, keep_lm_head: bool = False) -> TaskModel:
    """A task model as it is, or one around a causal language model's layers."""
    if isinstance(model, TaskModel):
        return model
    if getattr(getattr(model, "config", None), "model_type", None) not in CONVERTIBLE or not hasattr(model, "lm_head"):
        raise UserError(
            f"A {type(model).__name__} cannot take a head. Pass what load_model gives for a BERT-family encoder, or "
            f"for a model of type {', '.join(CONVERTIBLE)}."
        )
    wrapped = TaskModel(getattr(model, model.base_model_prefix), model.lm_head if keep_lm_head else None)
    wrapped.base_name, wrapped.base_digest = getattr(model, "base_name", None), getattr(model, "base_digest", None)
    wrapped.training = model.training
    return wrapped


def with_heads(model: Any, specs: dict[str, HeadSpec], active: str) -> TaskModel:
    """The model with these heads and no others, all new."""
    model = as_task_model(model, keep_lm_head=any(spec.kind == "yes_no" for spec in specs.values()))
    model.heads.clear()
    for name, spec in specs.items():
        model.set_head(spec, name)
    if specs:
        model.use_head(active)
    return model


def add_head(
    model: Any,
    kind: str,
    labels: Sequence[str] = (),
    *,
    name: str = DEFAULT_HEAD,
    depth: int | None = None,
    pooling: str | None = None,
    tokens: Sequence[int] = (),
    label_names: Sequence[str] = (),
    seed: int = 0,
) -> TaskModel:
    """Returns the model with a new, active head. A causal language model comes back as another object, so use that.

    `kind` is single_label, multi_label or tagging (with `labels`), regression (also a reranker's score), yes_no (with
    the two ids in `tokens`), multiple_choice, embedding or span. `depth` and `pooling` are by default those of
    transformers' own heads. `label_names` are the fields of a row that hold this head's labels, if not the usual ones.
    """
    model = as_task_model(model, keep_lm_head=kind == "yes_no")
    options = {"labels": tuple(map(str, labels)), "depth": depth, "pooling": pooling, "tokens": tuple(tokens)}
    options["label_names"] = (label_names,) if isinstance(label_names, str) else tuple(label_names)
    model.set_head(HeadSpec.usual(model.config.to_dict(), kind, **options), name, seed)
    return model
