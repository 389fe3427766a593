"""What a run expects of its memory, before its model loads."""

import json
import mmap
import os
import re
import resource
import subprocess
import sys
from types import SimpleNamespace

import pytest

from paddle_trainers import cgroups
from paddle_trainers.cli.finetune import parse
from paddle_trainers.cli.main import main
from paddle_trainers.framework import paddle
from paddle_trainers.jobs.build import build_job
from paddle_trainers.jobs.memory import check, limits
from paddle_trainers.jobs.memory.limits import Limit
from tests import runs, tiny, tiny_seq2seq, tiny_tasks
from tests.faults import during_step
from tests.references import family_cases

MIB = 2**20
LLAMA_8B = {
    **tiny.CONFIG,
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
}
PARAMETERS = 8_030_261_248  # as published for Llama 3.1 8B
IN_TABLES = 2 * 128256 * 4096
LORA_PARAMETERS = 20_971_520  # as peft prints for rank 8 on all linear layers
PAR_BN_PARAMETERS = 32 * (2 * 4096 * 2048 + 4096 + 2048)


@pytest.fixture
def large_job(job, tmp_path):
    """Its model has no weights, so nothing here can load it."""
    folder = tmp_path / "large"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    tiny.write_tokenizer(folder)
    return {**job, "model_name_or_path": folder}


def figures(output):
    """The number on each line, by the line's first word."""
    found = re.findall(r"^ *(\w+)[^\d\n]*(\d[\d,]*)", output, re.MULTILINE)
    return {name: int(number.replace(",", "")) for name, number in found}


@pytest.mark.parametrize(
    ("changes", "weights", "state"),
    [
        ({}, 4 * PARAMETERS, 8 * PARAMETERS),
        ({"adafactor": True}, 4 * PARAMETERS, 0),
        ({"adapter": "par_bn"}, 2 * PARAMETERS + 4 * PAR_BN_PARAMETERS, 8 * PAR_BN_PARAMETERS),
        ({"lora": True}, 2 * PARAMETERS + 4 * LORA_PARAMETERS, 8 * LORA_PARAMETERS),
        (
            {"lora": True, "weight_quantize_algo": "nf4"},
            4.5 / 8 * (PARAMETERS - IN_TABLES) + 2 * IN_TABLES + 4 * LORA_PARAMETERS,
            8 * LORA_PARAMETERS,
        ),
    ],
)
def test_a_dry_run_counts_the_weights_and_writes_nothing(large_job, changes, weights, state, capsys):
    run = runs.finetune(large_job, **changes, dry_run=True, check_memory=False)
    printed = figures(capsys.readouterr().out)
    assert printed["weights"] == pytest.approx(weights / MIB, abs=2)
    assert printed["optimizer"] == pytest.approx(state / MIB, abs=1)
    assert not run.exists()


def assert_adapters_are_counted(job, monkeypatch, **changes):
    setups = []
    monkeypatch.setattr(check, "_require_fit", lambda args, setup, budget: setups.append(setup))
    model = build_job(parse(runs.flags(job | changes))).trainer.model
    weights = {name: weight for name, weight in model.named_parameters() if not name.startswith("heads.")}
    trained = sum(int(weight.size) for weight in weights.values() if not weight.stop_gradient)
    frozen = sum(int(weight.size) for name, weight in weights.items() if weight.stop_gradient and ".adapters." in name)
    assert setups[0].model.adapters == (trained, frozen)


@pytest.mark.parametrize(
    "changes",
    [
        {"lora": True, "rank_pattern": "q_proj=64", "weight_quantize_algo": "nf4"},
        {"lora": True, "lora_target_modules": ["embed_tokens", "lm_head", "k_proj"], "use_dora": True},
        {"lora": True, "modules_to_save": ["down_proj", "norm"], "trainable_token_indices": [5, 6]},
        {"adapter": "lora", "adapter_options": "rank=3"},
        {"adapter": "scaled_par_bn"},
        {"adapter": "double_seq_bn", "adapter_options": "ln_before=true,ln_after=true,scaling=channel"},
    ],
    ids=str,
)
def test_the_estimate_counts_the_weights_that_are_trained(job, changes, monkeypatch):
    assert_adapters_are_counted(job, monkeypatch, **changes, train_untrained_tokens=False)


