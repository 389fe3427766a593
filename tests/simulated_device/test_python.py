"""Split models from Python, with PaddleNLP's own TrainingArguments."""

from copy import copy

import numpy as np
import pytest

from paddle_trainers import LlamaTrainer, load_model
from paddle_trainers.checkpoint.split_model import load_part
from paddle_trainers.data.batching.batches import IGNORE_INDEX, ROW_ENDS
from tests import tiny
from tests.simulated_device.scenarios import write_llama

# isort: split
from paddlenlp.trainer import TrainingArguments


def arguments(output_dir, **changes):
    batch = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    return TrainingArguments(str(output_dir), learning_rate=3e-3, max_steps=1, **batch, **quiet, **changes)


def joined(rows):
    lengths = [len(row["input_ids"]) for row in rows]
    return {
        **{key: [token for row in rows for token in row[key]] for key in ("input_ids", "labels")},
        "position_ids": [position for length in lengths for position in range(length)],
        ROW_ENDS: np.repeat(np.cumsum(lengths), lengths).tolist(),
    }


def losses_before_and_after_training(folder, output_dir, **mode):
    args = arguments(output_dir, **mode)
    loading = copy(args)
    vars(loading).update(model_name_or_path=str(folder), revision=None, continue_training=True)
    vars(loading).update(max_length=64, use_flash_attention=False)
    model = load_part(loading, "float32") if mode else load_model(folder)
    rows = [joined(tiny.token_rows([3, 9], seed)) for seed in range(3)]
    trainer = LlamaTrainer(model=model, args=args, train_dataset=rows, eval_dataset=rows)
    return [trainer.evaluate()["eval_loss"], trainer.train().training_loss, trainer.evaluate()["eval_loss"]]


def test_a_pipeline_evaluates_joined_rows_before_and_after_training(gpu, tmp_path):
    folder = write_llama(tmp_path / "base")
    wanted = losses_before_and_after_training(folder, tmp_path / "alone")
    for found in gpu.call(2, losses_before_and_after_training, folder, tmp_path / "run", pipeline_parallel_degree=2):
        assert found == pytest.approx(wanted, rel=1e-5)


class OwnLoss(LlamaTrainer):
    def compute_loss(self, model, inputs, return_outputs=False):
        return super().compute_loss(model, inputs)


def own_loss_with_an_unlabelled_row(folder, output_dir, **mode):
    rows = tiny.token_rows([3, 9])
    unlabelled = {**rows[1], "labels": [IGNORE_INDEX] * len(rows[1]["labels"])}
    args = arguments(output_dir, per_device_eval_batch_size=1, **mode)
    args.learning_rate = 0.0
    trainer = OwnLoss(model=load_model(folder), args=args, train_dataset=rows, eval_dataset=[rows[0], unlabelled])
    trainer.train()
    return trainer.evaluate()["eval_loss"]


def test_a_rank_without_labels_keeps_step_in_stage_3(gpu, tiny_llama, tmp_path):
    wanted = own_loss_with_an_unlabelled_row(tiny_llama, tmp_path / "alone")
    found = gpu.call(2, own_loss_with_an_unlabelled_row, tiny_llama, tmp_path / "run", sharding="stage3")
    assert found == pytest.approx([wanted] * 2, rel=1e-5)


def make_trainer(folder, output_dir, **mode):
    LlamaTrainer(model=load_model(folder), args=arguments(output_dir, **mode))


def test_a_whole_model_under_tensor_parallelism_gets_a_notice(gpu, tiny_llama, tmp_path):
    gpu.call(2, make_trainer, tiny_llama, tmp_path, tensor_parallel_degree=2)
    assert "notice: tensor_parallel_degree has no effect" in gpu.output
