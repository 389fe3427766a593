"""`report_to` receives our figures, read back with each tool's own format."""

import json
import os
import pickle
import struct
import sys
import uuid
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest

from paddle_trainers import FinetuneArguments, UserError
from paddle_trainers.bench.launch.builtin import write_builtin_job
from paddle_trainers.callbacks.reporters import VisualDLReporter, patch_reporter
from paddle_trainers.cli.main import main
from tests import planted
from tests.faults import stop_at
from tests.runs import finetune
from tests.trainers.support import make_trainer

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
    assert main(["finetune", str(write_builtin_job(tmp_path)), *flags]) == 0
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


@pytest.fixture
def secret_settings():
    with mock.patch.dict(os.environ, planted.secret_variables()):
        yield {"wandb_api_key": planted.WANDB_KEY, "wandb_http_proxy": planted.proxy()}


@pytest.fixture
def wandb(monkeypatch):
    """A stand-in. `started` has each run's id, with the key and the command line that wandb would find."""
    module = mock.MagicMock(__spec__=ModuleSpec("wandb", None), run=None, started=[])

    def init(id=None, resume=None, **_):
        module.run = mock.Mock(id=id if resume else uuid.uuid4().hex)
        module.started.append((module.run.id, os.environ.get("WANDB_API_KEY"), sys.argv))

    module.init = init
    monkeypatch.setitem(sys.modules, "wandb", module)
    for name in ("WANDB_DISABLED", "WANDB_RUN_ID"):
        monkeypatch.delenv(name, raising=False)
    return module


def test_no_secret_is_in_a_file_of_the_run_or_of_its_copy(job, secret_settings, tmp_path):
    settings = {**job, **secret_settings, "report_to": ["visualdl", "tensorboard"], "max_steps": 2, "save_steps": 1}
    finetune(settings, upload_to=tmp_path / "copy", upload_checkpoints=True)
    assert read_visualdl(tmp_path / "copy") and read_tensorboard(tmp_path / "copy")
    assert planted.files_with_secrets(tmp_path) == []


def test_stock_arguments_give_up_their_secrets_too(tiny_llama, secret_settings, tmp_path):
    rows = [{"input_ids": [5, 6], "labels": [6, 7]}]
    trainer, _ = make_trainer(tiny_llama, tmp_path, rows, max_steps=1, report_to="visualdl", **secret_settings)
    trainer.train()
    (tmp_path / "training_args.bin").write_bytes(pickle.dumps(trainer.args))  # as PaddleNLP's checkpoints have it
    assert planted.files_with_secrets(tmp_path) == []


def test_an_upload_address_with_a_password_is_never_a_setting(tmp_path):
    with pytest.raises(UserError, match="no user, password or query"):
        FinetuneArguments(output_dir=str(tmp_path), upload_to="s3://me:hunter2@bucket/run")


def test_wandb_gets_its_key_and_records_no_secret(job, secret_settings, wandb, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["finetune", "--wandb_api_key", planted.WANDB_KEY, "--max_steps", "1"])
    finetune(job, report_to="wandb", max_steps=1, **secret_settings)
    ((_, key, command),) = wandb.started
    assert (key, os.environ["WANDB_HTTPS_PROXY"]) == tuple(secret_settings.values())
    assert command == ["finetune", "--wandb_api_key", "***", "--max_steps", "1"]
    assert "learning_rate" in str(wandb.config.update.call_args) and planted.MARK not in str(wandb.mock_calls)


def test_a_resumed_run_goes_on_in_its_wandb_run_and_a_branch_does_not(job, wandb, tmp_path):
    settings = {**job, "report_to": "wandb", "max_steps": 2}
    stop_at(1, settings)
    branch = {"output_dir": tmp_path / "branch", "resume_from_checkpoint": job["output_dir"] / "checkpoint-1"}
    for changes in (branch, {}):
        wandb.run = None  # as in a new process
        finetune(settings, **changes)
    first, branched, resumed = [run_id for run_id, _, _ in wandb.started]
    assert first == resumed != branched


def test_wandb_disabled_turns_wandb_off(job, wandb, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_DISABLED", "true")
    finetune(job, report_to="wandb", max_steps=1)
    assert wandb.started == [] and "since WANDB_DISABLED is set" in capsys.readouterr().err


def test_autonlp_is_refused(job, capsys):
    finetune(job, status=2, report_to="autonlp")
    assert "It takes visualdl, tensorboard, wandb or none" in capsys.readouterr().err
