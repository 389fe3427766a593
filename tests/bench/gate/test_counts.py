"""The gate that compares counted work with a baseline."""

import copy
import json

import pytest

from paddle_trainers.bench.gate.counts import MEASURES, compare_counts
from paddle_trainers.cli.main import main
from paddle_trainers.errors import UserError

BASELINE = {
    "workload": {"steps": 2, "seed": 1},
    "versions": {"paddle": "3.3.1"},
    "totals": dict.fromkeys(MEASURES, 1000),
    "operators": {"add": 1000},
}


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize(
    ("total", "tolerance", "verdict"),
    [(1001, 0, "regression"), (1000, 0, "pass"), (999, 0, "pass"), (1001, 0.01, "pass")],
)
def test_any_more_work_than_the_baseline_fails(measure, total, tolerance, verdict):
    new = copy.deepcopy(BASELINE)
    new["totals"][measure] = total
    comparison = compare_counts(BASELINE, new, tolerance)
    assert comparison.verdict == verdict
    assert any("--accept" in note for note in comparison.notes) == (total != 1000)


def test_a_baseline_of_another_job_is_refused():
    with pytest.raises(UserError, match="seed: 1 -> 2"):
        compare_counts(BASELINE, {**BASELINE, "workload": {"steps": 2, "seed": 2}}, 0)


def test_accepting_never_overwrites_another_file(tmp_path):
    (tmp_path / "config.json").write_text('{"seed": 1}')
    assert main(["bench", "count", "--baseline", str(tmp_path / "config.json"), "--accept"]) == 2
    assert json.loads((tmp_path / "config.json").read_text()) == {"seed": 1}
