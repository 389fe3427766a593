"""The loss and its gradient, against the stock model run one row at a time."""

import math

import numpy as np
import pytest

from paddle_trainers import LlamaTrainer, UserError, load_model
from paddle_trainers.framework import paddle
from tests import tiny
from tests.trainers.support import assert_same_gradients, collate, gradients_of, make_trainer, reference_loss

ROWS = tiny.token_rows([2, 60, 7, 1, 15])


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("fast", [True, False])
def test_every_split_of_a_batch_gives_the_formulas_loss_and_gradient(tiny_llama, tmp_path, fast, smoothing):
    reference = load_model(tiny_llama)
    plain = reference_loss(load_model(tiny_llama), ROWS)
    expected, gradients = reference_loss(reference, ROWS, smoothing), gradients_of(reference)
    norm = math.sqrt(sum((gradient.astype("float64") ** 2).sum() for gradient in gradients.values()))
    for size, accumulation in [(5, 1), (1, 5), (2, 4)]:
        own = {"fast_path": fast, "label_smoothing": smoothing}
        split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        trainer, seen = make_trainer(tiny_llama, tmp_path, ROWS, own=own, **split)
        assert trainer.train().training_loss == pytest.approx(expected, abs=1e-5)
        assert seen.column("loss") == pytest.approx([expected], abs=1e-5)
        assert seen.column("ppl") == pytest.approx([math.exp(plain)], rel=1e-4)
        assert seen.column("grad_norm") == pytest.approx([norm], rel=1e-4)
        assert_same_gradients(seen.gradients[0], gradients)


def test_twenty_steps_follow_paddles_own_adamw_and_the_originals_schedule(tiny_llama, tmp_path):
    def factor(step):
        return step / 4 if step < 4 else 1 - 0.9 * (step - 4) / 16

    model, schedule = load_model(tiny_llama), paddle.optimizer.lr.LambdaDecay(3e-3, factor)
    decayed = {p.name for name, p in model.named_parameters() if "norm" not in name}
    options = {"weight_decay": 0.5, "apply_decay_param_fun": decayed.__contains__}
    optimizer = paddle.optimizer.AdamW(
        schedule, parameters=model.parameters(), grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0), **options
    )
    rows, expected = tiny.token_rows([3, 8]), []
    for _ in range(20):
        expected.append(reference_loss(model, rows))
        optimizer.step(), optimizer.clear_grad(), schedule.step()

    for fast in (True, False):
        settings = {"max_steps": 20, "warmup_steps": 4, "learning_rate": 3e-3, "weight_decay": 0.5}
        trainer, seen = make_trainer(tiny_llama, tmp_path, rows, own={"fast_path": fast}, **settings)
        trainer.train()
        assert isinstance(trainer.lr_scheduler, paddle.optimizer.lr.LambdaDecay)
        assert seen.column("learning_rate") == pytest.approx([3e-3 * factor(step) for step in range(20)])
        assert seen.column("loss") == pytest.approx(expected, abs=2e-4) and expected[-1] < expected[0] - 1


@pytest.mark.parametrize("workers", [0, 1])
def test_an_epoch_trains_each_row_once_and_the_next_one_shuffles(tiny_llama, tmp_path, workers):
    from paddlenlp.trainer import TrainerCallback

    rows, firsts = [{"input_ids": [10 + i, 5], "labels": [-100, 7]} for i in range(11)], []

    class Reader(TrainerCallback):
        def on_load_data_end(self, *arguments, inputs, **named):
            firsts.extend(inputs["input_ids"][:, 0].tolist() if inputs else [])

    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "dataloader_num_workers": workers}
    trainer, _ = make_trainer(
        tiny_llama, tmp_path, rows, trainer={"callbacks": [Reader()]}, num_train_epochs=2, **split
    )
    assert trainer.train().global_step == 4
    assert sorted(firsts[:11]) == sorted(firsts[11:]) == list(range(10, 21)) and firsts[:11] != firsts[11:]


