"""AdapterTrainer from Python."""

import numpy as np
import pytest
from scipy.special import log_softmax

from paddle_trainers import (
    AdapterTrainer,
    FinetuneArguments,
    Fuse,
    Parallel,
    Seq2SeqAdapterTrainer,
    TaskTrainer,
    UserError,
    add_adapter,
    add_fusion,
    add_head,
    load_model,
    set_active_adapters,
    train_adapter,
)
from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.data.batching.batches import padded
from tests import runs, tiny, tiny_seq2seq
from tests.adapters.support import assert_close, randomise


@pytest.fixture
def args(tmp_path):
    def make(name="run", **changes):
        usual = {"max_steps": 3, "learning_rate": 0.01, "logging_steps": 1, "threads": 1, "report_to": ["none"]}
        return FinetuneArguments(output_dir=str(tmp_path / name), **{**usual, **changes})

    return make


def rows(count=8):
    """With a label in `topic`, a tag for each token but the first in `tags`, and a span."""
    random = np.random.RandomState(0)
    sequences = [random.randint(4, 12, random.randint(2, 9)) for _ in range(count)]
    return [
        {"input_ids": ids, "topic": ids[0] % 2, "tags": [-100, *ids[1:] % 3], "start_positions": 0, "end_positions": 1}
        for ids in sequences
    ]


def values(model):
    return {path: x.numpy() for path, x in model.state_dict().items()}


def changed(model, before):
    """The adapters, fusions and heads that differ in any bit, and the paths of any other such weights."""
    paths = (path for path, x in values(model).items() if not np.array_equal(x, before[path]))
    return {path.split(".")[2] if ".adapters." in path else ".".join(path.split(".")[:2]) for path in paths}


def fusing(base, **options):
    model = add_adapter(add_adapter(add_adapter(load_model(base), "a"), "b"), "idle")
    add_head(add_head(model, "span", name="idle"), "single_label", "xy", name="mix", label_names=["topic"])
    return train_adapter(randomise(add_fusion(model, Fuse("a", "b", name="mix"), **options)), "mix")


@pytest.mark.parametrize("kind", ["bert", "llama", "t5"])
@pytest.mark.parametrize("fast_path", [True, False])
def test_the_backbone_is_unchanged_bit_for_bit(kind, fast_path, bases, args):
    model = add_adapter(add_adapter(load_model(bases[kind]), "below", "par_bn"), "top", "double_seq_bn")
    data = {"bert": rows(), "llama": tiny.token_rows([3, 9]), "t5": tiny_seq2seq.token_rows([(9, 4), (3, 6)])}[kind]
    if kind == "bert":
        add_head(add_head(model, "regression", name="idle"), "span", name="top")
    before, cls = values(train_adapter(model, "top")), Seq2SeqAdapterTrainer if kind == "t5" else AdapterTrainer
    settings = args(weight_decay=0.1, fast_path=fast_path)
    trainer = cls(model, args=settings, train_dataset=data, adapter_names=["below", "top"])
    first = trainer.evaluate(data)["eval_loss"]
    trainer.train()
    assert isinstance(trainer, AdapterTrainer) and trainer.evaluate(data)["eval_loss"] < first
    assert changed(model, before) == {"top", *(["heads.top"] if kind == "bert" else [])}


