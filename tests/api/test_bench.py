"""The `bench` functions, on jobs that print made-up step lines."""

import json
import multiprocessing
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import paddle_trainers as pt
from paddle_trainers.bench.launch import sweep
from paddle_trainers.bench.launch.watchdog import start_watchdog
from tests.bench.fakes import log_text, sample, write_record, write_runs
from tests.bench.launch.processes import STEPPER, survivors
from tests.bench.repositories import commit, git


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_compare_returns_the_verdict_and_its_ratios(capsys):
    write_runs(Path("old"))
    write_runs(Path("new"), reader=0.03, peak_memory_mb=1100.0)
    result = pt.bench_compare("old", Path("new"))
    assert (result.verdict, result.report) == ("regression", None)
    assert (result.ratio, result.ratios["peak memory"]) == pytest.approx((1.2, 1.1))
    assert result.figures["candidate"]["step_ms"] == pytest.approx(120)
    assert "Regression: step time, peak memory" in str(result)
    assert pt.bench_compare("old", "new", tolerance=0.25, memory_tolerance="150%").verdict == "pass"
    assert capsys.readouterr() == ("", "")


def test_one_allowed_key_needs_no_list():
    write_runs(Path("old"))
    write_runs(Path("new"), record={"threads": 4})
    assert pt.bench_compare("old", "new", allow="threads").verdict == "pass"


def test_calls_within_one_second_get_a_folder_each():
    Path("a.log").write_text(log_text(0.1))
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(pt.bench_report, ["a.log"] * 3))
    assert len({result.report for result in results if result.report.is_file()}) == 3
    assert results[0].figures["a.log"]["ips"] == pytest.approx(80)


def test_the_gate_leaves_nothing_behind_in_a_thread_or_after_a_failure():
    def state():
        return set(psutil.Process().children()), [signal.getsignal(number) for number in signal.valid_signals()]

    before = state()
    with ThreadPoolExecutor() as threads:
        job = f"{STEPPER} a 0.01 daemon"
        result = threads.submit(pt.bench_ab, job, job, max_runs=3).result()
    assert [len(group.runs) for group in result.groups] == [3, 3]
    assert survivors() == []
    with pytest.raises(pt.UserError, match="exit status 1"):
        pt.bench_ab(job, "false")  # which fails while the base is paused
    assert survivors() == []
    children, handlers = state()
    assert children <= before[0]
    assert handlers == before[1]


def test_a_fork_of_the_caller_does_not_hold_up_the_gate():
    with start_watchdog():
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
        fork.start()
    assert fork.is_alive()
    fork.kill()
    fork.join()


def test_run_passes_values_as_flags_and_names_the_variant_that_failed(monkeypatch):
    given = []

    def print_steps(config, settings, folder):
        given.append(settings)
        return ["echo", log_text(0.1)] if settings["lora"] == "true" else ["false"]

    monkeypatch.setattr(sweep, "finetune_command", print_steps)
    settings = {"max_steps": 9, "columns": {"src": "q"}, "model_name_or_path": Path("m"), "seed": None}
    result = pt.bench_run(settings=settings, sweep={"lora": [True, False]}, runs=1, in_turns=True)
    assert given[0] == {"max_steps": "9", "columns": '{"src": "q"}', "model_name_or_path": "m", "lora": "true"}
    assert result.figures["lora=true"]["step_ms"] == pytest.approx(100)
    assert list(result.failed) == ["lora=false"]
    with pytest.raises(pt.UserError, match="The job failed"):
        pt.bench_run(settings={"lora": False}, runs=1)


def test_run_leaves_out_the_skipped_steps_once(monkeypatch, capsys):
    def write_steps(config, settings, folder):
        steps = [sample(step, speed=step) for step in range(1, 11)]
        write_record(folder, steps, warmup_steps=int(settings["benchmark_warmup_steps"]))
        return ["true"]

    monkeypatch.setattr(sweep, "finetune_command", write_steps)
    result = pt.bench_run(runs=1, skip_steps=3, output="out")
    assert result.groups[0].runs[0].measured("step").tolist() == [4, 5, 6, 7, 8, 9, 10]
    assert result.figures["out"]["step_ms"] == pytest.approx(700)
    assert pt.bench_report("out").figures == result.figures
    assert capsys.readouterr().err == ""
    assert (
        pt.bench_run(runs=1, skip_steps=3, settings={"benchmark_warmup_steps": 5}).groups[0].runs[0].measured("step")[0]
        == 4
    )
    assert "benchmark_warmup_steps has no effect" in capsys.readouterr().err


