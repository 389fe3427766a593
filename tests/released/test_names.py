"""Programs written against release 0.1.0 keep working: its names, signatures, flags and relations between classes."""

import inspect
import json
from importlib import import_module

import pytest

import paddle_trainers as pt
from paddle_trainers.framework import paddle
from tests import tiny, tiny_seq2seq, tiny_tasks
from tests.released.support import RELEASE, flags_of, parameters

# isort: split
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments

NAMES = json.loads((RELEASE / "names.json").read_text())
CHOSEN_BY_MODE = ["use_flash_attention"]  # whose default is as released, but where the model is split over GPUs
FLAGS = json.loads((RELEASE / "flags.json").read_text())
TRAINERS = [name for name in NAMES if name.endswith("Trainer")]


def assert_takes(function, released):
    now = parameters(function)
    by_name = {name: (kind, default) for name, kind, default in now}
    for position, (name, kind, default) in enumerate(released):
        if kind == "POSITIONAL_OR_KEYWORD":
            assert now[position][:2] == [name, kind]
        if kind == "VAR_POSITIONAL":
            assert now[position][1] == kind
        elif kind != "VAR_KEYWORD":
            assert by_name[name][0] != "POSITIONAL_ONLY"
            assert default is None or by_name[name][1] == default or name in CHOSEN_BY_MODE, name
    old = {name for name, _, _ in released}
    assert [name for name, kind, default in now if name not in old and "VAR" not in kind and default is None] == []


@pytest.mark.parametrize("name", NAMES)
def test_a_name_keeps_its_import_paths_and_its_arguments(name):
    released = NAMES[name]
    value = getattr(import_module(released["package"]), name)
    assert getattr(import_module(released["module"]), name) is value
    if released["parameters"]:
        assert_takes(value.__init__ if inspect.isclass(value) else value, released["parameters"])
    for method, arguments in released["methods"].items():
        assert_takes(getattr(value, method), arguments)


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_is_paddlenlps_and_takes_its_arguments(name):
    trainer = getattr(pt, name)
    assert issubclass(trainer, Trainer)
    inspect.signature(trainer).bind(**{name: None for name, _, _ in parameters(Trainer.__init__)})


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command):
    assert set(FLAGS[command]) - set(flags_of(command)) == set()


def test_the_relations_between_classes():
    from paddle_trainers.callbacks import BenchmarkCallback, UploaderCallback

    assert issubclass(pt.FinetuneArguments, TrainingArguments)
    assert issubclass(pt.UserError, ValueError)
    assert issubclass(pt.Seq2SeqAdapterTrainer, pt.Seq2SeqTrainer)
    assert issubclass(pt.Seq2SeqAdapterTrainer, pt.AdapterTrainer)
    assert issubclass(BenchmarkCallback, TrainerCallback)
    assert issubclass(UploaderCallback, TrainerCallback)


def with_adapter(model):
    return pt.train_adapter(pt.add_adapter(model, "a", "seq_bn"), "a")


def arguments(folder, **keys):
    return pt.FinetuneArguments(output_dir=str(folder), max_steps=2, threads=1, report_to="none", **keys)


class OwnAdapterTrainer(pt.AdapterTrainer):
    def __init__(self, build, **named):
        super().__init__(build(), **named)


def test_an_adapter_trainer_is_the_trainer_of_its_model(tiny_llama, tmp_path):
    causal = with_adapter(pt.load_model(tiny_llama))
    headed = pt.add_head(pt.load_model(tiny_tasks.write_encoder(tmp_path / "bert")), "regression", name="a")
    args = arguments(tmp_path / "run")
    for model, own, other in (
        (causal, pt.LlamaTrainer, pt.TaskTrainer),
        (with_adapter(headed), pt.TaskTrainer, pt.LlamaTrainer),
    ):
        for trainer in (pt.AdapterTrainer(model, args=args), OwnAdapterTrainer(lambda x=model: x, args=args)):
            assert isinstance(trainer, own)
            assert not isinstance(trainer, other)
    assert pt.AdapterTrainer(causal, do_generation=True, args=args).do_generation is True


def trainer_and_rows(name, tiny_llama, folder):
    if "Seq2Seq" in name:
        model = pt.load_model(tiny_seq2seq.write_model(folder, "t5"))
        rows = tiny_seq2seq.token_rows([(5, 3), (4, 6)])
    elif name == "TaskTrainer":
        model = pt.add_head(pt.load_model(tiny_tasks.write_encoder(folder)), "regression")
        rows = [{"input_ids": [2, 7, 3], "labels": 0.5}, {"input_ids": [2, 9, 8, 3], "labels": 1.0}]
    else:
        model = pt.load_model(tiny_llama)
        rows = tiny.token_rows([3, 5])
    return with_adapter(model) if "Adapter" in name else model, rows


HOOKS = (
    *("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader", "training_step", "prediction_step"),
    *("create_optimizer", "create_scheduler", "evaluation_loop", "log", "_save_checkpoint"),
)


@pytest.mark.parametrize("name", [name for name in TRAINERS if name != "ATCTrainer"])
def test_a_subclass_can_override_paddlenlps_methods(name, tiny_llama, tmp_path):
    called = set()

    def overriding(hook):
        def method(self, *given, **named):
            called.add(hook)
            return getattr(super(own, self), hook)(*given, **named)

        return method

    own = type("Own", (getattr(pt, name),), {hook: overriding(hook) for hook in HOOKS})
    model, rows = trainer_and_rows(name, tiny_llama, tmp_path / "model")
    trainer = own(model=model, args=arguments(tmp_path / "run", save_steps=1), train_dataset=rows)
    trainer.train()
    assert trainer.predict(rows).metrics["test_loss"] == trainer.evaluate(rows)["eval_loss"]
    assert called == set(HOOKS)


@pytest.mark.parametrize("name", ["LlamaTrainer", "Seq2SeqTrainer", "AdapterTrainer", "Seq2SeqAdapterTrainer"])
def test_a_subclass_can_replace_the_loss(name, tiny_llama, tmp_path):
    class Own(getattr(pt, name)):
        def compute_loss(self, model, inputs, return_outputs=False):
            return super().compute_loss(model, inputs) * 0 + paddle.to_tensor(2.5)

    model, rows = trainer_and_rows(name, tiny_llama, tmp_path / "model")
    trainer = Own(model=model, args=arguments(tmp_path / "run"), train_dataset=rows)
    assert trainer.train().training_loss == trainer.evaluate(rows)["eval_loss"] == 2.5


def test_flash_attention_is_off_by_default(tmp_path):
    assert import_module("paddle_trainers").FinetuneArguments(output_dir=str(tmp_path)).use_flash_attention is False
