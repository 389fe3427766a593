"""Each loss and its gradient, against its formula in NumPy on the stock model, and against TRL."""

import json

import numpy as np
import pytest

from paddle_trainers import DPOTrainer, KTOTrainer, UserError, add_lora, load_model, load_tokenizer
from paddle_trainers.framework import paddle
from paddle_trainers.models.tensors import assign
from paddle_trainers.runners import answers
from tests.references import preference_cases as cases
from tests.tiny_preferences import token_pairs, unpaired
from tests.trainers.support import assert_same_gradients, gradients_of, make_trainer

BETA = cases.BETA
PAIRS = token_pairs()
LENGTHS = np.array([[len(pair["chosen_ids"]), len(pair["rejected_ids"])] for pair in PAIRS])
ONE_BATCH = {"per_device_train_batch_size": 10}
SPLIT = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 5, "per_device_eval_batch_size": 3}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def logistic(x, smoothing=0.0):
    return (1 - smoothing) * np.logaddexp(0, -x) + smoothing * np.logaddexp(0, x)


def odds(a, b):
    return logistic(a - b - np.log(1 - np.exp(a)) + np.log(1 - np.exp(b)))


def kto_pair(a, b):
    return 1 - (sigmoid(BETA * (a - max(b.mean(), 0))) + sigmoid(BETA * (max(a.mean(), 0) - b))) / 2


# The settings, and the loss of the pairs.
FORMULAS = {
    "sigmoid": ({"label_smoothing": 0.2}, lambda a, b: logistic(BETA * (a - b), 0.2)),
    "hinge": ({"reference_free": True}, lambda a, b: np.maximum(0, 1 - BETA * (a - b))),
    "ipo": ({"pref_loss_ratio": 0.5, "sft_loss_ratio": 2.0}, lambda a, b: (a - b - 1 / (2 * BETA)) ** 2),
    "simpo": ({"simpo_gamma": 0.7, "label_smoothing": 0.1}, lambda a, b: logistic(BETA * (a - b) - 0.7, 0.1)),
    "dpop": ({"dpop_lambda": 3.0}, lambda a, b: logistic(BETA * (a - b)) + 3 * np.maximum(0, -a)),
    "kto_pair": ({}, kto_pair),
    "sppo_hard": ({}, lambda a, b: (a - 1 / (2 * BETA)) ** 2 + (b + 1 / (2 * BETA)) ** 2),
    "nca_pair": ({}, lambda a, b: logistic(BETA * a) + logistic(-BETA * a) / 2 + logistic(-BETA * b) / 2),
    "or": ({}, odds),
    "orpo": ({}, odds),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cases.write_models(tmp_path_factory.mktemp("models"))


def stock_log_probs(model, sequences):
    """Of each (prompt, answer), as a tensor."""
    sums = []
    for prompt, answer in sequences:
        logits = model(paddle.to_tensor([prompt + answer]))[0][0, len(prompt) - 1 : -1]
        sums.append(-paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(answer), reduction="sum"))
    return paddle.stack(sums)


def loss_and_gradients(folder, sequences, formula):
    """`formula` takes the log-probabilities, and is differentiated numerically."""
    model = load_model(folder)
    log_probs = stock_log_probs(model, sequences)
    values = log_probs.numpy().astype(np.float64)
    slopes = [(formula(values + step) - formula(values - step)) / 2e-6 for step in 1e-6 * np.eye(len(values))]
    (log_probs * paddle.to_tensor(slopes, "float32")).sum().backward()
    return formula(values), gradients_of(model)


def one_step(cls, policy, reference, rows, tmp_path, own, **arguments):
    """From the weights of `policy`, against those of `reference`. Returns the evaluation before it, and its record."""
    options = {"own": {"beta": BETA, **own}, "trainer": {"data_collator": None}, "max_steps": 1, **arguments}
    trainer, recorder = make_trainer(reference, tmp_path, rows, cls=cls, **options)
    trainer.before_weights_change(None)
    for parameter, moved in zip(trainer.model.parameters(), load_model(policy).parameters(), strict=True):
        assign(parameter, moved.numpy())
    before = trainer.evaluate()
    trainer.train()
    return before, recorder


