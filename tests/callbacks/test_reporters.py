"""`report_to` receives our figures, read back with each tool's own format."""

import json
import struct
import subprocess
import sys

import pytest

from paddle_trainers.bench.launch.builtin import write_builtin_job
from paddle_trainers.callbacks.reporters import VisualDLReporter, patch_reporter

# isort: split
from paddlenlp.trainer import TrainerControl, TrainerState, TrainingArguments
from paddlenlp.trainer.integrations import VisualDLCallback

FIGURES = ("loss", "ppl", "ips", "tokens_per_second", "avg_reader_cost", "avg_batch_cost", "peak_memory_mb")


def read_visualdl(folder):
    from visualdl import LogReader

    reader = LogReader(file_path=str(next(folder.rglob("vdlrecords.*"))))
    tags = reader.get_tags()["scalar"]
    return {tag: {point.id: point.value for point in reader.get_data("scalar", tag)} for tag in tags}


def read_tensorboard(folder):
    from tensorboardX.proto.event_pb2 import Event

    data = next(folder.rglob("events.out.*")).read_bytes()
    scalars = {}
    while data:  # each record is a length, its checksum, an event, and the event's checksum
        end = 12 + struct.unpack_from("<Q", data)[0]
        event = Event.FromString(data[12:end])
        data = data[end + 4 :]
        for value in event.summary.value:
            scalars.setdefault(value.tag, {})[event.step] = value.simple_value
    return scalars


@pytest.mark.parametrize(
    ("tool", "module", "read"),
    [("visualdl", "visualdl", read_visualdl), ("tensorboard", "tensorboardX", read_tensorboard)],
)
def test_the_tool_gets_what_metrics_jsonl_gets(tmp_path, tool, module, read):
    pytest.importorskip(module)
    flags = ["--max_steps", "2", "--benchmark", "false", "--save_strategy", "no", "--report_to", tool]
    command = [sys.executable, "-m", "paddle_trainers", "finetune", str(write_builtin_job(tmp_path)), *flags]
    subprocess.run(command, check=True, capture_output=True)
    events = [json.loads(line) for line in (tmp_path / "output/metrics.jsonl").read_text().splitlines()]
    received = read(tmp_path / "output")
    for name in FIGURES:
        assert received[f"train/{name}"] == pytest.approx({step: events[step - 1][name] for step in (1, 2)}, rel=1e-5)


def test_visualdl_gets_an_evaluation_outside_training(tmp_path):
    pytest.importorskip("visualdl")
    args = TrainingArguments(str(tmp_path), device="cpu", report_to="none")
    reporter = VisualDLReporter()
    reporter.on_log(args, TrainerState(global_step=3), TrainerControl(), logs={"eval_loss": 1.5})
    assert reporter.vdl_writer is None
    assert read_visualdl(tmp_path) == {"eval/loss": {3: 1.5}}


def test_a_visualdl_callback_with_the_users_writer_is_kept():
    pytest.importorskip("visualdl")
    own = VisualDLCallback(vdl_writer=object())
    assert patch_reporter(own) is own
    assert isinstance(patch_reporter(VisualDLCallback()), VisualDLReporter)
