import json

import pytest

from paddle_trainers import UserError
from paddle_trainers.callbacks import BenchmarkCallback
from tests.runs import curve, finetune


def test_the_profiler_writes_a_trace_of_its_range_and_ends_the_run(job, tmp_path, capsys):
    trace = tmp_path / "model.profile"
    run = finetune(job, profiler_options=f"batch_range=[1,3];state=GPU;tracer_option=Default;profile_path={trace}")
    names = [event.get("name", "") for event in json.loads(trace.read_text())["traceEvents"]]
    assert sum(name.startswith("adamw") for name in names) == 2 and any(name.startswith("gather") for name in names)
    assert len(curve(run, "loss")) == capsys.readouterr().out.count("ips:") == 3


def test_a_timer_only_profile_writes_no_trace_and_may_let_the_run_go_on(job, capsys):
    run = finetune(job, profiler_options="batch_range=[1,3];timer_only=True;exit_on_finished=false")
    assert "The profiled steps took 0." in capsys.readouterr().out
    assert len(curve(run, "loss")) == 6 and not (run / "profile.json").exists()


@pytest.mark.parametrize("options", ["batch_rang=[1,2]", "batch_range=[3,2]", "timer_only=perhaps", "state"])
def test_bad_profiler_options_are_refused(options):
    with pytest.raises(UserError, match="profiler_options"):
        BenchmarkCallback(profiler_options=options)
