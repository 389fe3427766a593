import random

import pytest

from paddle_trainers.bench.records.logs import read_log
from paddle_trainers.cli.main import main
from paddle_trainers.errors import UserError
from tests.bench.fakes import log_text, step_line


def read(tmp_path, text):
    (tmp_path / "train.log").write_bytes(text.encode("utf-8", "surrogateescape"))
    return read_log(tmp_path / "train.log")


def test_the_original_trainers_line_with_its_loggers_colours(tmp_path):
    [run] = read(
        tmp_path,
        "\x1b[32m[2024-05-01 10:00:00,123] [    INFO]\x1b[0m - global step 12 / 500, loss: 1.234567, "
        "avg_reader_cost: 0.00123 sec, avg_batch_cost: 0.45678 sec, avg_samples: 8.00000, ips: 17.51390 sample/sec, "
        "max_mem_reserved: 9120 MB, max_mem_allocated: 8344 MB\x1b[0m\ntrain epoch: 1, epoch_cost: 228.39000 s\n",
    )
    found = {name: column[0] for name, column in run.columns.items()}
    assert found == {
        "step": 12,
        "loss": 1.234567,
        "seconds": 0.45678,
        "reader": 0.00123,
        "rows": 8,
        "peak_memory_mb": 8344,
    }


def stock_line(step, seconds, steps=1):
    """As PaddleNLP's Trainer prints it, after `steps` steps of 4 rows."""
    return (
        f"[2025-01-01 10:00:01,000] [    INFO] - loss: 3.00000000, learning_rate: 3e-05, global_step: {step}, "
        f"max_memory_allocated: 1.5, interval_runtime: {seconds:.4f}, interval_samples_per_second: "
        f"{4 * steps / seconds:.4f}, interval_steps_per_second: {steps / seconds:.4f}, progress_or_epoch: 0.1000\n"
    )


@pytest.mark.parametrize(("seconds", "steps"), [(0.505, 1), (412.3, 10)])
def test_the_line_of_paddlenlps_own_trainer(tmp_path, seconds, steps):
    text = "".join(stock_line(number * steps, seconds, steps) for number in range(1, 9))
    [run] = read(tmp_path, text + "eval_loss: 2.0, eval_runtime: 9.0\ntrain_runtime: 4.1, train_loss: 3.0\n")
    assert (run.rate("rows"), run.peak_memory_mb) == (pytest.approx(4 * steps / seconds), 1536)
    assert main(["bench", "report", str(tmp_path), "--output", str(tmp_path / "out")]) == 0


def test_paddlenlps_own_lines_name_no_phase(tmp_path, capsys):
    for name, seconds in (("old.log", 0.5), ("new.log", 1.0)):
        (tmp_path / name).write_text("".join(stock_line(step, seconds) for step in range(1, 9)) * 3)
    assert main(["bench", "compare", str(tmp_path / "old.log"), str(tmp_path / "new.log")]) == 1
    assert "Moved" not in capsys.readouterr().out


def test_of_both_kinds_of_line_the_step_line_counts(tmp_path):
    [run] = read(tmp_path, "".join(stock_line(step, 0.5) + step_line(step) + "\n" for step in range(1, 9)))
    assert run.rate("rows") == pytest.approx(80)


def test_our_extra_fields(tmp_path):
    extra = ", ppl: 3.4360, tokens_per_second: 512.3, peak_memory: 2048 MB\n"
    [run] = read(tmp_path, "".join(step_line(step) + extra for step in range(1, 5)))
    assert (run.rate("real_tokens"), run.peak_memory_mb) == (pytest.approx(512.3), 2048)


@pytest.mark.parametrize("seed", range(20))
def test_other_output_and_other_ranks_change_nothing(tmp_path, seed):
    draw = random.Random(seed)
    noise = [
        "eval_loss: 3.0",
        "global step 7 / 9",
        "\udcff\x00",
        " 40%|####| 4/10\r",
        "ips: 3",
        step_line(1)[:70],
        "今天",
    ]
    times = [round(draw.uniform(0.01, 9), 5) for _ in range(draw.randint(1, 30))]
    lines = []
    for step, seconds in enumerate(times, 1):
        lines += draw.sample(noise, draw.randint(0, 3)) + [step_line(step, seconds)] * draw.randint(1, 2)
    [run] = read(tmp_path, draw.choice(["\n", "\r\n"]).join(lines))
    assert run.columns["seconds"].tolist() == times


def test_an_error_that_python_ignored_at_exit_is_no_failure(tmp_path):
    [run] = read(tmp_path, log_text() + "Exception ignored in: <function close>\nTraceback (most recent call last):\n")
    assert run.columns["step"].size == 12


def test_appended_logs_are_separate_runs(tmp_path):
    runs = read(tmp_path, log_text(0.1) + log_text(0.2))
    assert [run.rate("rows") for run in runs] == pytest.approx([80, 40])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hello\n", "no step line"),
        (log_text() + "Traceback (most recent call last):\n", r"job that failed \(see line 13"),
        (log_text().replace("0.10000", "0.00000"), "line 1: the step's cost"),
    ],
)
def test_unusable_logs(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)