def test_a_logged_loss_weighs_its_steps_by_their_tokens(tiny_llama, tmp_path):
    settings = {"per_device_train_batch_size": 1, "logging_steps": 100, "learning_rate": 0.0}
    trainer, seen = make_trainer(tiny_llama, tmp_path, ROWS, **settings)
    trainer.train()
    assert seen.column("loss") == pytest.approx([reference_loss(load_model(tiny_llama), ROWS)], abs=1e-5)


def test_a_stream_trains_like_a_list(tiny_llama, tmp_path):
    class Stream(paddle.io.IterableDataset):
        def __iter__(self):
            return iter(ROWS)

    curves = []
    for rows in (Stream(), ROWS):
        trainer, seen = make_trainer(
            tiny_llama, tmp_path, rows, max_steps=3, per_device_train_batch_size=3, gradient_accumulation_steps=2
        )
        trainer.train()
        curves.append([*seen.column("loss"), trainer.evaluate()["eval_loss"]])
    assert curves[0] == pytest.approx(curves[1], abs=1e-5) and len(curves[0]) == 4


@pytest.mark.parametrize("collator", ["left", "no_mask", "lists", "paddlenlp", "default"])
def test_users_collators_give_the_same_loss(tiny_llama, tmp_path, collator):
    from paddlenlp.data import DataCollatorForSeq2Seq

    from paddle_trainers import load_tokenizer

    chosen = {
        "left": lambda rows: collate(rows, left=True),
        "no_mask": lambda rows: {key: collate(rows)[key] for key in ("input_ids", "labels")},
        "lists": lambda rows: {key: value.tolist() for key, value in collate(rows).items()},
        "paddlenlp": DataCollatorForSeq2Seq(load_tokenizer(tiny_llama), return_tensors="np"),
        "default": None,
    }[collator]
    for fast in (True, False):
        rows = [dict(row) for row in ROWS]
        trainer, seen = make_trainer(
            tiny_llama, tmp_path, rows, own={"fast_path": fast}, trainer={"data_collator": chosen}
        )
        trainer.train()
        assert seen.column("loss") == pytest.approx([reference_loss(load_model(tiny_llama), ROWS)], abs=1e-5)


def test_a_mask_that_is_not_causal_takes_the_stock_path(tiny_llama, tmp_path, capsys):
    row = ROWS[2]
    batch = {**collate([row]), "attention_mask": paddle.ones([1, len(row["labels"]), len(row["labels"])], "bool")}
    trainer, seen = make_trainer(tiny_llama, tmp_path, [row], trainer={"data_collator": lambda rows: batch})
    trainer.train()
    assert seen.column("loss") == pytest.approx([float(load_model(tiny_llama)(**batch)[0])], abs=1e-5)
    assert "not causal within rows take the stock path" in capsys.readouterr().err