def test_the_penalty_is_added_once_a_step_before_clipping_and_logged(bases, args, tmp_path):
    def run(name, **changes):
        model = fusing(bases["bert"], regularization=name != "off")
        matrices = [layer.value_weight for layer in adapters_of(model)["mix"].values()]
        before = np.array([x.numpy() for x in matrices])
        AdapterTrainer(model, args=args(name, **{"max_steps": 1, **changes}), train_dataset=rows()).train()
        return tmp_path / name, before, np.array([x.numpy() for x in matrices])

    whole, before, after = run("whole")
    split, _, again = run("split", per_device_train_batch_size=2, gradient_accumulation_steps=4, weight_decay=5.0)
    assert_close(again, after)  # so no weight decay either
    keys, gaps = ("loss", "fusion_penalty", "grad_norm"), before - np.eye(32)
    assert runs.curve(split, *keys) == pytest.approx(runs.curve(whole, *keys), rel=1e-4)
    assert runs.curve(whole, "fusion_penalty") == pytest.approx([0.01 * (gaps**2).sum()])
    assert runs.curve(off := run("off")[0], "loss") == runs.curve(whole, "loss") and not runs.curve(
        off, "fusion_penalty"
    )
    # With labels in the second step alone, the first step's gradient is the penalty's.
    stream = [{**row, "topic": -100} for row in rows()] + rows()
    norms, model = [], fusing(bases["bert"])
    trainer = AdapterTrainer(model, args=args("alone", max_steps=2), train_dataset=_Stream(stream))
    original = trainer.before_update
    trainer.before_update = lambda: original() or norms.append(trainer.step_norm)
    trainer.train()
    assert norms[0] == pytest.approx(np.linalg.norm(0.02 * gaps), rel=1e-4)


class _Stream:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_resume_is_exact_and_the_best_adapters_fusion_and_head_come_back(bases, args, tmp_path):
    def train(name, resume=None, **changes):
        model = train_adapter(fusing(bases["bert"], temperature=True, dropout_prob=0.2), "mix", with_members=True)
        settings = args(name, max_steps=4, save_steps=1, per_device_train_batch_size=3, **changes)
        trainer = AdapterTrainer(model, args=settings, train_dataset=rows(), eval_dataset=rows())
        trainer.compute_metrics = lambda _: {"peak": -abs(trainer.state.global_step - 2)}
        trainer.train(resume)
        return model

    whole, second = values(train("whole")), tmp_path / "whole/checkpoint-2"
    assert not changed(train("resumed", str(second)), whole)
    assert runs.curve(tmp_path / "resumed", "fusion_penalty") == runs.curve(tmp_path / "whole", "fusion_penalty")[2:]
    assert adapters_of(load_model(second))["mix"]["0_feed_forward"].steps == 2
    best = {"evaluation_strategy": "steps", "load_best_model_at_end": True, "metric_for_best_model": "peak"}
    model = train("best", eval_steps=1, **best)
    assert changed(model, whole) == {"a", "b", "mix", "heads.mix"}
    assert not changed(model, values(load_model(second)))


@pytest.mark.parametrize("fast_path", [True, False])
def test_parallel_trains_each_member_as_it_would_alone(fast_path, bases, args, tmp_path):
    def train(name, setup, **changes):
        model = add_adapter(add_adapter(add_adapter(load_model(bases["bert"]), "a"), "b", "lora"), "c", "par_bn")
        add_head(model, "single_label", "xy", name="a", label_names=["topic"])
        add_head(add_head(model, "tagging", "pqr", name="b", label_names=["tags"]), "span", name="c")
        settings = args(name, max_grad_norm=0, adam_epsilon=1e-3, **changes)
        trainer = AdapterTrainer(train_adapter(model, setup), args=settings, train_dataset=rows())
        trainer.train()
        return trainer, trainer.predict(rows())

    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    trainer, (outputs, _, scores) = train("all", Parallel(*"abc"), **sizes, fast_path=fast_path)
    assert trainer.label_names == ["topic", "tags", "start_positions", "end_positions"]
    for name, found in zip("abc", outputs, strict=True):
        wanted, _, own = train(name, name)[1]
        assert_close(found, wanted, 1e-5)
        assert scores[f"test_{name}_accuracy"] == own["test_accuracy"]
    assert_close(
        runs.curve(tmp_path / "all", "loss"), np.sum([runs.curve(tmp_path / x, "loss") for x in "abc"], axis=0)
    )
    assert scores["test_loss"] == pytest.approx(sum(scores[f"test_{name}_loss"] for name in "abc"))


