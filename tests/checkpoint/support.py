"""The outputs of tiny models on fixed rows, to compare one that was loaded or exported with its source."""

from paddle_trainers.framework import paddle
from tests import tiny_seq2seq
from tests.references import task_cases


def seq2seq_logits(model):
    row = tiny_seq2seq.token_rows()[-1]
    inputs = {"input_ids": [row["input_ids"]], "decoder_input_ids": [row["labels"]]}
    return model(**{key: paddle.to_tensor(ids) for key, ids in inputs.items()}, return_dict=True).logits.numpy()


def task_outputs(model, case):
    return model(**task_cases.batch(case)).numpy()
