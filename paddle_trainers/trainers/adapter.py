"""Trainers for adapters, fusions and heads on a frozen model."""

from collections.abc import Callable
from typing import Any

from paddle_trainers.adapters.composition import Fuse, last_name, names_in, walk
from paddle_trainers.adapters.context import FusionWatch
from paddle_trainers.adapters.layers import Fusion
from paddle_trainers.adapters.manage import set_active_adapters, watch_fusion
from paddle_trainers.adapters.modules import Adapters, adapters_of
from paddle_trainers.bench.records.outputs import FUSION_FILE
from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.data.batching.loaders import MicroBatch, reseed
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.parallel import ranks
from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.storage import write_json
from paddle_trainers.trainers.llama import LlamaTrainer
from paddle_trainers.trainers.parallel_heads import ParallelHeadsTrainer
from paddle_trainers.trainers.seq2seq import Seq2SeqTrainer
from paddle_trainers.trainers.task import TaskTrainer
from paddle_trainers.trainers.two_paths import TwoPathTrainer


def _joined(own: type, job: type) -> type:
    return own if issubclass(own, job) else type(own.__name__, (own, job), {"__module__": own.__module__})


def _prepared(model: Any, adapter_names: Any) -> Adapters:
    """Checks the model, and freezes what does not run, which weight decay would otherwise shrink."""
    if adapter_names is not None:
        set_active_adapters(model, adapter_names)
    if (held := adapters_of(model)) is None:
        raise UserError("The model has no adapter. Call add_adapter(model, name), then train_adapter(model, name).")
    if held.active is None:
        raise UserError(
            f"No adapter is active. Call train_adapter(model, name) with one of: {', '.join(held)}. To only evaluate, "
            "set_active_adapters will do if the backbone is frozen."
        )
    heads = getattr(model, "heads", {})
    own = {id(parameter) for layer in (held, *heads.values()) for parameter in layer.parameters()}
    for path in (path for path, x in model.named_parameters() if id(x) not in own and not x.stop_gradient):
        raise UserError(
            f"The backbone is not frozen: {path} would be trained, and never saved. Call "
            f"train_adapter(model, {held.active!r})."
        )
    for name in set(held) - set(names_in(held.active)):
        held[name].set_trained(False)
    used = list(map(last_name, held.branches)) if held.branches[1:] else [getattr(model, "active_head", None)]
    for name, head in heads.items():
        for parameter in head.parameters():
            parameter.stop_gradient = name not in used
    return held


class AdapterTrainer(TwoPathTrainer):
    """A TaskTrainer for a model with heads, and a LlamaTrainer for a causal language model, with their arguments.

    `adapter_names` is a setup to activate. `model_init` builds the model, and builds it anew for each later `train`.
    """

    trains_adapters = True
    model: Any

    def __init__(
        self,
        model: Any = None,
        *,
        adapter_names: Any = None,
        model_init: Callable[[], Any] | None = None,
        **trainer_kwargs: Any,
    ) -> None:
        args = trainer_kwargs.get("args")
        if (model is None) == (model_init is None):
            raise UserError(f"{type(self).__name__} needs either model or model_init. Pass one of the two.")
        if mode := args and model_parallel_mode(args):
            raise UserError(f"Adapters do not run with {mode}. Use data parallelism or sharding=stage1.")
        self.adapter_names, self.model_init, self._has_trained = adapter_names, model_init, False
        self._own_optimizer = trainer_kwargs.get("optimizers", (None, None)) == (None, None)
        if model_init and not self._own_optimizer:
            raise UserError("model_init makes new weights, which the given optimizers would not train. Remove either.")
        model = self._built(getattr(args, "seed", 42)) if model_init else model
        self._setup = _prepared(model, adapter_names).active
        self.__class__ = _joined(type(self), self._job_of(model))
        super().__init__(model=model, **trainer_kwargs)

    def _built(self, seed: int) -> Any:
        assert self.model_init is not None
        reseed(seed)
        if not isinstance(model := self.model_init(), paddle.nn.Layer):
            raise UserError(f"model_init must return the model, and returned {model!r}.")
        return model

    def _job_of(self, model: Any) -> type:
        if getattr(model.config, "is_encoder_decoder", False):
            raise UserError("The model is an encoder-decoder. Use Seq2SeqAdapterTrainer.")
        if not isinstance(model, TaskModel):
            return LlamaTrainer
        return ParallelHeadsTrainer if self._held(model).branches[1:] else TaskTrainer

    def _held(self, model: Any) -> Adapters:
        held = adapters_of(model)
        if held is None or held.active != self._setup:
            raise UserError(f"This trainer was made for {self._setup!r}, which is no longer active. Make a new one.")
        return held

    def identity(self) -> dict[str, Any]:
        held = self._held(self.model)
        parts = {name: held[name].config for name in names_in(held.active)}
        return {**super().identity(), "adapters": f"{held.active!r} of {parts}"}

    def train(self, *arguments: Any, **named: Any) -> Any:
        if self.model_init and self._has_trained:
            self.model = self.model_wrapped = self.callback_handler.model = self._built(self.args.seed)
            self.optimizer = self.lr_scheduler = None
        _prepared(self.model, self.adapter_names)
        held, self._has_trained = self._held(self.model), True
        layers = (layer for name in names_in(held.active) if held[name].is_trained for layer in held[name].values())
        self._fusions = [layer for layer in layers if isinstance(layer, Fusion)]
        return super().train(*arguments, **named)

    def training_step(self, model: Any, inputs: MicroBatch) -> paddle.Tensor:
        if inputs.index == 0 and (terms := [x for layer in self._fusions if (x := layer.penalty()) is not None]):
            # Every rank adds the same gradient, which their average keeps.
            (total := paddle.add_n(terms)).backward(paddle.full_like(total, self.loss_scale()))
            self.step_extras = {"fusion_penalty": float(total)}
        return super().training_step(model, inputs)

    def before_update(self) -> None:
        super().before_update()
        for layer in (layer for layer in self._fusions if layer.config.temperature):
            layer.steps.add_(paddle.ones_like(layer.steps))

    def evaluation_loop(self, *arguments: Any, **named: Any) -> Any:
        fuses = {x.name: x for x in walk(self._held(self.model).active) if isinstance(x, Fuse)}
        if not fuses or self._held(self.model).watch:
            return super().evaluation_loop(*arguments, **named)
        with watch_fusion(self.model) as watch:
            result = super().evaluation_loop(*arguments, **named)
        whole = FusionWatch()
        for name, sites in (item for sums in ranks.gather(watch.sums) for item in sums.items()):
            for site, sums in sites.items():
                whole.add(name, site, sums[None])
        fusions = {
            name: {"members": list(map(last_name, fuses[name].members)), "sites": sites}
            for name, sites in whole.means().items()
        }
        ranks.on_first_rank(
            lambda: write_json(self.output_dir / FUSION_FILE, {"format_version": 1, "fusions": fusions})
        )
        return result


class Seq2SeqAdapterTrainer(AdapterTrainer, Seq2SeqTrainer):
    """The same for T5 and BART, with the arguments of Seq2SeqTrainer."""

    def _job_of(self, model: Any) -> type:
        return Seq2SeqTrainer
