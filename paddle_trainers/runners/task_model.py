"""A backbone with named heads, of which one is active."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.config.adapter_types import check_name
from paddle_trainers.data.batching.batches import as_array
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.projection import ProjectionLayer, compute_dtype
from paddle_trainers.models.decoder.layers import LMHead
from paddle_trainers.models.families import family_of_model, model_types
from paddle_trainers.models.family import ModelKind
from paddle_trainers.models.head_spec import DEFAULT_HEAD, HeadSpec, describe_heads
from paddle_trainers.models.heads import Head
from paddle_trainers.models.tensors import assign, to_array

Tensor: TypeAlias = paddle.Tensor
TokenField: TypeAlias = Tensor | np.ndarray | list


class TaskModel(paddle.nn.Layer):
    """Holds an encoder or a causal language model's layers, under the name that their own model gives them.

    `lm_head` is the causal language model's, which only a yes_no head needs.
    """

    def __init__(self, backbone: paddle.nn.Layer, lm_head: paddle.nn.Layer | None = None) -> None:
        super().__init__()
        family = family_of_model(backbone)
        self.config = backbone.config
        self.base_model_prefix = backbone.base_model_prefix
        self.add_sublayer(self.base_model_prefix, backbone)
        self.lm_head = lm_head
        self.heads = paddle.nn.LayerDict()
        self.active_head = DEFAULT_HEAD
        self.causal = not family.is_encoder
        self.first_position = family.first_position(self.config.to_dict())
        self.base_name: str | None = None
        self.base_revision: str | None = None
        self.base_digest: str | None = None

    @property
    def backbone(self) -> paddle.nn.Layer:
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

    def get_input_embeddings(self) -> paddle.nn.Embedding:
        return self.backbone.get_input_embeddings()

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
        """The same with a head that is already made."""
        check_name(name, "a head")
        if any(other != name and other.casefold() == name.casefold() for other in self.heads):
            raise UserError(f"A head's name differs from {name!r} only in case, which file names may not. Change it.")
        self.heads[name] = head
        self.use_head(name)

    def new_head(self, spec: HeadSpec, seed: int = 0) -> Head:
        """A head for this model, not yet added to it. Its first layer starts from an encoder's trained pooler."""
        if spec.kind == "yes_no" and self.lm_head is None:
            raise UserError("A yes_no head reads a causal language model's logits, and this model has none.")
        if self.causal and spec.pooling == "cls":
            raise UserError("A causal model's first token sees nothing of the text. Set pooling to last or mean.")
        head = Head(spec, self.config, causal=self.causal, seed=seed)
        if spec.depth > 1 and not spec.per_token and not self.causal and self.backbone.pooler.is_trained:
            pooler = self.backbone.pooler.dense
            assign(head.layers[0].weight, to_array(pooler.weight))
            assign(head.layers[0].bias, to_array(pooler.bias))
        if spec.depth and self.config.dtype != "float32":
            head.to(dtype=self.config.dtype)
        head.training = self.training
        return head

    def forward(
        self,
        input_ids: TokenField,
        attention_mask: TokenField | None = None,
        token_type_ids: TokenField | None = None,
    ) -> Tensor | list[Tensor]:
        """Takes rows padded on either side. Gives [rows, outputs], or for spans and tags [rows, length, outputs].

        [rows, choices, length] gives [rows, choices]. Under Parallel the result is a list, with an entry a member.
        """
        adapters = adapters_of(self)
        if adapters is None or len(adapters.branches) < 2:
            return self.run_head(input_ids, attention_mask, token_type_ids)
        results = []
        for number in range(len(adapters.branches)):
            with adapters.branch(number, self):
                results.append(self.run_head(input_ids, attention_mask, token_type_ids))
        return results

    def run_head(
        self,
        input_ids: TokenField,
        attention_mask: TokenField | None = None,
        token_type_ids: TokenField | None = None,
    ) -> Tensor:
        """`forward` with the active head alone."""
        ids = as_array(input_ids)
        real = ids != self.implied_padding if attention_mask is None else as_array(attention_mask).astype(bool)
        token_types = None if token_type_ids is None or self.causal else as_array(token_type_ids)
        if ids.ndim == 3:
            rows, _, length = ids.shape
            flat_types = None if token_types is None else token_types.reshape(-1, length)
            return self.run_head(ids.reshape(-1, length), real.reshape(-1, length), flat_types).reshape([rows, -1])

        states = self._backbone_states(ids, real, token_types)
        lengths = real.sum(axis=1)
        if self.head.spec.per_token:
            return self.outputs(states, lengths)
        tokens = np.flatnonzero(real)
        wanted = self.head.reads(lengths)
        index = paddle.to_tensor(tokens if wanted is None else tokens[wanted])
        return self.outputs(paddle.gather(states.flatten(0, 1), index), lengths)

    def _backbone_states(self, ids: np.ndarray, real: np.ndarray, token_types: np.ndarray | None) -> Tensor:
        positions = (real.cumsum(axis=1) - 1).clip(0) + self.first_position
        arrays = {"input_ids": ids, "attention_mask": real, "position_ids": positions}
        if token_types is not None:
            arrays["token_type_ids"] = token_types
        inputs = {key: paddle.to_tensor(array.astype(np.int64)) for key, array in arrays.items()}
        adapters = adapters_of(self)
        if adapters is not None:
            adapters.token_mask = real
        return self.backbone(**inputs, use_cache=False, return_dict=False)[0]

    def outputs(self, states: Tensor, lengths: np.ndarray) -> Tensor:
        """The active head's outputs, from the final states of the tokens that it `reads`."""
        x = self.head(states, lengths)
        if self.head.spec.kind != "yes_no":
            return x.astype("float32")
        assert self.lm_head is not None, "new_head refuses a yes_no head without one"
        if isinstance(self.lm_head, ProjectionLayer):  # whose weight alone does not give its logits
            logits = paddle.gather(self.lm_head(x), paddle.to_tensor(self.head.spec.tokens), 1).astype("float32")
            return logits[:, :1] - logits[:, 1:]
        vocabulary_axis = 0 if getattr(self.lm_head, "transpose_y", False) else 1  # not every family's head has it
        tokens = paddle.to_tensor(self.head.spec.tokens)
        weight = self.lm_head.weight
        yes, no = paddle.gather(weight, tokens, vocabulary_axis).astype(compute_dtype(weight)).unbind(vocabulary_axis)
        if isinstance(self.lm_head, LMHead):  # which may scale and cap its logits
            logits = self.lm_head.finish(x @ paddle.stack([yes, no], axis=1)).astype("float32")
            return logits[:, :1] - logits[:, 1:]
        return (x @ (yes - no).unsqueeze(1)).astype("float32")


