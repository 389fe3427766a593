"""A pair's prompt runs once on the fast path, and gives what two whole rows give on the stock path."""

import numpy as np
import pytest

from paddle_trainers import add_lora, load_model
from paddle_trainers.data.batching.answers import PairCollator, answer_rows
from paddle_trainers.models.tensors import assign
from paddle_trainers.runners import answers, causal_lm, token_loss
from paddle_trainers.runners.fast_model import FastLanguageModel
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.runners.transformer import TransformerStack
from tests.references import family_cases
from tests.tiny_preferences import token_pairs
from tests.trainers.support import assert_same_gradients, gradients_of

ROWS = answer_rows(PairCollator(0)(token_pairs()))
WEIGHTS = np.random.RandomState(0).normal(size=(len(ROWS), 2))


def log_probs_and_gradients(model, parts, **options):
    """Of the weighted sum of the log-probabilities. `parts` are the rows and answers that run together."""
    model.clear_gradients()
    found = np.zeros_like(WEIGHTS)
    for rows, sides in parts:
        weights = WEIGHTS[rows, sides]
        own = [row[sides] for row in ROWS[rows]]
        found[rows, sides], _ = answers.run(
            model, own, ForwardOptions(0.1, **options), lambda group, _, w=weights: w[group]
        )
    return found, gradients_of(model)


def assert_paths_agree(model, **options):
    # In a padded batch, LongRoPE would give every sequence the frequencies of the longest.
    singly = [(slice(row, row + 1), slice(side, side + 1)) for row in range(len(ROWS)) for side in (0, 1)]
    wanted, wanted_gradients = log_probs_and_gradients(model, singly, fast=False)
    found, gradients = log_probs_and_gradients(model, [(slice(None), slice(None))], **options)
    np.testing.assert_allclose(found, wanted, rtol=2e-5)
    assert_same_gradients(gradients, wanted_gradients, 5e-4)


@pytest.mark.parametrize("case", family_cases.CASES)
def test_every_family_agrees_with_its_stock_model(case, tmp_path):
    assert_paths_agree(load_model(family_cases.write_model(tmp_path, case)))


@pytest.mark.parametrize(
    "lora",
    [None, {}, {"use_dora": True}, {"target_modules": ["q_proj", "lm_head"]}, {"trainable_token_indices": [0, 7]}],
    ids=["all weights", "lora", "dora", "lora on the head", "token rows"],
)
def test_in_groups_and_chunks_and_recomputed_the_gradient_is_the_same(lora, tiny_llama, monkeypatch):
    model = load_model(tiny_llama)
    if lora is not None:
        add_lora(model, **lora)
        for parameter in (each for each in model.parameters() if not each.stop_gradient):
            assign(parameter, parameter.numpy() + 0.05 * np.random.RandomState(0).normal(size=parameter.shape))
    logit_rows = []
    original = FastLanguageModel.uncapped_logits
    monkeypatch.setattr(FastLanguageModel, "uncapped_logits", lambda *a: logit_rows.append(len(a[1])) or original(*a))
    monkeypatch.setattr(token_loss, "CPU_LOGITS", 258 * 8)
    monkeypatch.setattr(causal_lm, "causal_lm_group_tokens", lambda width, frozen: 40)
    assert_paths_agree(model, recompute=True)
    assert max(logit_rows) <= 8


def test_what_two_answers_share_runs_once(tiny_llama, monkeypatch):
    embedded = []
    original = TransformerStack.embed
    monkeypatch.setattr(TransformerStack, "embed", lambda *a: embedded.append(len(a[1])) or original(*a))
    answers.log_probs(load_model(tiny_llama), ROWS[:1], ForwardOptions())
    # The prompt, the answers' common start, and the rest of each but its last token.
    assert embedded == [17 + 4 + 8 + 11]