@pytest.mark.parametrize("case", family_cases.CASES)
def test_it_counts_them_in_every_family(case, job, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    folder.mkdir()
    family_cases.write_model(folder, case)
    tiny.write_tokenizer(folder)
    job |= {"model_name_or_path": folder, "train_untrained_tokens": False}
    assert_adapters_are_counted(job, monkeypatch, lora=True, trainable_token_indices=5)


def test_it_counts_them_beside_a_head(job, tmp_path, monkeypatch):
    job |= labelled_job(job, tmp_path)
    assert_adapters_are_counted(job, monkeypatch, lora=True)
    assert_adapters_are_counted(job, monkeypatch, adapter="seq_bn", adapter_options="use_gating=true")
    runs.finetune(job, lora=True, modules_to_save="heads.default", dry_run=True)


def test_it_counts_loaded_stacked_and_fused_adapters(job, tmp_path, monkeypatch):
    job |= {"max_steps": 1, "train_untrained_tokens": False}
    lora = runs.finetune(job, lora=True, lora_rank=3, modules_to_save="norm", output_dir=tmp_path / "lora")
    first = runs.finetune(job, adapter="seq_bn", output_dir=tmp_path / "first")
    second = runs.finetune(job, adapter="double_seq_bn", output_dir=tmp_path / "second")
    assert_adapters_are_counted(job, monkeypatch, lora_path=lora)
    assert_adapters_are_counted(job, monkeypatch, model_name_or_path=lora)
    assert_adapters_are_counted(job, monkeypatch, model_name_or_path=first)
    assert_adapters_are_counted(job, monkeypatch, model_name_or_path=first, adapter="par_bn", adapter_name="top")
    assert_adapters_are_counted(job, monkeypatch, fuse_adapters=[str(first), str(second)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora": True, "weight_quantize_algo": "nf4", "modules_to_save": "down_proj"}, "whose weights are quantized"),
        ({"lora": True, "lora_target_modules": "nope"}, "No linear layer matches"),
        ({"lora": True, "modules_to_save": "nope"}, "No layer matches"),
        ({"lora": True, "rank_pattern": "nope=4"}, "No layer with LoRA matches"),
        ({"lora": True, "continue_training": False}, "random weights"),
        ({"adapter": "seq_bn", "adapter_options": "use_gating=true"}, "later tokens"),
    ],
)
def test_a_dry_run_refuses_the_adapters_that_the_real_run_does(job, changes, message, capsys):
    runs.finetune(job, **changes, check_memory=False, status=2)
    real = capsys.readouterr().err
    runs.finetune(job, **changes, dry_run=True, status=2)
    assert capsys.readouterr().err == real
    assert message in real


def test_the_check_changes_no_random_number(job, tmp_path):
    job |= labelled_job(job, tmp_path) | {"lora": True, "lora_dropout": 0.1, "modules_to_save": "heads.default"}
    unchecked = runs.finetune(job, check_memory=False, output_dir=tmp_path / "unchecked")
    assert runs.curve(runs.finetune(job), "loss") == runs.curve(unchecked, "loss")


def labelled_job(job, root):
    del job["tgt_length"]
    data = tiny_tasks.write_data(root / "rows", "group")
    return {
        "task": "reranker",
        "model_name_or_path": tiny_tasks.write_encoder(root / "bert"),
        "dataset_name_or_path": data,
    }


@pytest.mark.parametrize(
    "changes",
    [
        lambda job, root: {},
        lambda job, root: {"max_steps": 2},
        lambda job, root: {"zero_padding": True, "max_length": 128},
        lambda job, root: {"task": "seq2seq", "model_name_or_path": tiny_seq2seq.write_model(root / "t5", "t5")},
        labelled_job,
    ],
    ids=["epochs", "steps", "packed", "seq2seq", "reranker"],
)
def test_a_dry_run_has_the_steps_and_tokens_of_the_real_one(job, changes, tmp_path, capsys):
    job |= changes(job, tmp_path)
    runs.finetune(job, dry_run=True)
    printed = figures(capsys.readouterr().out)
    record = json.loads((runs.finetune(job, benchmark_warmup_steps=0) / "benchmark.json").read_text())
    assert printed["steps"] == len(record["steps"]["loss"])
    assert printed["tokens"] == pytest.approx(record["tokens"]["real"], rel=0.002)  # negatives are drawn anew


@pytest.mark.parametrize(
    ("gibibytes", "advice"),
    [(70, "with adafactor=true."), (20, "with lora=true."), (8, "with lora=true, weight_quantize_algo=nf4.")],
)
def test_a_run_that_cannot_fit_is_refused_with_settings_that_do(large_job, gibibytes, advice, monkeypatch, capsys):
    monkeypatch.setattr(check._Budget, "here", lambda: check._Budget(Limit(gibibytes * 2**30, "the limit"), 600 * MIB))
    runs.finetune(large_job, status=2)
    error = capsys.readouterr().err
    assert f"the limit allows {gibibytes * 1024:,} MiB" in error
    assert advice in error
    runs.finetune(large_job, dry_run=True, **dict(re.findall(r"(\w+)=(\w+)", advice)))


def test_ulimit_is_a_limit(large_job):
    def limit_addresses():
        resource.setrlimit(resource.RLIMIT_AS, (12 * 2**30, 12 * 2**30))

    command = [sys.executable, runs.SCRIPT, *runs.flags({**large_job, "lora": True})]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_addresses)
    assert done.returncode == 2
    assert re.fullmatch(r"error: This run needs about 1\d,\d+ MiB, and .*\n", done.stderr)
    if limits.host_limit().size > 12 * 2**30:
        found = re.search(r"ulimit -v \(12,288 MiB, less ([\d,]+) MiB that .*\) allows ([\d,]+) MiB", done.stderr)
        assert sum(int(size.replace(",", "")) for size in found.groups()) == pytest.approx(12288, abs=1)