def as_task_model(model: paddle.nn.Layer, *, keep_lm_head: bool = False) -> TaskModel:
    """A task model as it is, or one around a causal language model's layers."""
    if isinstance(model, TaskModel):
        return model
    family = family_of_model(model)
    if not (family.is_decoder and family.takes_heads and hasattr(model, "lm_head")):
        raise UserError(
            f"A {type(model).__name__} cannot take a head. Pass what load_model gives for an encoder, or "
            f"for a model of type {', '.join(model_types(ModelKind.DECODER))}."
        )
    task_model = TaskModel(getattr(model, model.base_model_prefix), model.lm_head if keep_lm_head else None)
    task_model.base_name = getattr(model, "base_name", None)
    task_model.base_revision = getattr(model, "base_revision", None)
    task_model.base_digest = getattr(model, "base_digest", None)
    task_model.training = model.training
    return task_model


def with_heads(model: paddle.nn.Layer, specs: Mapping[str, HeadSpec], active: str) -> TaskModel:
    """The model with these heads and no others, all new."""
    task_model = as_task_model(model, keep_lm_head=any(spec.kind == "yes_no" for spec in specs.values()))
    task_model.heads.clear()
    for name, spec in specs.items():
        task_model.set_head(spec, name)
    if specs:
        task_model.use_head(active)
    return task_model


def add_head(
    model: paddle.nn.Layer,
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
    task_model = as_task_model(model, keep_lm_head=kind == "yes_no")
    spec = HeadSpec.usual(
        task_model.config.to_dict(),
        kind,
        labels=tuple(str(label) for label in labels),
        depth=depth,
        pooling=pooling,
        tokens=tuple(tokens),
        label_names=(label_names,) if isinstance(label_names, str) else tuple(label_names),
    )
    task_model.set_head(spec, name, seed)
    return task_model