@pytest.mark.parametrize("name", FORMULAS)
def test_a_pair_loss_follows_its_formula_under_any_split(name, models, tmp_path):
    own, pair_loss = FORMULAS[name]
    sequences = [(pair["prompt_ids"], pair[side]) for pair in PAIRS for side in ("chosen_ids", "rejected_ids")]
    is_free = name in ("simpo", "or", "orpo") or "reference_free" in own
    reference = 0 if is_free else stock_log_probs(load_model(models["second"]), sequences).numpy()
    sft_weight = 1 if name == "orpo" else own.get("sft_loss_ratio", 0)

    def formula(log_probs):
        ratios = (log_probs - reference).reshape(-1, 2) / (LENGTHS if name in ("ipo", "simpo", "or", "orpo") else 1)
        sft_loss = -log_probs[::2].sum() / LENGTHS[:, 0].sum()
        return own.get("pref_loss_ratio", 1) * pair_loss(*ratios.T).mean() + sft_weight * sft_loss

    loss, gradients = loss_and_gradients(models["first"], sequences, formula)
    split = ONE_BATCH if name == "kto_pair" else SPLIT
    own = {**own, "loss_type": name}
    before, recorder = one_step(DPOTrainer, models["first"], models["second"], PAIRS, tmp_path, own, **split)
    found = [before["eval_loss"], *recorder.column("loss"), *recorder.column("train_loss")]
    assert found == pytest.approx([loss] * 3, rel=1e-4)
    assert_same_gradients(recorder.gradients[0], gradients, 5e-4)


@pytest.mark.parametrize("fast_path", [True, False])
def test_kto_follows_its_formula_under_any_split(fast_path, models, tmp_path):
    rows = unpaired(PAIRS)
    own = [(row["prompt_ids"], row["completion_ids"]) for row in rows]
    mismatched = [(prompt, other) for (prompt, _), (_, other) in zip(own, own[5:] + own[:5], strict=True)]
    policy, reference = load_model(models["second"]), load_model(models["first"])
    kl = float((stock_log_probs(policy, mismatched) - stock_log_probs(reference, mismatched)).mean())
    reference_log_probs = stock_log_probs(reference, own).numpy()
    assert kl > 0.1

    def formula(log_probs):
        lead = BETA * (log_probs - reference_log_probs - kl)
        return np.mean([1.5 * (1 - sigmoid(lead[::2])), 0.75 * (1 - sigmoid(-lead[1::2]))])

    loss, gradients = loss_and_gradients(models["second"], own, formula)
    settings = {**cases.KTO_WEIGHTS, "fast_path": fast_path}
    before, recorder = one_step(KTOTrainer, models["second"], models["first"], rows, tmp_path, settings, **SPLIT)
    assert [before["eval_loss"], *recorder.column("loss")] == pytest.approx([loss] * 2, rel=1e-4)
    assert [before["eval_kl"], *recorder.column("kl")] == pytest.approx([kl] * 2, rel=1e-3)
    assert_same_gradients(recorder.gradients[0], gradients, 5e-4)


AS_TRL = {
    **{name: {"loss_type": name} for name in (*cases.TRL_LOSSES, "or")},
    "sigmoid with sft": {"pref_loss_ratio": 0.5, "sft_loss_ratio": 2.0},
    "simpo": {"loss_type": "simpo", "simpo_gamma": cases.SIMPO_GAMMA, "label_smoothing": cases.SMOOTHING},
    "kto": cases.KTO_WEIGHTS,
    "kto reversed": cases.KTO_WEIGHTS,
}


