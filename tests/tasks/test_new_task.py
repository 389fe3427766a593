"""A new objective is one Task. The loops, the checkpoints and the command need no change for it."""

from dataclasses import replace

import numpy as np
import pytest

from paddle_trainers import AdapterTrainer, LlamaTrainer, load_model
from paddle_trainers.config.task_names import FINETUNE_TASKS
from paddle_trainers.jobs.build import RECIPES, Recipe
from paddle_trainers.jobs.language_model import causal_lm_inputs
from paddle_trainers.tasks.causal_lm import CausalLMTask
from paddle_trainers.totals import Totals
from tests import tiny
from tests.faults import assert_same_run, stop_at
from tests.runs import curve, finetune
from tests.trainers.support import assert_same_gradients, gradients_of, make_trainer, reference_loss


class RowMeanTask(CausalLMTask):
    """Each row counts the same, however long its answer is."""

    has_perplexity = False

    def count(self, batch):
        counts = super().count(batch)
        return replace(counts, supervised=counts.rows)

    def run_model(self, batch, options):
        totals = Totals()
        likeliest = []
        for index in range(len(batch["labels"])):
            row = {name: values[index : index + 1] for name, values in batch.items()}
            weight = 1 / super().count(row).supervised
            sums, tokens = super().run_model(row, replace(options, scale=options.scale and options.scale * weight))
            totals += replace(sums, objective=sums.objective * weight, nll=sums.nll * weight)
            likeliest.append(tokens)
        return totals, np.concatenate(likeliest)


class RowMeanTrainer(LlamaTrainer):
    task_type = RowMeanTask


@pytest.mark.parametrize(("batch_size", "accumulation"), [(4, 1), (1, 4), (3, 2)])
def test_its_loss_and_gradient_follow_its_formula_under_any_split(tiny_llama, tmp_path, batch_size, accumulation):
    rows = tiny.token_rows([1, 9, 3, 14])
    stock = load_model(tiny_llama)
    expected = np.mean([reference_loss(stock, [row]) for row in rows])
    gradients = {name: gradient / len(rows) for name, gradient in gradients_of(stock).items()}
    split = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    trainer, recorder = make_trainer(tiny_llama, tmp_path, rows, cls=RowMeanTrainer, max_steps=1, **split)
    before = trainer.evaluate()
    assert before["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert "eval_ppl" not in before
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)
    assert_same_gradients(recorder.gradients[0], gradients)


def test_with_a_recipe_the_command_runs_it_and_resumes_it(job, tmp_path, monkeypatch):
    usual = finetune(job, output_dir=tmp_path / "usual")
    monkeypatch.setitem(RECIPES, "causal_lm", Recipe(causal_lm_inputs, RowMeanTrainer, AdapterTrainer))
    job |= {"do_eval": True, "eval_with_do_generation": True}
    whole = finetune(job, output_dir=tmp_path / "whole")
    stop_at(2, job)
    assert_same_run(finetune(job), whole)
    assert curve(whole, "loss")[0] != pytest.approx(curve(usual, "loss")[0], rel=1e-4)


def test_every_task_of_the_command_has_a_recipe():
    assert set(RECIPES) == set(FINETUNE_TASKS)