def test_count_accepts_a_baseline_and_then_judges_against_it():
    def job(name, flops):
        counts = {"steps": 2, "operator_calls": 9, "matmul_flops": flops, "unsized_matmul_calls": 0}
        counts |= {"bytes_allocated": 9, "padded_tokens": 0, "operators": {"add": 9}}
        write_record(Path(name), [sample(1), sample(2)], counted_work=counts)
        return f'cp {name}/benchmark.json "$PADDLE_TRAINERS_BENCHMARK_FILE"'

    assert pt.bench_count(baseline="counts.json", command=job("old", 100), accept=True).verdict == "pass"
    result = pt.bench_count(baseline="counts.json", command=job("new", 150))
    assert (result.verdict, result.ratio, result.ratios["matmul flops"]) == ("regression", None, 1.5)
    assert json.loads(Path("counts.json").read_text())["totals"]["matmul_flops"] == 100


def test_a_history_adds_up_what_each_passed():
    write_runs(Path("old"))
    write_runs(Path("new"), reader=0.014)
    assert pt.bench_compare("old", "new", output="out").verdict == "pass"
    for base, candidate, is_new in (("a", "b", True), ("b", "c", True), ("b", "c", False)):
        (recorded,) = pt.bench_record("out", "history.jsonl", job="j", base_commit=base * 40, commit=candidate * 40)
        assert recorded.is_new == is_new
    result = pt.bench_history("history.jsonl")
    assert result.drifted
    assert result.ratios["j"]["step time"] == pytest.approx(1.04**2, rel=1e-4)
    result = pt.bench_history("history.jsonl", accept=True)
    assert (result.drifted, result.accepted, result.report.is_file()) == (False, 1, True)


def test_bisect_returns_the_commit():
    git("init")
    commits = [commit("steps.txt", log_text(seconds)) for seconds in (0.1, 0.102, 0.2)]
    result = pt.bench_bisect(commits[0], "HEAD", candidate="cat steps.txt", max_runs=3, in_turns=True)
    assert (result.verdict, result.first_bad) == ("regression", commits[2])
    assert result.ratios == pytest.approx({commits[1]: 1.02, commits[2]: 2})


@pytest.mark.parametrize(
    ("name", "keywords", "says"),
    [
        ("bench_run", {"runs": 0}, "runs: '0' is not a whole number from 1"),
        ("bench_run", {"sweep": {"ranks": "1,2"}}, "a list of values"),
        ("bench_run", {"settings": {"output_dir": "x"}}, "bench sets output_dir itself"),
        ("bench_ab", {"base": "true", "candidate": "true", "tolerance": 5}, "tolerance: '5' is neither"),
        ("bench_ab", {"base": "true", "candidate": "true", "max_runs": 2}, "whole number from 3"),
        ("bench_ab", {"base": "true", "candidate": "true", "timeout": -1}, "positive number of seconds"),
        ("bench_ab", {"candidate": "true", "base_ref": ""}, "base-ref is empty"),
        ("bench_compare", {"base": "a", "candidate": "b", "skip_steps": 1.5}, "skip_steps: '1.5'"),
        ("bench_report", {"paths": []}, "paths is empty"),
        ("bench_record", {"results": "a", "history": "h", "job": " "}, "job is empty"),
        ("bench_history", {"history": "h", "memory_tolerance": -1}, "memory_tolerance"),
        ("bench_bisect", {"good": "a", "bad": "b", "measure": "speed"}, "one of time, memory"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(tmp_path, name, keywords, says):
    with pytest.raises(pt.UserError, match=says):
        getattr(pt, name)(**keywords)
    assert not list(tmp_path.iterdir())
