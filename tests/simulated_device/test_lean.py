"""Counted work on the device: a GPU waits at every read, and Python pays for every upload and kernel."""

from functools import partial
from unittest import mock

import numpy as np
import pytest

from paddle_trainers import load_model
from paddle_trainers.callbacks import BenchmarkCallback
from paddle_trainers.framework import paddle
from paddle_trainers.generation.fast_decoders import FastDecoder
from paddle_trainers.generation.search import Search, generate
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.kernels.operands import AttentionHeads, AttentionOptions, Spans
from paddle_trainers.runners import token_loss
from paddle_trainers.runners.fast_model import FastLanguageModel
from tests import tiny, tiny_seq2seq, tiny_tasks
from tests.runs import finetune
from tests.simulated_device.counters import counting, so_far

BF16 = {"bf16": True, "fp16_opt_level": "O2"}


def work_of_a_step(settings, logits_at_once=2**27):
    """From the beginning of the second step to that of the third, with no log line between."""
    marks = []
    with (
        mock.patch.object(BenchmarkCallback, "on_step_begin", lambda *_, **__: marks.append(so_far())),
        mock.patch.object(token_loss, "GPU_LOGITS", logits_at_once),
    ):
        finetune(settings, max_steps=3, logging_steps=100)
    return marks[2] - marks[1]


@pytest.fixture
def long_job(job, tmp_path):
    return {**job, **BF16, "dataset_name_or_path": tiny.write_data(tmp_path / "data", train=48)}


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (1, {}),
        (1, {"lora": True, "recompute": True}),
        (1, {"fast_path": False}),
        (2, {}),
        (2, {"sharding": "stage1"}),
        (2, {"sequence_parallel_size": 2}),
    ],
    ids=str,
)
def test_a_step_reads_at_most_twice_and_never_synchronizes(gpu, long_job, ranks, changes):
    settings = {**long_job, **changes, "gradient_accumulation_steps": 3}
    for counts in gpu.call(ranks, work_of_a_step, settings, logits_at_once=2000):
        assert 1 <= counts.reads <= 2
        assert counts.syncs == 0


def test_the_other_trainers_read_at_most_twice(gpu, job, tmp_path):
    t5 = {"task": "seq2seq", "model_name_or_path": tiny_seq2seq.write_model(tmp_path / "t5", "t5")}
    bert = {
        "task": "classification",
        "model_name_or_path": tiny_tasks.write_encoder(tmp_path / "bert"),
        "dataset_name_or_path": tiny_tasks.write_data(tmp_path / "labelled", "single_label"),
    }
    del job["tgt_length"]
    for name, changes in {"t5": t5, "bert": bert}.items():
        (counts,) = gpu.call(1, work_of_a_step, {**job, **BF16, **changes, "output_dir": tmp_path / f"{name}-run"})
        assert 1 <= counts.reads <= 2, name


def work_of_a_token(folder, **search):
    model = load_model(folder, dtype="bfloat16")
    model.eval()
    decoder = FastDecoder(FastLanguageModel.of(model, "bfloat16"))

    def work(tokens):
        with counting() as counts:
            generate(decoder, [[5, 6, 7], [8, 9]], Search(tokens, stop_ids=[], **search))
        return counts

    work(2)
    return work(5) - work(4)


@pytest.mark.parametrize("search", [{}, {"top_k": 0, "top_p": 0.8, "no_repeat_ngram_size": 1}], ids=str)
def test_a_decoded_token_takes_three_uploads_and_reads_only_itself(gpu, tiny_llama, search):
    (counts,) = gpu.call(1, partial(work_of_a_token, **search), tiny_llama)
    assert counts.uploads <= 3
    assert (counts.reads, counts.read_bytes) == (1, 2 * 8)


def work_of_attention(dtype, row_count):
    """Of an encoder, of T5, of a sliding window, and of a shard of sequence parallelism: each in a second layer."""
    ops = kernels_for(dtype)
    heads = AttentionHeads(4, 2, 8)
    queries = Spans(np.resize([3, 9, 14], row_count))
    keys = Spans(queries.lengths + 4)
    qkv = paddle.ones([queries.tokens, heads.qkv_width], dtype)
    q = paddle.ones([queries.tokens, heads.query_width], dtype)
    kv = paddle.ones([keys.tokens, heads.kv_width], dtype)
    bias = paddle.ones([4, 9], dtype)
    calls = [
        partial(ops.general_attention, q, kv, queries, keys, heads, AttentionOptions(1.0)),
        partial(ops.general_attention, q, kv, queries, keys, heads, AttentionOptions(1.0), bias),
        partial(ops.attention, qkv, queries, heads, AttentionOptions(1.0, causal=True, window=4)),
        partial(ops.general_attention, q, kv, queries, keys, heads, AttentionOptions(1.0, causal=True)),
    ]
    work = []
    for call in calls:
        call()
        with counting() as counts:
            call()
        work.append((counts.kernels, counts.uploads, counts.reads))
    return work


def work_of_few_and_many_rows():
    return [[work_of_attention(dtype, rows) for rows in (3, 30)] for dtype in ("float32", "bfloat16", "float16")]


def test_attention_does_no_more_for_more_rows(gpu):
    (by_precision,) = gpu.call(1, work_of_few_and_many_rows)
    assert gpu.output == ""  # so every fused op passed its probe, in each precision
    for few_rows, many_rows in by_precision:
        assert few_rows == many_rows
        assert {(uploads, reads) for _, uploads, reads in many_rows} == {(0, 0)}
