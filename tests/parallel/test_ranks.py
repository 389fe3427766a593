import json
import os
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from paddle_trainers.checkpoint.manifest import checkpoint_steps, verify
from paddle_trainers.cli.main import main
from paddle_trainers.config.generation import GenerationSettings
from tests import planted
from tests.faults import assert_same_run, stop_at
from tests.runs import ROOT, curve, finetune, flags, free_port, launch, launcher, scores, weight_gap, weights
from tests.tiny_preferences import write_pairs

WORKER = Path(__file__).with_name("worker.py")
HALF = {"per_device_train_batch_size": 1}  # on each of two ranks, for the same global batch
PATIENCE = 240


def end(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            member.kill()


@contextmanager
def two_ranks(scenario, settings, logs, nodes=1):
    """Yields each node's launcher. What they and their workers print goes to files under `logs`."""
    port, environment = free_port(), {**os.environ, "PYTHONPATH": str(ROOT)}
    logs.mkdir()
    with ExitStack() as stack:
        started = []
        for node in range(nodes):
            command = launcher(2 // nodes, logs / f"node-{node}", "--nnodes", str(nodes), port=port)
            command += [str(WORKER), scenario, json.dumps({**settings, **HALF}, default=str)]
            output = stack.enter_context((logs / f"launcher-{node}").open("w"))
            started.append(subprocess.Popen(command, stdout=output, stderr=output, env=environment))
            stack.callback(lambda process=started[-1]: process.poll() is None and end(process))
        yield started


@pytest.fixture(scope="module", autouse=True)
def four_ranks(tiny_llama, tiny_data, tmp_path_factory):
    """A sharded run with secrets and one slow rank. It mostly sleeps, so it runs beside this file's other tests."""
    folder = tmp_path_factory.mktemp("four_ranks")
    settings = {
        "model_name_or_path": tiny_llama,
        "dataset_name_or_path": tiny_data,
        "output_dir": folder / "run",
        "do_train": True,
        "per_device_train_batch_size": 1,
        "max_steps": 3,
        "logging_steps": 1,
        "threads": 1,
        "report_to": "none",
    }
    own = {"sharding": "stage1", "wandb_api_key": planted.WANDB_KEY, "upload_to": folder / "copy"}
    command = [*launcher(4, folder / "run" / "log"), WORKER.with_name("four_ranks_worker.py"), *flags(settings | own)]
    environment = {**os.environ, **planted.secret_variables(), "PYTHONPATH": str(ROOT)}
    process = subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    )

    def finished():
        assert process.wait(PATIENCE) == 0, printed(folder)
        seen = [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in range(4)]
        return SimpleNamespace(folder=folder, settings=settings, environment=environment, seen=seen)

    yield finished
    if process.poll() is None:
        end(process)


def printed(logs):
    return "".join(
        path.read_text()[-4000:] for path in sorted(logs.rglob("*")) if "log" in path.name and path.is_file()
    )


def assert_same_curve(first, second):
    keys = ("loss", "step", "learning_rate", "grad_norm")
    assert curve(first, *keys) == pytest.approx(curve(second, *keys), rel=1e-4)
    assert weight_gap(first, second) < 1e-4


@pytest.mark.parametrize(("sharding", "nodes"), [("", 2), ("stage1", 1)], ids=["two nodes", "stage1"])
def test_two_ranks_resume_exactly_exchange_once_a_step_and_export_as_one(job, tmp_path, sharding, nodes):
    kinds = {"full": {}, "lora": {"lora": True, "lora_dropout": 0.2}}
    own_loss = {"task": "kto"} if sharding else {"task": "dpo", "sft_loss_ratio": 0.5}
    pairs = {"dataset_name_or_path": write_pairs(tmp_path / "pairs"), "tgt_length": GenerationSettings.tgt_length}
    kinds["preferences"] = {**own_loss, **pairs, "max_steps": 6, "do_eval": True, "per_device_eval_batch_size": 2}
    root, logs = job["output_dir"], tmp_path / "logs"
    alone = finetune(job, output_dir=tmp_path / "alone")
    stop_at(2, job, output_dir=root / "from-one-resumed")
    settings = {**job, "kinds": kinds, **({"sharding": sharding} if sharding else {})}
    with two_ranks("resume", settings, logs, nodes) as launchers:
        assert [process.wait(PATIENCE) for process in launchers] == [0] * nodes, printed(logs)
    for name in kinds:
        assert_same_run(root / name, root / f"{name}-resumed")
        assert checkpoint_steps(root / f"{name}-resumed") == [2, 3]
        trained = sum(array.size for array in weights(root / name).values())
        assert {int((root / f"{name}-sent-{rank}").read_text()) for rank in (0, 1)} == {6 * trained}
    assert json.loads((root / "full/benchmark.json").read_text())["nodes"] == nodes
    assert checkpoint_steps(root / "evaluating") == [3]
    assert curve(root / "evaluating", "eval_loss", "step")[1::2] == [3, 6]
    assert len(list((root / "full-resumed" / "checkpoint-2").glob("optimizer-*"))) == (2 if sharding else 1)
    assert_same_curve(root / "from-one-resumed", alone)
    preferences_alone = finetune(job, **kinds["preferences"], output_dir=tmp_path / "preferences")
    assert_same_curve(root / "preferences", preferences_alone)
    assert scores(root / "preferences") == pytest.approx(scores(preferences_alone), rel=1e-3, abs=1e-4)
    for run in (root / "full-resumed", alone):
        assert main(["export", str(run), "--to", str(tmp_path / f"{run.name}-export")]) == 0
    assert weight_gap(tmp_path / "full-resumed-export", tmp_path / "alone-export") < 1e-4


def test_sigterm_to_the_launcher_saves_and_one_process_goes_on(job, tmp_path):
    run, logs = job["output_dir"], tmp_path / "logs"
    with two_ranks("wait_for_a_signal", {**job, "sharding": "stage1"}, logs) as (process,):
        deadline = time.monotonic() + PATIENCE
        while len(list(run.glob("waiting-*"))) < 2:
            assert process.poll() is None and time.monotonic() < deadline, printed(logs)
            time.sleep(0.1)
        process.terminate()
        assert process.wait(PATIENCE) == 15
    assert checkpoint_steps(run) == [4], printed(logs)
    assert_same_curve(finetune(job), finetune(job, output_dir=tmp_path / "alone"))


@pytest.mark.parametrize(("scenario", "nodes"), [("die", 2), ("bad_row", 1)])
def test_the_job_ends_non_zero_when_one_rank_fails(job, tmp_path, scenario, nodes):
    logs = tmp_path / "logs"
    with two_ranks(scenario, {**job, "save_steps": 2}, logs, nodes) as launchers:
        assert 0 not in [process.wait(PATIENCE) for process in launchers], printed(logs)
    assert checkpoint_steps(job["output_dir"]) == [2] and verify(job["output_dir"] / "checkpoint-2")
    assert scenario == "die" or "error: input_ids holds ids from" in printed(logs)
    assert curve(finetune(job), "loss", "step")[1::2] == [1, 2, 3, 4, 5, 6]


def test_a_rank_that_exits_late_does_not_abort_the_first(job):
    script = WORKER.with_name("late_exit_worker.py")
    assert launch(2, job, script, sharding="stage1", max_steps=1).returncode == 0


def test_four_sharded_ranks_wait_for_a_slow_one_and_train_as_one_process(four_ranks, tmp_path):
    launched = four_ranks()
    alone = finetune(launched.settings, output_dir=tmp_path, per_device_train_batch_size=4)
    assert_same_curve(launched.folder / "run", alone)
    assert all(seen["probed"] >= 3 for seen in launched.seen)


def test_launched_ranks_keep_the_proxy_and_leave_no_secret_in_any_file(four_ranks):
    launched = four_ranks()
    assert {seen["https_proxy"] for seen in launched.seen} == {launched.environment["https_proxy"].rpartition("@")[2]}
    assert (launched.folder / "copy/log/workerlog.3").exists()
    assert planted.files_with_secrets(launched.folder) == []
