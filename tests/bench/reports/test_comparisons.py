"""What a comparison says first, and what it leaves out."""

import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from paddle_trainers.bench.gate.compare import Rules, compare
from paddle_trainers.bench.gate.verdict import Comparison, Finding
from paddle_trainers.bench.records.folders import find_groups
from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.reports.opening import opening_sentence
from paddle_trainers.bench.reports.results import write_results
from tests.bench.fakes import sample, write_record, write_runs

CONFIG = {"model_name_or_path": "/a/tiny", "lora": False, "output_signal_dir": "one", "save_steps": 1}
INCIDENTAL = {"model_name_or_path": "/b/tiny", "output_signal_dir": "two", "save_steps": 2}


def write_run(folder, rougel, config=None, **changes):
    write_record(folder, [sample(step, **changes) for step in range(1, 13)], config=CONFIG | (config or {}))
    (folder / "all_results.json").write_text(json.dumps({"eval_rougel": rougel, "eval_runtime": 3.0}))
    (folder / "generated_output.json").write_text(json.dumps({"src": "q", "output": "a", "tgt": "a"}) + "\n")
    return folder


def judged(folder, **changes):
    base = write_runs(folder / "base", record={"config": CONFIG})
    candidate = write_runs(folder / "new", **{"record": {"config": CONFIG | INCIDENTAL}, **changes})
    return [RunGroup("base", base), RunGroup("candidate", candidate)], compare(base, candidate, Rules())


def test_two_runs_open_with_a_sentence_and_end_with_samples(tmp_path):
    full = write_run(tmp_path / "full", 0.43)
    lora = write_run(tmp_path / "small", 0.41, {**INCIDENTAL, "lora": True}, speed=0.8, peak_memory_mb=520.0)
    page = write_results(tmp_path / "out", find_groups([full, lora])).read_text()
    summary = (tmp_path / "out/summary.md").read_text()
    sentence = (
        "Compared with full, small (lora=true) scores 0.41 against 0.43 in eval ROUGE-L, trains 25% faster and uses "
        "48% less memory."
    )
    assert re.search("<h1.*?>(.*)</h1>", page)[1] == summary.split("\n\n")[1] == sentence
    places = [page.index(mark) for mark in ('id="scores"', 'id="speed"', 'id="changes"', 'id="charts"', "<details")]
    assert places == sorted(places)
    assert places[-1] < page.index('class="card samples"')
    assert not re.search("signal|save.steps|runtime|/b/tiny", page + summary)


def test_runs_from_python_differ_in_what_no_setting_names(tmp_path):
    for name, lora, schedule in (("a", "off", "linear"), ("b", "rank 8", "cosine")):
        workload = {"lora": lora, "model_starting_weights": name * 16}
        config = {"lr_scheduler": None, "lr_scheduler_type": schedule}
        write_runs(tmp_path / name, record={"config": config, "workload": workload})
    sentence = opening_sentence(find_groups([tmp_path / "a", tmp_path / "b"]), None)
    assert "b (model_name_or_path=bbbbbbbb, lora=true and lr_scheduler=cosine)" in sentence


def test_many_runs_name_the_best_and_the_fastest(tmp_path):
    runs = [write_run(tmp_path / "a", 0.2), write_run(tmp_path / "b", 0.5, {"lora": True}, speed=2)]
    runs.append(write_run(tmp_path / "c", 0.3, speed=0.5))
    assert opening_sentence(find_groups(runs), None) == (
        "Of 3 jobs that differ in lora, b has the best eval ROUGE-L (0.5, against 0.2 at worst) and c trains fastest "
        "(4.0 times as fast as b)."
    )


def test_two_noisy_runs_show_their_range_and_claim_nothing(tmp_path):
    write_runs(tmp_path / "a", [0.8, 1.25])
    write_runs(tmp_path / "b", [1.0, 1.25])
    page = write_results(tmp_path / "out", find_groups([tmp_path / "a", tmp_path / "b"])).read_text()
    assert "b shows no clear change in speed." in page
    assert "102.5 (80 to 125)" in page
    assert not re.search(r"± \d\d", page + (tmp_path / "out/summary.md").read_text())


def test_the_variants_of_a_sweep_are_compared_round_by_round(tmp_path):
    write_runs(tmp_path / "01_threads=1", [0.8, 1.0, 1.25])
    write_runs(tmp_path / "02_threads=2", [0.73, 0.91, 1.13])
    assert "threads=2 trains 10% faster" in opening_sentence(find_groups([tmp_path]), None)


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({}, "is as fast to within 0.7%."),
        ({"reader": 0.03}, "takes 20% longer per step (mostly in the reader phase)."),
        ({"backward": 0.02, "loss": 0.5}, "takes 30% less time per step (mostly in the backward phase) and has a"),
        ({"speeds": [0.8, 1.0, 1.3]}, "takes anywhere from 45% less time to 85% longer per step."),
        ({"peak_memory_mb": 2500.0}, "is as fast to within 0.7% and uses 2.5 times as much memory."),
        ({"record": {"config": CONFIG | {"lora": True}}}, "(lora=true) is as fast"),
    ],
)
def test_a_verdicts_sentence(tmp_path, changes, says):
    assert opening_sentence(*judged(tmp_path, **changes)).startswith(f"Compared with the base, the candidate {says}")


def test_counted_works_sentence():
    findings = [Finding("operator calls", "regression", "", 1.12), Finding("matmul flops", "pass", "", 1.0)]
    findings.append(Finding("padded tokens", "regression", ""))
    assert opening_sentence([], Comparison(findings, "")) == (
        "Compared with its baseline, the job has 12% more operator calls and padded tokens where there were none."
    )
    assert "the same work" in opening_sentence([], Comparison(findings[1:2], ""))


def test_every_file_of_a_verdict_names_its_job_and_commits_and_no_incidental_setting(tmp_path):
    groups, comparison = judged(tmp_path)
    assert comparison.notes == []
    job = "python `x` <b> @team"
    comparison = replace(comparison, job=job, commits={"base": "a" * 40, "candidate": "b" * 40})
    page = write_results(tmp_path / "out", groups, comparison).read_text()
    summary = (tmp_path / "out/summary.md").read_text()
    assert "python `x` &lt;b&gt; @team" in page
    assert "- Job: python \\`x\\` \\<b\\> @\u200bteam\n" in summary
    assert all("base aaaaaaaaa, candidate bbbbbbbbb" in text for text in (page, summary))
    junit = ElementTree.parse(tmp_path / "out/junit.xml")
    properties = {each.get("name"): each.get("value") for each in junit.iter("property")}
    assert properties == {"job": job, "base_commit": "a" * 40, "candidate_commit": "b" * 40}
    assert {case.get("classname") for case in junit.iter("testcase")} == {f"bench: {job}"}