RESERVED = """
import resource, psutil, paddle_trainers.parallel.process, numpy
resource.setrlimit(resource.RLIMIT_DATA, (2**44, 2**44))
before = psutil.Process().memory_info().data
import pyarrow
pyarrow.allocate_buffer(1000)
paddle_trainers.parallel.process.keep_freed_memory()
print((psutil.Process().memory_info().data - before) // 2**20)
"""


@pytest.mark.parametrize(("own", "least", "most"), [({}, 0, 200), ({"MIMALLOC_ARENA_RESERVE": "512MiB"}, 512, 712)])
def test_no_allocator_reserves_a_ulimit_away_unless_the_user_says(own, least, most):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MIMALLOC_")}
    assert least < int(subprocess.check_output([sys.executable, "-c", RESERVED], env=environment | own)) < most


def test_a_run_that_nothing_makes_fit_is_told_the_least_it_takes(large_job, monkeypatch, capsys):
    monkeypatch.setattr(check._Budget, "here", lambda: check._Budget(Limit(2**30, "the limit"), 600 * MIB))
    runs.finetune(large_job, status=2)
    assert re.search(r"only to about 6,\d+ MiB. Choose a smaller model, lower max_length, or", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("line", "folder", "file"),
    [("0::/jobs/mine", "jobs", "memory.max"), ("9:memory:/jobs/mine", "memory/jobs", "memory.limit_in_bytes")],
)
def test_the_limit_of_a_control_group_above_is_shared_by_the_ranks(line, folder, file, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(f"3:cpu,cpuacct:/\n{line}\n")
    (tmp_path / folder / "mine").mkdir(parents=True)
    (tmp_path / folder / "mine" / file).write_text("max\n")
    (tmp_path / folder / file).write_text(f"{100 * MIB}\n")
    monkeypatch.setattr(cgroups, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(cgroups, "_GROUPS", tmp_path)
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=0))
    monkeypatch.setenv("PADDLE_LOCAL_SIZE", "2")
    assert limits.host_limit() == (50 * MIB, "a rank's share of the cgroup's limit")


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        ("0::/", {"memory.max": 100}, 150),
        ("0::/", {"memory.max": 100, "memory.swap.max": 20}, 120),
        ("9:memory:/", {"memory/memory.limit_in_bytes": 100, "memory/memory.memsw.limit_in_bytes": 110}, 110),
    ],
)
def test_a_control_group_has_only_the_swap_that_it_is_allowed(line, files, expected, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(line)
    (tmp_path / "memory").mkdir()
    for name, size in files.items():
        (tmp_path / name).write_text(f"{size * MIB}\n")
    monkeypatch.setattr(cgroups, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(cgroups, "_GROUPS", tmp_path)
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=50 * MIB))
    assert limits.host_limit() == (expected * MIB, "the cgroup's limit with its swap")


