"""A LlamaTrainer as a Python user builds one: stock arguments, a list of rows and their own collator."""

import numpy as np

from paddle_trainers import LlamaTrainer, load_model
from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainerCallback, TrainingArguments


def collate(rows, left=False):
    def pad(key, fill):
        width = max(len(row[key]) for row in rows)
        gaps = [width - len(row[key]) for row in rows]
        padded = [
            np.pad(row[key], (gap, 0) if left else (0, gap), constant_values=fill)
            for row, gap in zip(rows, gaps, strict=True)
        ]
        return paddle.to_tensor(np.array(padded, dtype="int64"))

    rows = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in rows]
    return {"input_ids": pad("input_ids", 0), "labels": pad("labels", -100), "attention_mask": pad("attention_mask", 0)}


class Recorder(TrainerCallback):
    """Keeps each step's gradients and every log."""

    def __init__(self):
        self.gradients, self.logs = [], []

    def on_optimizer_begin(self, args, state, control, model=None, **kwargs):
        self.gradients.append(gradients_of(model))

    def on_log(self, args, state, control, logs=None, **kwargs):
        self.logs.append(dict(logs))

    def column(self, key):
        return [logs[key] for logs in self.logs if key in logs]


def gradients_of(model):
    return {name: p.grad.numpy() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(first, second, tolerance=1e-4):
    assert first.keys() == second.keys() and first
    for name in first:
        assert np.abs(first[name] - second[name]).max() <= tolerance * max(np.abs(second[name]).max(), 1e-3), name


def make_trainer(model, output_dir, rows=None, *, own=None, trainer=None, cls=LlamaTrainer, **arguments):
    """`own` are our settings, set as attributes on the stock arguments; `trainer` goes to the constructor."""
    defaults = {"logging_steps": 1, "save_strategy": "no", "learning_rate": 1e-3, "report_to": "none"}
    args = TrainingArguments(output_dir=str(output_dir), **{**defaults, **arguments})
    vars(args).update({"threads": 1, **(own or {})})
    model = model if isinstance(model, paddle.nn.Layer) else load_model(model)
    options = {"data_collator": collate, "train_dataset": rows, "eval_dataset": rows, **(trainer or {})}
    recorder = Recorder()
    built = cls(model=model, args=args, **options)
    built.add_callback(recorder)
    return built, recorder


def reference_loss(model, rows, smoothing=0.0):
    """The mean over all target tokens, from the stock model on one unpadded row at a time. Leaves its gradient."""
    count, total = sum(label != -100 for row in rows for label in row["labels"]), 0
    for row in rows:
        log_probabilities = paddle.nn.functional.log_softmax(model(paddle.to_tensor([row["input_ids"]]))[0][0])
        for position, label in enumerate(row["labels"]):
            if label != -100:
                here = log_probabilities[position]
                total = total - (1 - smoothing) * here[label] - smoothing * here.mean()
    (total / count).backward()
    return float(total) / count
