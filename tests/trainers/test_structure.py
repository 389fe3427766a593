"""How the public trainers sit on the base, and on PaddleNLP."""

import ast
import pydoc
from pathlib import Path

import pytest

import paddle_trainers as pt
from paddle_trainers.trainers.base import BaseTrainer
from tests import tiny
from tests.runs import ROOT
from tests.trainers.support import make_trainer

# isort: split
import paddlenlp
from paddlenlp.trainer import Trainer

TRAINERS = [name for name in pt.__all__ if name.endswith("Trainer")]
PADDLENLP_SOURCES = ("trainer/*.py", "transformers/*_utils*.py", "transformers/*/modeling.py", "peft/lora/*.py")


@pytest.mark.parametrize("name", TRAINERS)
def test_help_shows_a_trainers_arguments(name):
    page = pydoc.render_doc(getattr(pt, name), renderer=pydoc.plaintext)
    (constructor,) = [line for line in page.splitlines() if "__init__(self" in line]
    for argument in ("model", "args", "train_dataset", "eval_dataset", "tokenizer", "callbacks", "optimizers"):
        assert f" {argument}:" in constructor
    assert "kwargs" not in constructor


@pytest.mark.parametrize("name", [name for name in TRAINERS if name != "Seq2SeqAdapterTrainer"])
def test_a_public_trainer_sits_directly_on_the_base(name):
    assert getattr(pt, name).__mro__[1:3] == (BaseTrainer, Trainer)


def test_a_subclass_of_two_trainers_has_the_methods_of_both(tiny_llama, tmp_path):
    class Halved(pt.LlamaTrainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            return super().compute_loss(model, inputs) / 2

    class Both(pt.AdapterTrainer, Halved):
        pass

    model = pt.train_adapter(pt.add_adapter(pt.load_model(tiny_llama), "a", "seq_bn"), "a")
    rows = tiny.token_rows([3, 3])
    plain, both = (make_trainer(model, tmp_path, rows, cls=cls)[0] for cls in (pt.AdapterTrainer, Both))
    assert both.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"] / 2, rel=1e-5)


def private_methods(tree):
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    names = {node.name for cls in classes for node in cls.body if isinstance(node, ast.FunctionDef)}
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


@pytest.mark.filterwarnings("ignore:invalid escape sequence")  # in PaddleNLP's source
def test_paddlenlps_private_methods_are_touched_in_two_files():
    theirs = set()
    for pattern in PADDLENLP_SOURCES:
        for path in Path(paddlenlp.__file__).parent.glob(pattern):
            if path.name != "modeling.py" or path.parent.name in ("llama", "mistral", "qwen2", "bert", "t5", "bart"):
                theirs |= private_methods(ast.parse(path.read_text("utf-8")))
    touching = set()
    for path in [path for folder in ("paddle_trainers", "callbacks") for path in (ROOT / folder).rglob("*.py")]:
        tree = ast.parse(path.read_text("utf-8"))
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)} - private_methods(tree)
        bases = [ast.unparse(base) for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for base in node.bases]
        extends_theirs = any(base.endswith(("Trainer", "Callback", "Arguments", "Fast", "Model")) for base in bases)
        if theirs & (used | private_methods(tree) if extends_theirs else used):
            touching.add(
                path.relative_to(ROOT / "paddle_trainers" if "paddle_trainers" in path.parts else ROOT).as_posix()
            )
    assert touching == {"trainers/base.py", "models/patches.py"}


@pytest.mark.parametrize("name", ["LlamaTrainer", "Seq2SeqTrainer", "TaskTrainer"])
def test_a_models_name_in_the_place_of_the_model_is_explained(name):
    with pytest.raises(pt.UserError, match="load_model"):
        getattr(pt, name)(model="t5-small")
