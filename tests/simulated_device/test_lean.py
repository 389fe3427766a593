"""Counted work on the device: a GPU waits at every read, and Python pays for every upload and kernel."""

from functools import partial
from unittest import mock

import numpy as np
import pytest

from paddle_trainers import load_model
from paddle_trainers.callbacks import BenchmarkCallback
from paddle_trainers.checkpoint import manifest
from paddle_trainers.checkpoint.checkpointer import Checkpointer
from paddle_trainers.cli.main import main
from paddle_trainers.framework import paddle
from paddle_trainers.generation.fast_decoders import FastDecoder
from paddle_trainers.generation.search import Search, generate
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.kernels.operands import AttentionHeads, AttentionOptions, Spans
from paddle_trainers.runners import token_loss
from paddle_trainers.runners.fast_model import FastLanguageModel
from tests import tiny, tiny_seq2seq, tiny_tasks
from tests.faults import stop_at
from tests.runs import finetune, weights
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
        (1, {"dataloader_num_workers": 1}),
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
    assert counts.kernels <= (110 if search else 74)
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


def test_a_step_keeps_to_its_budget_of_uploads_and_kernels(gpu, long_job):
    """Of two layers and two micro-batches. The stand-ins' backward passes are most of the kernels."""
    (counts,) = gpu.call(1, work_of_a_step, long_job)
    assert counts.uploads <= 21
    assert counts.kernels <= 660


def sums_of_squares_in_a_step(settings):
    ops = kernels_for("bfloat16")
    with (
        mock.patch.object(ops, "sum_of_squares", wraps=ops.sum_of_squares) as ours,
        mock.patch("paddle.nn.clip._squared_l2_norm") as paddles,
    ):
        finetune(settings, max_steps=1, max_grad_norm=1e-3)
    return ours.call_count + paddles.call_count


@pytest.mark.parametrize("sharding", ["", "stage2"])
def test_the_gradient_norm_is_computed_once(gpu, long_job, sharding):
    assert gpu.call(2, sums_of_squares_in_a_step, {**long_job, "sharding": sharding}) == [1, 1]


def collectives_by_backward_pass(settings):
    """How many each of a step's backward passes starts."""
    backward = paddle.autograd.backward
    started = []

    def counted(*arguments):
        with counting() as counts:
            backward(*arguments)
        started.append(counts.collectives)

    kernels_for("bfloat16")
    with mock.patch.object(paddle.autograd, "backward", counted):
        finetune(settings, max_steps=1)
    return started


def test_gradients_are_sent_during_the_last_backward_pass(gpu, long_job):
    for *earlier, last in gpu.call(2, collectives_by_backward_pass, long_job):
        assert not any(earlier)
        assert last > 5


def work_of(function, *arguments):
    kernels_for("bfloat16")
    with counting() as counts:
        function(*arguments)
    return counts


def test_generate_uploads_half_precision_weights_and_export_none(gpu, job, tmp_path):
    job["model_name_or_path"] = tiny.write_model(tmp_path / "base", hidden_size=256)
    half_bytes = sum(array.nbytes for array in weights(job["model_name_or_path"]).values()) // 2
    run = str(finetune(job, lora=True, lora_rank=1, max_steps=1))
    (generating,) = gpu.call(1, work_of, main, ["generate", run, "--prompt", "red", "--tgt_length", "2"])
    assert half_bytes <= generating.uploaded_bytes < 1.2 * half_bytes
    (exporting,) = gpu.call(1, work_of, main, ["export", run, "--to", str(tmp_path / "merged")])
    assert (exporting.uploads, exporting.kernels) == (0, 0)
    assert weights(tmp_path / "merged").keys() == weights(job["model_name_or_path"]).keys()


def work_of_checkpoints(settings):
    """The bytes that a save reads from the device, and the files that a resume hashes and the bytes it uploads."""
    work = {}

    def measure(name):
        method = getattr(Checkpointer, name)
        return mock.patch.object(Checkpointer, name, lambda *given: work.update({name: work_of(method, *given)}))

    with measure("save_checkpoint"):
        stop_at(1, settings)
    with (
        measure("load_training_state"),
        mock.patch.object(manifest, "describe_file", wraps=manifest.describe_file) as hashed,
    ):
        finetune(settings, max_steps=2)
    files = [call.args[0].name for call in hashed.call_args_list]
    return work["save_checkpoint"].read_bytes, work["load_training_state"].uploaded_bytes, files


def test_a_rank_saves_checks_and_resumes_its_own_bytes_once(gpu, long_job, tmp_path):
    long_job |= {
        "sharding": "stage1",
        "max_steps": 2,
        "model_name_or_path": tiny.write_model(tmp_path / "base", hidden_size=256),
    }
    by_rank = gpu.call(2, work_of_checkpoints, long_job)
    sizes = {path.name: path.stat().st_size for path in (long_job["output_dir"] / "checkpoint-1").iterdir()}
    for rank, (saved, loaded, hashed) in enumerate(by_rank):
        shard = f"optimizer-{rank}.safetensors"
        assert saved == pytest.approx(sizes[shard] + (rank == 0) * sizes["model.safetensors"], rel=0.03)
        assert loaded == pytest.approx(sizes[shard], rel=0.03)
        assert [name for name in hashed if name.startswith("optimizer")] == [shard]
