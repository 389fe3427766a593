"""The clock here is a fake one, which moves only when the test's own code says so."""

import json
import re

import pytest

from paddle_trainers import load_model
from paddle_trainers.callbacks import AverageStatistical, BenchmarkCallback
from paddle_trainers.callbacks.step_line import step_line
from paddle_trainers.timing import HostMoment
from tests import tiny
from tests.runs import curve, finetune
from tests.trainers.support import collate, make_trainer

ORIGINAL_LINE = (
    r"global step (\d+) / (\d+), loss: \d+\.\d{6}, avg_reader_cost: (\d+\.\d{5}) sec, "
    r"avg_batch_cost: (\d+\.\d{5}) sec, avg_samples: (\d+\.\d{5}), ips: (\d+\.\d{5}) sample/sec"
)
ROWS = [{"input_ids": [5] * length, "labels": [6] * length} for length in (10, 100)]


def timed_trainer(model, folder, **arguments):
    """Reading a batch takes 1 s, an update 3 s, and every log, evaluation and save 1000 s."""
    from paddlenlp.trainer import TrainerCallback

    now = [0.0]

    def wait(seconds):
        now[0] += seconds

    class Slow(TrainerCallback):
        def on_optimizer_begin(self, *arguments, **named):
            wait(3)

        def on_log(self, *arguments, **named):
            wait(1000)

        on_evaluate = on_log
        on_save = on_log
        on_step_end = on_log

    def slow_collate(rows):
        wait(1)
        return collate(rows)

    options = {"callbacks": [Slow()], "data_collator": slow_collate}
    trainer, _ = make_trainer(model, folder, ROWS, trainer=options, **arguments)
    trainer.clock.now = lambda: HostMoment(now[0])
    return trainer


@pytest.mark.parametrize("fast", [True, False])
def test_speed_counts_real_tokens_and_leaves_out_logs_evaluation_and_saving(tiny_llama, tmp_path, capsys, fast):
    intervals = {"evaluation_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    timed_trainer(tiny_llama, tmp_path, own={"fast_path": fast}, max_steps=4, logging_steps=2, **intervals).train()
    output = capsys.readouterr().out
    lines = [line for line in output.splitlines() if "loss:" in line or "ips:" in line]
    assert len(lines) == 2 and "train epoch: 4, epoch_cost: 4.00000 s" in output
    for step, line in zip((2, 4), lines, strict=True):
        match = re.fullmatch(ORIGINAL_LINE + r", ppl: [\d.]+, tokens_per_second: ([\d.]+), peak_memory: \d+ MB", line)
        assert list(map(float, match.groups())) == [step, 4, 1, 4, 2, 0.5, 110 / 4]
    record = json.loads((tmp_path / "benchmark.json").read_text())
    assert (record["ips"], record["tokens_per_second"]) == (0.5, 110 / 4)


def test_accumulation_and_a_resume_leave_the_speed_right(tiny_llama, tmp_path, capsys):
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 10}
    timed_trainer(tiny_llama, tmp_path, save_strategy="steps", save_steps=9, **settings).train()
    resumed = timed_trainer(tiny_llama, tmp_path, **settings)
    resumed.train(str(tmp_path / "checkpoint-9"))
    speeds = re.findall(ORIGINAL_LINE, capsys.readouterr().out)
    assert [int(line[0]) for line in speeds] == [*range(1, 11), 10]
    assert {tuple(map(float, line[2:])) for line in speeds} == {(2, 5, 2, 0.4)}


def test_it_works_on_paddlenlps_own_trainer(tiny_llama, tmp_path, capsys):
    from paddlenlp.trainer import Trainer, TrainingArguments

    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    args = TrainingArguments(str(tmp_path), max_steps=2, logging_steps=1, report_to="none", disable_tqdm=True, **split)
    model = load_model(tiny_llama)
    rows = tiny.token_rows([3, 4, 5, 6])
    Trainer(model, args=args, data_collator=collate, train_dataset=rows, callbacks=[BenchmarkCallback()]).train()
    assert [(line[0], line[4]) for line in re.findall(ORIGINAL_LINE, capsys.readouterr().out)] == [
        ("1", "2.00000"),
        ("2", "2.00000"),
    ]


def test_on_a_gpu_the_line_has_the_originals_memory_fields():
    logs = dict.fromkeys(
        ("loss", "ppl", "avg_reader_cost", "avg_batch_cost", "avg_samples", "ips", "tokens_per_second"), 1.0
    )
    line = step_line(1, 2, {**logs, "max_mem_reserved_mb": 9120.2, "peak_memory_mb": 8344.0})
    assert re.match(ORIGINAL_LINE + ", max_mem_reserved: 9120 MB, max_mem_allocated: 8344 MB, ppl", line)


@pytest.mark.cuda
def test_gpu_memory_comes_from_cuda(job, capsys):
    finetune(job)
    assert re.search(r"max_mem_reserved: [1-9]\d* MB", capsys.readouterr().out)


def test_the_benchmark_harness_flags(job, capsys):
    harness = {"fp16_opt_level": "O2", "device": "cpu", "recompute": False, "overwrite_output_dir": [], "seed": 7}
    run = finetune(job, **harness, dataloader_num_workers=1, benchmark=True, do_eval=True, save_steps=1, max_steps=14)
    lines = capsys.readouterr().out.splitlines()
    words = [line.split() for line in lines if "ips:" in line]
    assert [float(line[line.index("ips:") + 1]) for line in words] == pytest.approx(curve(run, "ips"), abs=1e-4)
    speed = json.loads((run / "benchmark.json").read_text())["tokens_per_second"]
    assert lines[-2:] == [f"Effective_Tokens_per_second: {speed:.2f}", "Benchmark done."] and len(words) == 14
    assert not curve(run, "eval_loss") and not list(run.rglob("*.safetensors"))


def test_average_statistical():
    average = AverageStatistical()
    assert average.get_average() == average.get_average_per_sec() == 0
    average.record(3.0, 2)
    average.record(1.0, 6)
    average.record(0.5)
    assert (average.get_average(), average.get_average_per_sec()) == (0.5, 2)
    assert (average.get_total_cnt(), average.get_total_time()) == (9, 4.5)
    average.reset()
    assert average.get_total_cnt() == average.get_total_time() == 0
