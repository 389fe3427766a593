import json
import math
from pathlib import Path

import pytest

from paddle_trainers.bench.records.reader import read_record
from paddle_trainers.cli.main import main
from paddle_trainers.errors import UserError
from tests.bench.fakes import sample, write_record


def test_rates_are_sums_over_sums_without_the_warm_up(tmp_path):
    steps = [sample(91, speed=50), sample(92, speed=50), sample(93, rows=8, slowest_rank=1)]
    steps += [sample(94, speed=3, rows=4, real_tokens=200, peak_memory_mb=1200.0, slowest_rank=1)]
    record = write_record(tmp_path, steps, ranks=2)

    assert record == json.loads((tmp_path / "benchmark.json").read_text())
    assert record["ips"] == pytest.approx(12 / 2 / 0.4)
    assert record["tokens_per_second"] == pytest.approx(600 / 0.4)
    assert record["phase_seconds"]["backward"] == pytest.approx((0.05 + 0.15) / 2)
    assert record["matmul_share"] == pytest.approx(2e9 / 0.4 / (2 * 4e10))
    assert record["tokens"] == {"real": 600, "supervised": 200, "padded": 200}
    assert (record["peak_memory_mb"], record["slowest_rank"]) == (1200, 1)
    assert record["steps"]["step"] == [91, 92, 93, 94]
    assert read_record(tmp_path / "benchmark.json").rate("rows") == pytest.approx(record["ips"])


def test_version_1_opens_and_is_drawn(tmp_path):
    """The sample is what `make finetune` wrote in release 0.1.0."""
    path = Path(__file__).parent.parent / "format_1" / "benchmark.json"
    assert read_record(path).rate("real_tokens") == pytest.approx(json.loads(path.read_text())["tokens_per_second"])
    assert main(["bench", "report", str(path), "--output", str(tmp_path)]) == 0
    assert "338.3" in (tmp_path / "report.html").read_text()


def test_a_run_shorter_than_its_warm_up_is_summarised_whole(tmp_path):
    record = write_record(tmp_path, [sample(1, model_flops=None)])
    assert (record["ips"], record["warmup_steps"], record["matmul_share"]) == (pytest.approx(80), 0, None)
    assert write_record(tmp_path, [])["ips"] is None


def test_a_diverged_run_is_still_strict_json(tmp_path):
    write_record(tmp_path, [sample(1, loss=math.nan, ppl=math.inf, grad_norm=None)], config={"limit": math.inf})
    record = json.loads((tmp_path / "benchmark.json").read_text(), parse_constant=pytest.fail)
    assert record["steps"]["loss"] == record["steps"]["ppl"] == [None]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda record: record.update(format_version=2), "format_version is 2"),
        (lambda record: record["steps"]["seconds"].pop(), "damaged"),
        (lambda record: record["steps"].update(seconds=[0, 0]), "damaged"),
        (lambda record: record.update(steps=[1]), "damaged"),
        (lambda record: record.pop("machine"), "damaged"),
    ],
)
def test_a_damaged_record_is_refused(tmp_path, damage, message):
    record = write_record(tmp_path, [sample(1), sample(2)])
    damage(record)
    (tmp_path / "benchmark.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=message):
        read_record(tmp_path / "benchmark.json")