def test_a_subclass_keeps_its_own_loss(tiny_llama, tmp_path, capsys):
    class Doubled(LlamaTrainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            return 2 * super().compute_loss(model, inputs)

    trainer, seen = make_trainer(
        tiny_llama, tmp_path, ROWS, cls=Doubled, per_device_train_batch_size=2, gradient_accumulation_steps=3
    )
    trainer.train()
    reference = load_model(tiny_llama)
    assert seen.column("loss") == pytest.approx([2 * reference_loss(reference, ROWS)], abs=1e-4)
    assert_same_gradients(seen.gradients[0], {name: 2 * value for name, value in gradients_of(reference).items()})
    assert "stock path on 1 CPU thread(s): the loss is a custom one" in capsys.readouterr().out
    with pytest.raises(UserError, match="label_smoothing"):
        make_trainer(tiny_llama, tmp_path, ROWS, cls=Doubled, own={"label_smoothing": 0.1})


def test_a_scheduler_passed_in_wins(tiny_llama, tmp_path, capsys):
    schedule = paddle.optimizer.lr.ExponentialDecay(0.01, 0.5)
    trainer, seen = make_trainer(tiny_llama, tmp_path, ROWS, trainer={"optimizers": (None, schedule)}, max_steps=3)
    trainer.train()
    assert seen.column("learning_rate") == pytest.approx([0.01, 0.005, 0.0025])
    assert "passed in" in capsys.readouterr().err


def test_neftune_disturbs_training_and_not_evaluation(tiny_llama, tmp_path):
    clean = reference_loss(load_model(tiny_llama), ROWS)
    for fast in (True, False):
        trainer, seen = make_trainer(
            tiny_llama, tmp_path, ROWS, own={"neftune": True, "fast_path": fast}, learning_rate=0.0
        )
        trainer.train()
        assert 1e-4 < abs(seen.column("loss")[0] - clean) < 0.5
        assert trainer.evaluate()["eval_loss"] == pytest.approx(clean, abs=1e-5)


@pytest.mark.parametrize("fast", [True, False])
def test_a_loss_that_is_not_finite_stops_the_run_and_is_not_saved(tiny_llama, tmp_path, fast):
    from paddlenlp.trainer import TrainerCallback

    class Poison(TrainerCallback):
        def on_step_begin(self, args, state, control, model=None, **named):
            if state.global_step == 2:
                model.llama.layers[0].mlp.up_proj.weight.set_value(np.full((48, 70), np.nan, "float32"))

    settings = {"max_steps": 5, "save_strategy": "steps", "save_steps": 1}
    trainer, _ = make_trainer(
        tiny_llama, tmp_path, ROWS, own={"fast_path": fast}, trainer={"callbacks": [Poison()]}, **settings
    )
    with pytest.raises(UserError, match="loss of step 3 is nan"):
        trainer.train()
    with pytest.raises(UserError, match="not finite"):
        trainer.save_model()
    assert sorted(path.parent.name for path in tmp_path.rglob("model.safetensors")) == ["checkpoint-1", "checkpoint-2"]


def test_a_huge_loss_has_a_finite_perplexity(tiny_llama, tmp_path):
    trainer, seen = make_trainer(tiny_llama, tmp_path, ROWS)
    trainer.model.llama.norm.weight.set_value(np.full(48, 1e4, "float32"))
    trainer.train()
    assert seen.column("loss")[0] > 1000 and 1e300 < seen.column("ppl")[0] < math.inf
    assert 1e300 < trainer.evaluate()["eval_ppl"] < math.inf


def test_rows_without_labels_are_noticed_and_a_whole_set_is_refused(tiny_llama, tmp_path, capsys):
    empty = {"input_ids": [3, 4], "labels": [-100, -100]}
    trainer, seen = make_trainer(tiny_llama, tmp_path, [empty, ROWS[0]], per_device_train_batch_size=1)
    trainer.train()
    assert len(seen.column("loss")) == 1 and "no supervised token" in capsys.readouterr().err
    with pytest.raises(UserError, match="every label is -100"):
        make_trainer(tiny_llama, tmp_path, [empty])[0].train()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [3, 999], "labels": [4, 5]}, "input_ids holds ids from 3 to 999"),
        ({"input_ids": [3, 4], "labels": [-1, 5]}, "labels holds ids from -1"),
        ({"input_ids": [3, 4], "labels": [5]}, r"Both must be \[rows, length\]"),
        ({"input_ids": [3] * 600, "labels": [5] * 600}, "600 positions, and the model has 512"),
    ],
)
def test_a_bad_batch_is_explained(tiny_llama, tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        make_trainer(tiny_llama, tmp_path, [row])[0].train()


def test_stock_arguments_are_never_silently_ignored(tiny_llama, tmp_path, capsys):
    with pytest.raises(UserError, match="skip_data_intervals"):
        make_trainer(tiny_llama, tmp_path, ROWS, skip_data_intervals=[[1, 2]])
    trainer, _ = make_trainer(tiny_llama, tmp_path, ROWS, fp16=True, fp16_opt_level="O2", report_to="visualdl")
    assert math.isfinite(trainer.train().training_loss) and "without fp16" in capsys.readouterr().err
