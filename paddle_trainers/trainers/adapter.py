"""Trainers for adapters, fusions and heads on a frozen model."""

from collections.abc import Callable, Sequence

from typing_extensions import Unpack

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer.trainer_utils import EvalLoopOutput, TrainOutput
from paddlenlp.transformers import PretrainedConfig

from paddle_trainers.adapters.composition import Fuse, Setup, last_name, names_in, walk
from paddle_trainers.adapters.context import FusionWatch
from paddle_trainers.adapters.layers import Fusion
from paddle_trainers.adapters.manage import set_active_adapters, watch_fusion
from paddle_trainers.adapters.modules import Adapters, adapters_of
from paddle_trainers.checkpoint.adapters.identity import adapters_identity
from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.data.batching.loaders import EvaluationBatches, MicroBatch, reseed
from paddle_trainers.errors import UserError
from paddle_trainers.models.families import family_of_model
from paddle_trainers.parallel import ranks
from paddle_trainers.run_files import FUSION_FILE
from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.storage import write_json
from paddle_trainers.tasks.base import Task, TaskContext
from paddle_trainers.tasks.causal_lm import CausalLMTask
from paddle_trainers.tasks.labelled import LabelledTask
from paddle_trainers.tasks.parallel_heads import ParallelHeadsTask
from paddle_trainers.trainers.base import BaseTrainer, Resume
from paddle_trainers.trainers.evaluation import EvaluationRequest
from paddle_trainers.trainers.llama import LlamaTrainer
from paddle_trainers.trainers.seq2seq import Seq2SeqTrainer
from paddle_trainers.trainers.signature import KwargsAfterModel, shows_trainer_kwargs
from paddle_trainers.trainers.task import TaskTrainer

ModelInit = Callable[[], paddle.nn.Layer]


class AdapterTrainer(BaseTrainer):
    """A TaskTrainer for a model with heads, and a LlamaTrainer for a causal language model, with their arguments.

    `adapter_names` is a setup to activate. `model_init` builds the model, and builds it anew for each later `train`.
    """

    task_type: type[Task] = CausalLMTask  # for a model without heads
    trains_adapters = True
    objective = TaskTrainer.objective

    @shows_trainer_kwargs
    def __init__(
        self,
        model: paddle.nn.Layer | None = None,
        *,
        adapter_names: Setup | Sequence[Setup] | None = None,
        model_init: ModelInit | None = None,
        do_generation: bool = False,
        **trainer_kwargs: Unpack[KwargsAfterModel],
    ) -> None:
        model = self._take_model(model, adapter_names, model_init, trainer_kwargs)
        super().__init__(model=model, **trainer_kwargs)
        self.do_generation = do_generation or self._inputs.keys_ask_for_generation()

    def _take_model(
        self,
        model: paddle.nn.Layer | None,
        adapter_names: Setup | Sequence[Setup] | None,
        model_init: ModelInit | None,
        trainer_kwargs: KwargsAfterModel,
    ) -> paddle.nn.Layer:
        args = trainer_kwargs.get("args")
        if (model is None) == (model_init is None):
            raise UserError(f"{type(self).__name__} needs either model or model_init. Pass one of the two.")
        if args and model_parallel_mode(args):
            raise UserError(
                f"Adapters do not run with {model_parallel_mode(args)}. Use data parallelism or sharding=stage2."
            )
        if model_init and trainer_kwargs.get("optimizers", (None, None)) != (None, None):
            raise UserError("model_init makes new weights, which the given optimizers would not train. Remove either.")
        self.adapter_names = adapter_names
        self.model_init = model_init
        self._has_trained = False
        self._trained_fusions: list[Fusion] = []
        if model_init:
            model = _build(model_init, getattr(args, "seed", 42))
        self._setup = _prepare_for_training(model, adapter_names).active
        return model

    def make_task(self, context: TaskContext) -> Task:
        if family_of_model(self.model).is_encoder_decoder:
            raise UserError("The model is an encoder-decoder. Use Seq2SeqAdapterTrainer.")
        if not isinstance(self.model, TaskModel):
            self.acts_as = LlamaTrainer
            return self.task_type(context)
        self.acts_as = TaskTrainer
        return ParallelHeadsTask(context) if len(self._adapters().branches) > 1 else LabelledTask(context)

    def _adapters(self) -> Adapters:
        adapters = adapters_of(self.model)
        if adapters is None or adapters.active != self._setup:
            raise UserError(f"This trainer was made for {self._setup!r}, which is no longer active. Make a new one.")
        return adapters

    def identity(self) -> dict[str, object]:
        return {**super().identity(), "adapters": adapters_identity(self._adapters())}

    def train(
        self, resume_from_checkpoint: Resume = None, ignore_keys_for_eval: list[str] | None = None
    ) -> TrainOutput:
        if self.model_init and self._has_trained:
            self.model = _build(self.model_init, self.args.seed)
            self.model_wrapped = self.model
            self.callback_handler.model = self.model
            self.optimizer = None
            self.lr_scheduler = None
        _prepare_for_training(self.model, self.adapter_names)
        adapters = self._adapters()
        self._has_trained = True
        trained = [adapters[name] for name in names_in(adapters.active) if adapters[name].is_trained]
        self._trained_fusions = [layer for module in trained for layer in module.values() if isinstance(layer, Fusion)]
        return super().train(resume_from_checkpoint, ignore_keys_for_eval)

    def training_step(self, model: paddle.nn.Layer, inputs: MicroBatch) -> paddle.Tensor:
        if inputs.index == 0:
            self._add_fusion_penalty()
        return super().training_step(model, inputs)

    def _add_fusion_penalty(self) -> None:
        """Once a step. Every rank adds the same gradient, which their average keeps."""
        penalties = [fusion.penalty() for fusion in self._trained_fusions]
        terms = [penalty for penalty in penalties if penalty is not None]
        if terms:
            total = paddle.add_n(terms)
            total.backward(paddle.full_like(total, self.loss_scale()))
            self.step_extras = {"fusion_penalty": total.detach()}

    def before_update(self) -> None:
        super().before_update()
        for fusion in self._trained_fusions:
            if fusion.config.temperature:
                fusion.steps.add_(paddle.ones_like(fusion.steps))

    def evaluate_task(self, task: Task, batches: EvaluationBatches, request: EvaluationRequest) -> EvalLoopOutput:
        """Also writes the mean attention of each fusion that runs."""
        adapters = self._adapters()
        fuses = [setup for setup in walk(adapters.active) if isinstance(setup, Fuse)]
        if not fuses or adapters.watch:
            return self._evaluate_heads(task, batches, request)
        with watch_fusion(self.model) as watch:
            output = self._evaluate_heads(task, batches, request)
        record = {"format_version": 1, "fusions": _mean_attention(fuses, watch)}
        ranks.on_first_rank(lambda: write_json(self.outputs_folder / FUSION_FILE, record))
        return output

    def _evaluate_heads(self, task: Task, batches: EvaluationBatches, request: EvaluationRequest) -> EvalLoopOutput:
        """Under Parallel each head's scores bear its name, and predictions and labels have an entry a head."""
        if not isinstance(task, ParallelHeadsTask):
            return super().evaluate_task(task, batches, request)
        outputs = []
        losses = []
        for name, member in task.each_member():
            prefix = f"{request.prefix}_{name}"
            self.task = member  # for prediction_step
            try:
                output = super().evaluate_task(member, batches, request._replace(prefix=prefix))
            finally:
                self.task = task
            outputs.append(output)
            if f"{prefix}_loss" in output.metrics:
                losses.append(output.metrics[f"{prefix}_loss"])
        metrics = {name: value for output in outputs for name, value in output.metrics.items()}
        if losses:
            metrics[f"{request.prefix}_loss"] = sum(losses)
        predictions = tuple(output.predictions for output in outputs)
        labels = tuple(output.label_ids for output in outputs)
        return EvalLoopOutput(predictions, labels, metrics, outputs[0].num_samples)


