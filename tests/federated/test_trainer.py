"""The client's model and trainer, against Paddle's stock layers and against one unbroken run."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paddle_trainers import ATCTrainer, FinetuneArguments, UserError, load_model
from paddle_trainers.config.federated import ClientSettings
from paddle_trainers.federated.client.data import read_client_data
from paddle_trainers.federated.losses import Contrast
from paddle_trainers.federated.model import ATCModel
from paddle_trainers.federated.vocabulary import Vocabulary
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.cpu import weight_ops
from paddle_trainers.optim.adamw import FusedAdamW
from paddle_trainers.runners.options import ForwardOptions
from tests.federated.support import BEGIN, END, TASKS, TOKENS, rows
from tests.runs import json_lines
from tests.tiny import write_data

F = paddle.nn.functional


@pytest.fixture
def make(bert, shared_settings, tmp_path):
    def make(name, model=bert, folder=None, **changes):
        client = ClientSettings(**next(entry for entry in shared_settings["clients"] if entry["name"] == name))
        client.dataset_name_or_path = str(folder or client.dataset_name_or_path)
        data = read_client_data(client, vocabulary := Vocabulary.of(str(model)), 0)
        given = {"task": client.task, "max_steps": 2, "decay_steps": 6, "per_device_train_batch_size": 4}
        given |= {"learning_rate": 1e-2, "threads": 1, "report_to": "none", "save_strategy": "no", **changes}
        return ATCTrainer(
            ATCModel(str(model), data.head),
            vocabulary,
            args=FinetuneArguments(output_dir=str(tmp_path / "trainer"), **given),
            train_dataset=data.datasets["train"],
            eval_dataset=data.datasets["dev"],
        )

    return make


def weights(trainer):
    return {name: array.copy() for name, array in trainer.model.arrays().items()}


def moved(before, after):
    return {name.split(".")[0] for name in before if not np.array_equal(before[name], after[name])}


def contrast(rows=11, negatives=2):
    draw = np.random.RandomState(0)
    floats = (draw.randn(*shape).astype("f") for shape in ((rows, 5, 16), (2, rows, 16), (negatives, rows, 16)))
    return Contrast(next(floats), draw.randint(len(TOKENS), size=(rows, 5)), *floats)


def stock_states(model, ids, memory):
    """The decoder's states for one row, through Paddle's own layers."""
    x = F.layer_norm(
        sum(getattr(model.decoder.embeddings, f"{name}_embeddings")(paddle.to_tensor([index])) for name, index in
            {"word": ids, "position": list(range(len(ids))), "token_type": [0] * len(ids)}.items()),
        16, *model.decoder.embeddings.layer_norm.parameters(), 1e-3,
    )  # fmt: skip
    for layer in model.decoder.layers:
        layer.activation = F.gelu
        x = layer(x, memory, paddle.tril(paddle.ones([len(ids), len(ids)])).astype("bool"))
        x = x[0] if isinstance(x, tuple) else x
    return x[0]


def stock_logits(head, states):
    return head.norm(F.gelu(head.dense(states))) @ head.table.T + head.bias


def stock_memory(model, ids):
    return model.encoder(paddle.to_tensor([list(map(int, ids))]), use_cache=False, return_dict=False)[0]


@pytest.mark.parametrize("task", ["mlm", "denoise", "seq2seq"])
def test_loss_and_gradients_equal_those_of_the_stock_layers(make, task):
    ours, stock = make("writer"), make("writer").model
    ours.use_task(task)
    np.random.seed(3)
    batch = ours.data_collator([ours.train_dataset[row] for row in range(4)])
    totals, total = ours.task.run_batch(batch, ForwardOptions(scale=1.0)), 0
    for ids, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True):
        memory, wanted = stock_memory(stock, ids[mask > 0]), labels[labels >= 0].tolist()
        if task == "mlm":
            logits = stock_logits(stock.mlm_head, memory[0])
            total += F.cross_entropy(logits, paddle.to_tensor(labels[mask > 0]), reduction="sum")
        else:
            logits = stock_logits(stock.decoder.head, stock_states(stock, [BEGIN, *wanted[:-1]], memory))
            total += F.cross_entropy(logits, paddle.to_tensor(wanted), reduction="sum")
    total.backward()
    assert totals.objective == pytest.approx(float(total), rel=1e-5)
    for (name, mine), theirs in zip(ours.model.named_parameters(), stock.parameters(), strict=True):
        assert (mine.grad is None) == (theirs.grad is None), name
        if mine.grad is not None:
            assert np.allclose(mine.grad.numpy(), theirs.grad.numpy(), atol=2e-4, rtol=1e-3), name


def test_a_synthetic_row_is_represented_by_the_mean_of_its_projected_states(make):
    model, given = make("paint").model, contrast(3)
    stock = [
        model.contrast_head(stock_states(model, tokens.tolist(), paddle.to_tensor(states[None]))).mean(axis=0).numpy()
        for states, tokens in zip(given.states, given.tokens, strict=True)
    ]
    assert model.represent(given.states, given.tokens).numpy() == pytest.approx(np.array(stock), abs=1e-6)


def test_the_decoder_starts_as_the_cut_encoder_and_new_parts_depend_on_the_seed_alone(bert):
    own, other = ATCModel(str(bert), layers=1).arrays(), ATCModel(str(bert), layers=1, parts=["contrast_head"]).arrays()
    pretrained = {name: x.numpy() for name, x in load_model(bert).backbone.state_dict().items()}
    for name, source in {
        "decoder.layers.0.self_attn.q_proj.weight": "encoder.layers.0.self_attn.q_proj.weight",
        "decoder.layers.0.norm3.bias": "encoder.layers.0.norm2.bias",
        "decoder.embeddings.word_embeddings.weight": "embeddings.word_embeddings.weight",
        "encoder.pooler.dense.weight": "pooler.dense.weight",
    }.items():
        assert np.array_equal(own[name], pretrained[source]), name
    assert not any("layers.1" in name for name in own) and not moved(other, own)
    assert moved(own, ATCModel(str(bert), layers=1, seed=1).arrays()) == {"decoder", "mlm_head", "contrast_head"}


def test_the_decoder_takes_the_checkpoints_prediction_head_and_if_asked_copies_its_attention(bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "with_head")
    weights = load_file(folder / "model.safetensors")
    draw = np.random.RandomState(0)
    shapes = {"dense.weight": (16, 16), "dense.bias": (16,), "LayerNorm.weight": (16,), "LayerNorm.bias": (16,)}
    head = {f"cls.predictions.transform.{name}": draw.randn(*shape).astype("f") for name, shape in shapes.items()}
    head["cls.predictions.bias"] = draw.randn(len(TOKENS)).astype("f")
    save_file(weights | head, folder / "model.safetensors", {"format": "pt"})
    model = ATCModel(str(folder), copy_cross_attention=True)

    states = draw.randn(3, 16).astype("f")
    dense, dense_bias, scale, shift, bias = head.values()
    hidden = F.gelu(paddle.to_tensor(states @ dense.T + dense_bias)).numpy()
    normed = (hidden - hidden.mean(1, keepdims=True)) / np.sqrt(hidden.var(1, keepdims=True) + 1e-3)
    (table,) = (array for name, array in weights.items() if "word_embeddings" in name)
    wanted = (normed * scale + shift) @ table.T + bias
    assert model.decoder.head(paddle.to_tensor(states)).numpy() == pytest.approx(wanted, abs=1e-4)

    copied = model.arrays()
    new = ATCModel(str(folder)).arrays()
    for name in new:
        source = name.replace("cross_attn", "self_attn")
        assert np.array_equal(copied[name], new[source]), name
        assert np.array_equal(new[name], new[source]) == (name == source), name


@pytest.mark.parametrize("name", TASKS)
def test_three_rounds_equal_one_unbroken_run(make, name):
    by_rounds, unbroken = make(name, warmup_steps=2), make(name, warmup_steps=2, max_steps=6)
    figures = [by_rounds.train_round(number) for number in (1, 2, 3)]
    unbroken.train()
    assert not moved(weights(by_rounds), weights(unbroken))
    assert [x["learning_rate"] for x in figures] == pytest.approx([0.005, 0.0075, 0.0025])
    assert [x["examples"] for x in figures] == [8, 7, 7]


def test_a_plain_run_resumes_from_its_checkpoint(make, tmp_path):
    unbroken, resumed = (make("writer", max_steps=5, save_strategy="steps", save_steps=2) for _ in range(2))
    unbroken.train()
    resumed.train(str(tmp_path / "trainer/checkpoint-2"))
    assert not moved(weights(unbroken), weights(resumed))


def test_a_task_moves_only_its_own_parts_and_decay_spares_none_of_them(make):
    trainer = make("paint", weight_decay=0.5)
    for number, (task, parts) in enumerate({"mlm": "mlm_head", "denoise": "decoder", None: "classifier"}.items(), 1):
        before = weights(trainer)
        trainer.train_round(number, task)
        assert moved(before, weights(trainer)) == {"encoder", parts}
    # Softmax ignores the keys' bias, so little but decay moves it.
    trainer, name = (
        make("paint", weight_decay=20.0, max_steps=1, adam_epsilon=1e-3),
        "encoder.encoder.layers.0.self_attn.k_proj.bias",
    )
    before = weights(trainer)[name]
    trainer.train_round(1)
    assert weights(trainer)[name] == pytest.approx(before * 0.8, abs=1e-4)


def test_the_contrastive_term_is_logged_apart_and_reaches_only_the_decoder_and_its_head(make, still_bert, tmp_path):
    options = {"model": still_bert, "max_steps": 1, "per_device_train_batch_size": 11, "max_grad_norm": 0}
    plain, pulled, given = make("paint", **options), make("paint", **options, logging_steps=1), contrast(rows=6)
    expected = float(given.loss(pulled.model.represent, np.arange(6)))
    without, figures = plain.train_round(1), pulled.train_round(1, contrast=given)
    assert figures == {**without, "contrastive_loss": pytest.approx(expected)} and expected > 0.5
    assert moved(weights(plain), weights(pulled)) == {"decoder", "contrast_head"}
    (event,) = json_lines(tmp_path / "trainer/metrics.jsonl")
    assert (event["loss"], event["contrastive_loss"]) == (figures["loss"], figures["contrastive_loss"])
    assert pulled.train_round(2, contrast=contrast(negatives=0))["contrastive_loss"] == 0
    assert "contrastive_loss" not in pulled.train_round(3, contrast=contrast(rows=0))


def test_the_contrastive_terms_weight_scales_its_gradient_and_not_its_log(make, still_bert):
    squares = []
    losses = []
    for weight in (0.0, 1.0, 3.0):
        trainer = make("paint", still_bert, max_steps=1)
        losses.append(trainer.train_round(1, contrast=replace(contrast(), weight=weight))["contrastive_loss"])
        squares.append(trainer.step_norm**2)
    assert squares[2] - squares[0] == pytest.approx(9 * (squares[1] - squares[0]), rel=1e-3)
    assert squares[1] > 1.01 * squares[0]
    assert len(set(losses)) == 1


def test_accumulation_changes_neither_loss(make, still_bert):
    splits = ({"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size} for size in (4, 1))
    trainers = [make("writer", still_bert, label_smoothing=0.1, max_steps=3, **split) for split in splits]
    first, second = (trainer.train_round(1, contrast=contrast(rows=7)) for trainer in trainers)
    assert first == pytest.approx(second, rel=1e-4)
    assert trainers[0].step_norm == pytest.approx(trainers[1].step_norm, rel=1e-3)


@pytest.mark.parametrize(("name", "score"), [("paint", "accuracy"), ("asker", "f1"), ("writer", "rougel")])
def test_each_task_is_learnt_and_scores_cover_every_batch(make, still_bert, tmp_path, name, score):
    seen = write_data(tmp_path / "seen", rows(TASKS[name], 11, 0), rows(TASKS[name], 5, 0), [])
    search = {"tgt_length": 6, "num_beams": 3, "predict_with_generate": True} if name == "writer" else {}
    trainer, found = (
        make(
            name,
            still_bert,
            seen,
            max_steps=100 if search else 30,
            decay_steps=0,
            per_device_train_batch_size=11,
            **search,
        ),
        [],
    )
    before = trainer.evaluate(trainer.eval_dataset)[f"eval_{score}"]
    trainer.train_round(1)
    for size in (2, 64):
        trainer.args.per_device_eval_batch_size = size
        found.append({key: x for key, x in trainer.evaluate().items() if "second" not in key and "time" not in key})
    assert found[0] == pytest.approx(found[1], rel=1e-4) and found[0][f"eval_{score}"] > max(before, 0.65)


def test_greedy_text_is_the_stock_layers_argmax_and_evaluation_has_no_smoothing(make, tmp_path):
    trainer = make("writer", tgt_length=5, label_smoothing=0.3, max_steps=12, decay_steps=0)
    trainer.train_round(1)
    loss, model = trainer.evaluate()["eval_loss"], trainer.model
    for row, record in zip(trainer.eval_dataset, json_lines(tmp_path / "trainer/eval_output.json"), strict=True):
        text, memory = [BEGIN], stock_memory(model, row["input_ids"])
        while len(text) <= 5 and text[-1] != END:
            text.append(int(stock_logits(model.decoder.head, stock_states(model, text, memory))[-1].argmax()))
        assert record["output"] == trainer.vocabulary.decode(text) != ""
    trainer.settings.label_smoothing = 0
    assert trainer.evaluate()["eval_loss"] == loss


def test_misuse_is_refused(make, bert):
    with pytest.raises(UserError, match="needs an ATCModel"):
        ATCTrainer(load_model(bert))
    with pytest.raises(UserError, match="does not run with sortish_sampler"):
        make("paint", sortish_sampler=True)
    with pytest.raises(UserError, match="tasks are classification, mlm, denoise"):
        make("paint").train_round(1, "span_qa")


@pytest.mark.parametrize("task", ["classification", "mlm", "denoise"])
def test_bf16_follows_float32(make, task):
    trained = []
    for bf16 in (False, True):
        trainer = make("paint", bf16=bf16, learning_rate=1e-4)
        trainer.train_round(1, task)
        trained.append(np.concatenate([array.ravel() for array in trainer.model.arrays().values()]))
    assert 0 < np.abs(trained[0] - trained[1]).mean() < 2e-6  # a fiftieth of what one step can move a weight


@pytest.mark.parametrize("bf16", [False, True])
def test_every_stack_and_vocabulary_head_multiplies_in_the_kernels_at_the_runs_precision(make, monkeypatch, bf16):
    trainer = make("writer", bf16=bf16, max_steps=1, tgt_length=2, predict_with_generate=True)
    trainer.train_round(1)  # the kernels are checked on first use
    precisions = []
    project = weight_ops._project

    def noting(x, operands, low_rank, half_x, bf16):
        precisions.append(bf16)
        return project(x, operands, low_rank, half_x, bf16)

    def refuse(*_):
        raise AssertionError("a layer ran outside the kernels")

    monkeypatch.setattr(weight_ops, "_project", noting)
    for part in (trainer.model.encoder, trainer.model.decoder, trainer.model.mlm_head):
        for layer in part.sublayers():
            if isinstance(layer, paddle.nn.Linear | paddle.nn.LayerNorm | paddle.nn.Embedding):
                layer.register_forward_pre_hook(refuse)
    monkeypatch.setattr("paddle_trainers.kernels.reference.token_losses", refuse)
    trainer.train_round(2, "mlm")
    trainer.train_round(3, contrast=contrast())
    assert "eval_rougel" in trainer.evaluate()
    assert set(precisions) == {bf16}
    assert isinstance(trainer.optimizer, FusedAdamW)


def test_asking_for_the_stock_path_gets_a_notice(make, shared_settings, capsys):
    name = shared_settings["clients"][0]["name"]
    make(name)
    assert "fast_path" not in capsys.readouterr().err
    make(name, fast_path=False)
    assert "notice: fast_path=false has no effect" in capsys.readouterr().err