def test_a_model_that_only_the_stock_path_runs_trains_without_an_estimate(job, tmp_path, capsys):
    job["model_name_or_path"] = tiny.write_model(tmp_path / "alibi", alibi=True)
    runs.finetune(job, dry_run=True)
    assert "memory: not estimated" in capsys.readouterr().out
    assert len(runs.curve(runs.finetune(job, max_steps=1), "loss")) == 1


def activations(job, capsys, **changes):
    runs.finetune(job, **changes, dry_run=True, check_memory=False)
    return figures(capsys.readouterr().out)["activations"]


def test_the_stock_path_counts_its_padding(large_job, capsys):
    large_job |= {"pad_to_max_length": True, "max_length": 1024}
    stock = activations(large_job, capsys, fast_path=False)
    assert stock > 10 * activations(large_job, capsys, fast_path=False, pad_to_max_length=False)
    assert activations(large_job, capsys) == activations(large_job, capsys, pad_to_max_length=False)


def test_a_loss_that_compares_rows_counts_its_whole_batch_and_keeps_it(large_job, tmp_path, capsys):
    data = tmp_path / "queries"
    data.mkdir()
    row = {"query": "the pub " * 20, "positive": "by the river " * 20}
    (data / "train.json").write_text(f"{json.dumps(row)}\n" * 256)
    del large_job["tgt_length"]
    large_job |= {"task": "embedding", "dataset_name_or_path": data, "lora": True, "max_length": 256}
    small = activations(large_job, capsys, per_device_train_batch_size=32)
    assert activations(large_job, capsys, per_device_train_batch_size=256) == pytest.approx(8 * small, rel=0.01)
    runs.finetune(large_job, per_device_train_batch_size=256, status=2)
    assert "per_device_train_batch_size=1" not in capsys.readouterr().err


def test_a_gpu_refuses_all_weights_of_a_large_model_until_ranks_share_them(gpu, large_job):
    large_job |= {"bf16": True, "fp16_opt_level": "O2", "dry_run": True}
    gpu.finetune(1, large_job, status=2)
    assert "the GPU's memory allows 81,920 MiB" in gpu.output
    gpu.finetune(2, large_job, sharding="stage2")
    printed = figures(gpu.output)
    assert printed["weights"] + printed["gradients"] + printed["optimizer"] == pytest.approx(
        9 * PARAMETERS / MIB, abs=2
    )


class Greedy(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, dy):
        return paddle.empty([2**46])


def in_a_backward_pass():
    Greedy.apply(paddle.to_tensor([1.0], stop_gradient=False)).backward()


@pytest.mark.parametrize("allocate", [lambda: paddle.empty([2**46]), in_a_backward_pass, lambda: mmap.mmap(-1, 2**60)])
def test_running_out_of_memory_later_is_one_message(job, allocate, capsys):
    with during_step(2, allocate):
        runs.finetune(job, status=2)
    assert re.fullmatch("error: Out of memory.*\n", capsys.readouterr().err)


def failing_with(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("libmklml_intel.so: cannot make segment writable for relocation: Cannot allocate memory)"),
        RuntimeError("(error code is libmklml_intel.so: failed to map segment from shared object)"),
        ImportError("libarrow.so: failed to map segment from shared object"),
    ],
)
def test_so_is_a_library_for_which_there_is_no_room(job, error, monkeypatch, capsys):
    monkeypatch.setattr(paddle.base.core, "set_num_threads", failing_with(error))
    runs.finetune(job, status=2)
    assert re.fullmatch("error: Out of memory.*\n", capsys.readouterr().err)


def test_a_library_that_is_missing_is_not_called_out_of_memory(job, monkeypatch):
    monkeypatch.setattr(paddle.base.core, "set_num_threads", failing_with(RuntimeError("No such file")))
    with pytest.raises(RuntimeError, match="No such file"):
        runs.finetune(job)


@pytest.mark.parametrize(
    ("command", "flag", "advice"), [("generate", "--prompt", "--batch_size"), ("export", "--to", "--adapter")]
)
def test_each_command_has_its_own_advice(command, flag, advice, tiny_llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("paddle_trainers.checkpoint.loading._load", failing_with(MemoryError()))
    assert main([command, str(tiny_llama), flag, str(tmp_path / "new")]) == 2
    error = capsys.readouterr().err
    assert advice in error
    assert "recompute" not in error
