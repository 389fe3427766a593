import json
import random
import shutil
from pathlib import Path

import pytest

from paddle_trainers.bench.records.logs import read_log
from paddle_trainers.bench.records.pauses import Pause, Turn, counted_pauses, store_pauses, without_pauses
from paddle_trainers.bench.records.reader import read_record
from paddle_trainers.bench.records.writer import rewrite_times
from paddle_trainers.errors import UserError
from tests.bench.fakes import PHASE_SECONDS, sample, step_line, write_record

SAMPLE = Path(__file__).parents[1] / "format_1/job.pauses.json"


@pytest.mark.parametrize("seed", range(10))
def test_a_record_is_as_if_there_had_been_no_pause(seed, tmp_path):
    draw = random.Random(seed)
    steps_a_line = draw.choice([1, 3])
    steps = []
    turns = []
    for step in range(1, 13):
        pause = draw.uniform(0.06, 2)
        begins_turn = (step - 1) % steps_a_line == 0
        phase = draw.choice(["reader", "forward", None]) if begins_turn and step > 1 else None
        steps.append(sample(step, **({phase: PHASE_SECONDS[phase] + pause} if phase else {})))
        if begins_turn:
            seconds = 0.1 * steps_a_line + draw.uniform(-0.004, 0.004)
            turns.append(Turn(Pause(pause), seconds, step + steps_a_line - 1))
    write_record(tmp_path, steps)
    expected = write_record(tmp_path / "unpaused", [sample(step) for step in range(1, 13)])

    run = read_record(tmp_path / "benchmark.json")
    rewrite_times(without_pauses(run, counted_pauses(run, turns)))
    stored = json.loads(run.source.read_text())
    assert stored["phase_seconds"] == pytest.approx(PHASE_SECONDS, abs=1e-6)
    assert stored["steps"]["seconds"] == pytest.approx(expected["steps"]["seconds"], abs=1e-6)
    assert (stored["ips"], stored["config"]) == (pytest.approx(80), expected["config"])


@pytest.mark.parametrize(("after", "reader"), [(0.001, 0.2), (0.3, 0.3)])
def test_a_pause_after_a_long_wait_for_rows_is_not_taken_from_the_reader(tmp_path, after, reader):
    log = tmp_path / "job.log"
    log.write_text(step_line(1, 0.5, reader=0.3))
    store_pauses(log, {1: Pause(0.1, after)})
    (run,) = read_log(log)
    assert (run.columns["seconds"][0], run.columns["reader"][0]) == pytest.approx((0.4, reader))


def test_format_1_with_a_line_every_second_step(tmp_path):
    lines = [step_line(2), step_line(4, 0.35, reader=0.251), step_line(6, 0.2)]
    (tmp_path / "job.log").write_text("\n".join(lines))
    shutil.copy(SAMPLE, tmp_path)
    (run,) = read_log(tmp_path / "job.log")
    assert run.columns["seconds"] == pytest.approx([0.1] * 3)
    assert run.columns["reader"] == pytest.approx([0.001] * 3)

    (tmp_path / SAMPLE.name).write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match="not a list of pauses in format 1"):
        read_log(tmp_path / "job.log")