class Seq2SeqAdapterTrainer(AdapterTrainer, Seq2SeqTrainer):
    """The same for T5 and BART, with the arguments of Seq2SeqTrainer."""

    @shows_trainer_kwargs
    def __init__(
        self,
        model: paddle.nn.Layer | None = None,
        *,
        adapter_names: Setup | Sequence[Setup] | None = None,
        model_init: ModelInit | None = None,
        config: PretrainedConfig | None = None,
        data_args: object = None,
        **trainer_kwargs: Unpack[KwargsAfterModel],
    ) -> None:
        model = self._take_model(model, adapter_names, model_init, trainer_kwargs)
        super(AdapterTrainer, self).__init__(config, data_args, model=model, **trainer_kwargs)

    def make_task(self, context: TaskContext) -> Task:
        return Seq2SeqTrainer.make_task(self, context)


def _build(model_init: ModelInit, seed: int) -> paddle.nn.Layer:
    reseed(seed)
    model = model_init()
    if not isinstance(model, paddle.nn.Layer):
        raise UserError(f"model_init must return the model, and returned {model!r}.")
    return model


def _prepare_for_training(model: paddle.nn.Layer, adapter_names: Setup | Sequence[Setup] | None) -> Adapters:
    """Checks the model, and freezes what does not run, which weight decay would otherwise shrink."""
    if adapter_names is not None:
        set_active_adapters(model, adapter_names)
    adapters = adapters_of(model)
    if adapters is None:
        raise UserError("The model has no adapter. Call add_adapter(model, name), then train_adapter(model, name).")
    if adapters.active is None:
        raise UserError(
            f"No adapter is active. Call train_adapter(model, name) with one of: {', '.join(adapters)}. To only "
            "evaluate, set_active_adapters will do if the backbone is frozen."
        )
    heads = getattr(model, "heads", {})
    saved = {id(parameter) for layer in (adapters, *heads.values()) for parameter in layer.parameters()}
    for path, parameter in model.named_parameters():
        if id(parameter) not in saved and not parameter.stop_gradient:
            raise UserError(
                f"The backbone is not frozen: {path} would be trained, and never saved. Call "
                f"train_adapter(model, {adapters.active!r})."
            )
    for name in set(adapters) - set(names_in(adapters.active)):
        adapters[name].set_trained(False)
    running_heads = [getattr(model, "active_head", None)]
    if len(adapters.branches) > 1:
        running_heads = [last_name(branch) for branch in adapters.branches]
    for name, head in heads.items():
        for parameter in head.parameters():
            parameter.stop_gradient = name not in running_heads
    return adapters


def _mean_attention(fuses: Sequence[Fuse], watch: FusionWatch) -> dict[str, object]:
    """Each fusion's members, and their mean weight at each site, over all ranks."""
    whole = FusionWatch()
    for rank_sums in ranks.gather(watch.sums):
        for name, sites in rank_sums.items():
            for site, sums in sites.items():
                whole.add(name, site, sums[None])
    members = {fuse.name: [last_name(member) for member in fuse.members] for fuse in fuses}
    return {name: {"members": members[name], "sites": sites} for name, sites in whole.means().items()}