@pytest.mark.parametrize("name", AS_TRL)
def test_a_loss_its_gradient_and_its_logs_are_trls(name, models, tmp_path):
    tokenizer = load_tokenizer(models["first"])

    def tokenized(row):
        texts = {field: text for field, text in row.items() if field != "label"}
        ids = {
            f"{field}_ids": tokenizer(text)["input_ids"] + [0] * (field != "prompt") for field, text in texts.items()
        }
        return {**row, **ids}

    cls, rows = (KTOTrainer, cases.UNPAIRED) if name.startswith("kto") else (DPOTrainer, cases.PAIRS)
    folders = [models["second"], models["first"]][:: -1 if name == "kto reversed" else 1]
    _, recorder = one_step(cls, *folders, list(map(tokenized, rows)), tmp_path, AS_TRL[name], **ONE_BATCH)
    recorded = json.loads(cases.RECORD.read_text())[name]
    wanted = {"loss": recorded["loss"], "grad_norm": recorded["grad_norm"]}
    if name != "ipo":  # whose rewards TRL logs as sums, and PaddleNLP per token
        wanted |= recorded.get("logs", {})
    assert {key: recorder.column(key)[0] for key in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-5)
    gradient = recorder.gradients[0]["llama.norm.weight"]
    assert_same_gradients({"norm": gradient}, {"norm": np.array(recorded["final_norm_gradient"])}, 1e-3)


def test_the_reference_scores_no_more_training_rows_at_once_than_a_micro_batch_has(tiny_llama, tmp_path, monkeypatch):
    sizes = []
    original = answers.log_probs
    monkeypatch.setattr(answers, "log_probs", lambda *a: sizes.append(len(a[1])) or original(*a))
    parts = {"data_collator": None, "eval_dataset": None}
    trainer, _ = make_trainer(tiny_llama, tmp_path, PAIRS, cls=DPOTrainer, trainer=parts, per_device_train_batch_size=2)
    trainer.before_weights_change(None)
    assert sizes == [2, 2, 1]


def test_new_rows_after_training_need_the_starting_weights_which_only_lora_keeps(tiny_llama, tmp_path):
    def trained(lora, later=()):
        model = add_lora(load_model(tiny_llama), use_dora=True) if lora else tiny_llama
        options = {"trainer": {"data_collator": None}, "max_steps": 2, "learning_rate": 1e-2}
        trainer, _ = make_trainer(model, tmp_path, PAIRS[:3], cls=DPOTrainer, **options)
        trainer.later_datasets = later
        trainer.train()
        return trainer

    foreseen = trained(lora=True, later=[PAIRS[3:]]).predict(PAIRS[3:]).predictions
    assert foreseen.shape == (2, 2) and abs(foreseen).min() > 1e-4
    np.testing.assert_array_equal(trained(lora=True).predict(PAIRS[3:]).predictions, foreseen)
    with pytest.raises(UserError, match="later_datasets"):
        trained(lora=False).predict(PAIRS[3:])


@pytest.mark.parametrize(
    ("cls", "rows", "message"),
    [
        (DPOTrainer, [{"input_ids": [1, 2]}], "A row needs prompt_ids, and this one has input_ids"),
        (DPOTrainer, [{**PAIRS[0], "chosen_ids": []}], "chosen_ids must be a list of one or more token ids"),
        (DPOTrainer, [{**PAIRS[0], "chosen_ids": [999]}], "labels holds ids from 999"),
        (DPOTrainer, iter(PAIRS), "need a length and an index"),
        (KTOTrainer, [{**unpaired(PAIRS)[0], "label": "yes"}], "label must be true or false"),
    ],
)
def test_bad_rows_are_explained(cls, rows, message, tiny_llama, tmp_path):
    trainer, _ = make_trainer(tiny_llama, tmp_path, rows, cls=cls, trainer={"data_collator": None}, max_steps=1)
    with pytest.raises(UserError, match=message):
        trainer.train()