def test_tagging_is_the_cross_entropy_of_labelled_tokens(bases, args):
    model = add_head(load_model(bases["bert"]), "tagging", "pqr")
    trainer = TaskTrainer(model, args=args(max_steps=30, label_names=["tags"]), train_dataset=rows())
    logits, labels, scores = trainer.predict(rows())
    assert labels.tolist() == padded([row["tags"] for row in rows()], -100).tolist()
    chances = log_softmax(logits[labels >= 0], axis=1)
    assert scores["test_loss"] == pytest.approx(-chances[range(len(chances)), labels[labels >= 0]].mean())
    trainer.train()
    assert trainer.evaluate(rows())["eval_macro_f1"] == 1
    record = runs.json_lines(trainer.output_dir / "eval_output.json")[0]
    assert record["prediction"][1:] == record["labels"][1:] == ["pqr"[tag] for tag in rows()[0]["tags"][1:]]
    with pytest.raises(UserError, match="a label for each of its input_ids"):
        trainer.evaluate([{"input_ids": [4, 5], "tags": [0]}])


def test_multiple_choice_is_the_cross_entropy_over_a_rows_choices(bases, args):
    model = add_head(load_model(bases["bert"]), "multiple_choice")
    data = [
        {"input_ids": [[4, 5 + (i == n), 7] for i in range(size)], "labels": n} for size, n in [(3, 2), (2, 0), (3, 1)]
    ]
    trainer = TaskTrainer(model, args=args(max_steps=10), train_dataset=data)
    logits, labels, scores = trainer.predict(data)
    assert_close(logits[::2], model([data[0]["input_ids"], data[2]["input_ids"]]))
    assert scores["test_loss"] == pytest.approx(-log_softmax(logits, axis=1)[range(3), labels].mean())
    trainer.train()
    with pytest.raises(UserError, match="the number of one of its sequences"):
        trainer.evaluate([{**data[1], "labels": 2}])
    trainer.data_collator = lambda rows: {key: np.array([row[key] for row in rows]) for key in rows[0]}
    assert trainer.evaluate(data[::2])["eval_accuracy"] == 1


def test_model_init_starts_each_training_anew(bases, args):
    trainer = AdapterTrainer(model_init=lambda: fusing(bases["bert"]), args=args(), train_dataset=rows())
    first, model = trainer.train().training_loss, trainer.model
    assert trainer.train().training_loss == first and trainer.model is not model
    assert not changed(trainer.model, values(model))


def test_a_refusal_names_the_missing_call(bases, args):
    model = load_model(bases["llama"])
    for step, words in [
        (lambda: None, r"no adapter. Call add_adapter\("),
        (lambda: add_adapter(model, "a"), r"No adapter is active. Call train_adapter\("),
        (lambda: set_active_adapters(model, "a"), r"backbone is not frozen.*Call train_adapter\(model, 'a'\)"),
    ]:
        step()
        with pytest.raises(UserError, match=words):
            AdapterTrainer(model, args=args())
    with pytest.raises(UserError, match="either model or model_init"):
        AdapterTrainer(model, model_init=lambda: model, args=args())
    with pytest.raises(UserError, match="label_names is for models with heads"):
        AdapterTrainer(train_adapter(model, "a"), args=args(label_names=["x"]))
    with pytest.raises(UserError, match="Use Seq2SeqAdapterTrainer"):
        AdapterTrainer(train_adapter(add_adapter(load_model(bases["t5"]), "a"), "a"), args=args())
    with pytest.raises(UserError, match="Train it with AdapterTrainer"):
        TaskTrainer(fusing(bases["bert"]), args=args(), train_dataset=rows()).train()
    trainer = AdapterTrainer(model := fusing(bases["bert"]), args=args(), train_dataset=rows())
    train_adapter(model, "a")
    with pytest.raises(UserError, match="no longer active"):
        trainer.evaluate(rows())
