"""A second command never costs a folder its finished work, and no command replaces what it reads."""

import json
import shutil

import pytest

from paddle_trainers import FinetuneArguments, LlamaTrainer, load_model
from paddle_trainers.bench.records.schema import RECORD_VARIABLE, SCRATCH_VARIABLE
from paddle_trainers.checkpoint.manifest import checkpoint_steps, verify, weight_entries
from paddle_trainers.cli.main import main
from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.config.keys import Effect, keys_with, own_keys
from paddle_trainers.errors import UserError
from tests import tiny
from tests.faults import assert_same_run, crash_at, stop_at
from tests.runs import contents, curve, finetune, flags, results, scores, weight_gap

FINISHED = {
    "max_steps": 5,
    "save_steps": 2,
    "lr_scheduler": "constant",
    "do_eval": True,
    "do_predict": True,
    "eval_with_do_generation": True,
    "tgt_length": 3,
}


@pytest.fixture(scope="module")
def templates():
    return {}


@pytest.fixture
def run(job, templates, tmp_path_factory, capsys):
    """A finished run of 5 steps whose last checkpoint is of step 4. `job` becomes its command."""
    job |= FINISHED
    if not templates:
        templates["run"] = finetune(job, output_dir=tmp_path_factory.mktemp("finished"))
    capsys.readouterr()
    return shutil.copytree(templates["run"], job["output_dir"])


def refusal(job, capsys, **changes):
    """The one message of a command that changes nothing."""
    folder = changes.get("output_dir", job["output_dir"])
    before = contents(folder)
    capsys.readouterr()
    finetune(job, status=2, **changes)
    assert contents(folder) == before
    (message,) = capsys.readouterr().err.splitlines()
    return message


def without_timings(files):
    return {name: data for name, data in files.items() if name not in ("all_results.json", "report.html")}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"max_steps": 2}, "max_steps was 5 and is now 2"),
        ({"max_steps": 4}, "max_steps was 5 and is now 4"),
        ({"learning_rate": 0.5}, "learning_rate was 0.003 and is now 0.5"),
        ({"load_best_model_at_end": True, "evaluation_strategy": "steps", "eval_steps": 2}, "load_best_model_at_end"),
        ({"num_beams": 2}, "num_beams was 1 and is now 2"),
        ({"top_k": 50}, "top_k was 1 and is now 50"),
        ({"max_evaluate_steps": 1}, "max_evaluate_steps was -1 and is now 1"),
        ({"do_train": False}, "another model's scores"),
        ({"do_train": False, "overwrite_output_dir": True}, "another model's scores"),
    ],
)
def test_a_finished_run_refuses_what_would_replace_it(job, run, capsys, change, named):
    assert named in refusal(job, capsys, **change)


def test_the_same_command_again_changes_nothing_and_says_so(job, run, capsys):
    before = contents(run)
    old_scores = scores(run)
    finetune(job, logging_steps=2)
    printed = capsys.readouterr()
    assert "is finished, so nothing is trained" in printed.out and "bleu4" in printed.out and not printed.err
    finetune(job, do_eval=False, do_predict=False)
    assert without_timings(contents(run)) == without_timings(before)
    assert scores(run) == old_scores and "train_loss" in results(run)


def test_a_longer_run_keeps_the_result_whole_until_it_has_its_own(job, run, tmp_path):
    before = {name: data for name, data in contents(run).items() if "/" not in name}
    longer = {**job, "max_steps": 8, "do_predict": False, "evaluation_strategy": "steps", "eval_steps": 6}
    stop_at(7, longer)
    assert contents(run).items() >= before.items()
    assert curve(run / "in-progress", "loss", "step")[1::2] == [1, 2, 3, 4, 5, 6, 7]
    finetune(longer)
    assert_same_run(run, finetune(longer, output_dir=tmp_path / "unbroken"))
    assert not (run / "test_output.json").exists() and not (run / "in-progress").exists()


def test_a_longer_run_needs_a_checkpoint(job, run, capsys):
    for step in checkpoint_steps(run):
        shutil.rmtree(run / f"checkpoint-{step}")
    assert "max_steps was 5 and is now 8" in refusal(job, capsys, max_steps=8)


@pytest.mark.parametrize(("change", "named"), [({"max_steps": 3}, "ends at step 3"), ({"max_steps": 4}, "was 6")])
def test_a_checkpoint_is_not_recorded_as_the_end_of_other_settings(job, capsys, change, named):
    stop_at(4, job, max_steps=6)
    assert named in refusal(job, capsys, **change)


def test_a_benchmark_and_the_gate_write_beside_a_run(job, run, capsys, tmp_path, monkeypatch):
    before = contents(run)
    finetune(job, benchmark=True, max_steps=3, overwrite_output_dir=True)
    assert str(run / "benchmark") in capsys.readouterr().err
    assert json.loads((run / "benchmark/benchmark.json").read_text())["steps"]["step"] == [1, 2, 3]
    monkeypatch.setenv(RECORD_VARIABLE, str(tmp_path / "record.json"))
    finetune(job, do_eval=False, do_predict=False)
    assert json.loads((tmp_path / "record.json").read_text())["steps"]["step"] == [1, 2, 3, 4, 5]
    assert {name: data for name, data in contents(run).items() if not name.startswith("benchmark/")} == before


def test_a_run_in_lockstep_touches_neither_output_dir_nor_its_copy(job, run, tmp_path, monkeypatch):
    before = contents(run)
    monkeypatch.setenv(SCRATCH_VARIABLE, str(tmp_path / "scratch"))
    finetune(job, overwrite_output_dir=True, max_steps=2, upload_to=tmp_path / "copy")
    assert json.loads((tmp_path / "scratch/benchmark.json").read_text())["steps"]["step"] == [1, 2]
    assert contents(run) == before
    assert not (tmp_path / "copy").exists()


def test_a_run_is_evaluated_in_its_own_folder_and_its_scores_change_only_when_asked(job, run, capsys):
    own = {**job, "do_train": False, "model_name_or_path": run}
    before = contents(run)
    finetune(own)
    assert without_timings(contents(run)) == without_timings(before)
    assert "tgt_length was 3 and is now 1" in refusal(own, capsys, tgt_length=1)
    finetune(own, tgt_length=1, do_predict=False, overwrite_output_dir=True)
    changed = {name for name, data in contents(run).items() if data != before[name]}
    assert changed - {"metrics.jsonl"} == {
        "generated_output.json",
        "all_results.json",
        "evaluations.json",
        "report.html",
    }
    assert set(curve(run, "eval_loss", "step")[1::2]) == {5}


def test_a_folder_of_scores_belongs_to_one_model(job, tmp_path, capsys):
    first, second = (
        finetune(job, lora=True, seed=seed, max_steps=1, output_dir=tmp_path / str(seed)) for seed in (1, 2)
    )
    evaluation = {**job, "do_train": False, "do_eval": True, "model_name_or_path": first}
    folder = finetune(evaluation)
    finetune(evaluation, do_predict=True)
    assert len(curve(folder, "eval_loss")) == 1 and "test_loss" in results(folder)
    assert "another model" in refusal(evaluation, capsys, model_name_or_path=second)
    assert "another model" in refusal(job, capsys)
    finetune(evaluation, model_name_or_path=second, overwrite_output_dir=True)
    assert curve(folder, "eval_loss") == [results(folder)["eval_loss"]] and "test_loss" not in results(folder)

    finetune(job, lora_path=first, max_steps=1, output_dir=tmp_path / "further")
    message = refusal(job, capsys, lora_path=second, max_steps=1, output_dir=tmp_path / "further")
    assert "model_starting_adapters" in message


def test_version_1_of_the_record_of_evaluations_is_read_and_a_later_one_is_refused(job, run, capsys):
    record = run / "evaluations.json"
    record.write_text('{"format_version": 1, "eval": {"data": "0123456789abcdef", "num_beams": 1}}')
    assert "data was '0123456789abcdef'" in refusal(job, capsys)
    record.write_text('{"format_version": 2}')
    assert "Upgrade" in refusal(job, capsys)
    record.unlink()  # as the first release left its runs
    assert "num_beams was 1" in refusal(job, capsys, num_beams=2)


def test_scores_that_change_for_a_reason_that_is_not_recorded_are_set_aside(job, run, tmp_path, capsys):
    (run / "evaluations.json").unlink()
    old = scores(run)
    finetune(job, dataset_name_or_path=tiny.write_data(tmp_path / "data", dev=2))
    assert scores(run / "earlier-1") == old != scores(run) and str(run / "earlier-1") in capsys.readouterr().err


def test_every_key_of_generation_says_that_it_changes_scores():
    declared = keys_with(GenerationSettings, Effect.SEARCH | Effect.CHANGES_SCORES)
    assert set(declared) == {key.name for key in own_keys(GenerationSettings)}


def test_the_loss_is_the_same_where_generation_is_asked_for_and_only_the_loss_is_kept(job, run, tmp_path):
    own = {"do_train": False, "model_name_or_path": run, "output_dir": tmp_path / "loss"}
    assert results(finetune(job, **own, prediction_loss_only=True))["eval_loss"] == results(run)["eval_loss"]


@pytest.mark.parametrize(
    "change",
    [
        lambda run: (run / "manifest.json").unlink(),
        lambda run: (run / "manifest.json").write_text(""),
        lambda run: (run / "config.json").unlink(),
    ],
)
def test_a_result_that_is_not_whole_is_set_aside_and_made_again(job, run, change):
    whole = weight_entries(run)
    change(run)
    (run / "model.safetensors").write_text("edited")
    assert weight_entries(finetune(job)) == whole and verify(run)
    assert (run / "earlier-1/model.safetensors").read_text() == "edited"


def test_an_overwrite_leaves_nothing_of_the_old_run(job, run, tmp_path):
    (run / "eval_output.json").write_text("{}")
    (run / "notes.txt").write_text("mine")
    plain = {**job, "do_eval": False, "do_predict": False, "eval_on_start": True, "lora": True, "max_steps": 1}
    finetune(plain, overwrite_output_dir=True)
    assert set(contents(run)) == {*contents(finetune(plain, output_dir=tmp_path / "new")), "notes.txt"}
    assert not list(run.glob("*_output.json")) and not scores(run)


def test_our_advice_after_going_back_to_an_early_checkpoint_continues_the_new_branch(job, tmp_path, capsys):
    job |= {"save_steps": 2}
    run = job["output_dir"]
    crash_at(6, job)
    abandoned = verify(run / "checkpoint-4")
    branch = {**job, "learning_rate": 1e-4}
    unbroken = finetune(branch, resume_from_checkpoint=run / "checkpoint-2", output_dir=tmp_path / "unbroken")
    stop_at(3, branch, resume_from_checkpoint=run / "checkpoint-2")
    printed = capsys.readouterr()
    assert "again without resume_from_checkpoint" in printed.out and str(run / "earlier-1") in printed.err
    assert weight_gap(finetune(branch), unbroken) == 0
    assert verify(run / "earlier-1/checkpoint-4") == abandoned
    assert curve(run / "earlier-1", "loss", "step")[1::2] == [1, 2, 3, 4, 5]


def test_going_back_in_a_finished_run_needs_overwrite_and_keeps_the_checkpoint(job, run, capsys):
    branch = {**job, "learning_rate": 1e-4, "resume_from_checkpoint": run / "checkpoint-2"}
    assert "learning_rate was" in refusal(branch, capsys)
    stop_at(3, branch, overwrite_output_dir=True)
    assert checkpoint_steps(run) == [2, 3] and not (run / "model.safetensors").exists()
    finetune(job, learning_rate=1e-4)
    assert curve(run, "learning_rate") == [3e-3] * 2 + [1e-4] * 3


def test_the_users_own_config_stays(job, capsys):
    folder = job["output_dir"]
    folder.mkdir()
    config = folder / "config.json"
    config.write_text('{"max_steps": 1}')
    assert f"{config} is not from a run" in refusal(job, capsys)
    command = ["finetune", str(config), *flags(job)]
    assert main([*command, "--overwrite_output_dir"]) == 2
    assert "would replace the config" in capsys.readouterr().err
    assert main([*command, "--lora"]) == 0 and main([*command, "--lora", "--overwrite_output_dir"]) == 0
    assert config.read_text() == '{"max_steps": 1}'


def test_a_run_in_the_data_folder_does_not_read_its_own_files(job, tmp_path, capsys):
    data = tiny.write_data(tmp_path / "data")
    job |= {**FINISHED, "dataset_name_or_path": data, "output_dir": data}
    first = scores(finetune(job))
    for location in (data, data / "**/*.json*"):
        assert scores(finetune(job, dataset_name_or_path=location)) == first
    assert not capsys.readouterr().err
    predictions = data / "test_output.json"
    assert "would replace the data" in refusal(job, capsys, dataset_name_or_path=predictions, overwrite_output_dir=True)


def test_no_setting_lets_a_run_replace_a_model_that_it_reads(job, tmp_path, capsys):
    base = tiny.write_model(tmp_path / "base")
    job |= {"model_name_or_path": base, "max_steps": 1, "save_steps": 1, "overwrite_output_dir": True}
    run = finetune(job, lora=True)
    (tmp_path / "link").symlink_to(base)
    untouched = contents(base)
    cases = [
        ("the LoRA weights", {"lora_path": run}),
        ("the LoRA weights", {"lora_path": run / "checkpoint-1"}),
        ("the tokenizer", {"tokenizer_name_or_path": run}),
        ("the base model", {"model_name_or_path": run, "output_dir": tmp_path / "link"}),
        ("the model", {"upload_to": base}),
        ("the base model", {"model_name_or_path": run, "output_dir": tmp_path / "new", "upload_to": base}),
    ]
    for role, change in cases:
        assert f"would replace {role} that it starts from" in refusal(job, capsys, **change)
    assert contents(base) == untouched
    model = load_model(run)
    with pytest.raises(UserError, match="base model"):
        LlamaTrainer(model=model, args=FinetuneArguments(output_dir=str(base), report_to="none")).save_model()


def test_an_upload_does_not_replace_another_model(job, run, tmp_path, capsys):
    other = tiny.write_model(tmp_path / "other")
    assert "holds another model" in refusal(job, capsys, upload_to=other)
    copy = tmp_path / "copy"
    finetune(job, upload_to=copy)
    finetune(job, upload_to=copy, max_steps=6)
    assert verify(copy)["step"] == 6
    finetune(job, status=2, upload_to=copy, output_dir=tmp_path / "second")
    assert "holds another model" in capsys.readouterr().err and verify(copy)["step"] == 6
    finetune(job, upload_to=copy, lora=True, do_predict=False, overwrite_output_dir=True)
    assert set(contents(copy)) == {name for name in contents(run) if "/" not in name}


def test_uploaded_checkpoints_and_scores_have_one_owner_too(job, tmp_path, capsys):
    job |= {"upload_to": tmp_path / "copy", "max_steps": 2}
    other = {**job, "output_dir": tmp_path / "other", "learning_rate": 1e-4}

    def assert_refused(command):
        before = contents(command["upload_to"])
        finetune(command, status=2)
        assert "holds another model" in capsys.readouterr().err and contents(command["upload_to"]) == before

    stop_at(1, job, upload_checkpoints=True)
    assert_refused(other)
    finetune(other, overwrite_output_dir=True)
    assert_refused(job)
    evaluation = {**job, "do_train": False, "do_eval": True, "upload_to": tmp_path / "scores"}
    finetune(evaluation, output_dir=tmp_path / "first")
    assert_refused({**evaluation, "output_dir": tmp_path / "second", "model_name_or_path": other["output_dir"]})


def test_a_config_with_a_secret_stays_out_of_the_upload(job, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "")  # which the run sets
    job["output_dir"].mkdir()
    config = job["output_dir"] / "job.json"
    config.write_text('{"max_steps": 1, "wandb_api_key": "planted-secret"}')
    assert main(["finetune", str(config), *flags({**job, "upload_to": tmp_path / "copy"})]) == 0
    assert verify(tmp_path / "copy") and not any(
        b"planted-secret" in data for data in contents(tmp_path / "copy").values()
    )


def test_from_python_the_run_that_the_model_came_from_is_never_deleted(job, tmp_path):
    run = finetune(job, lora=True, max_steps=1)
    second = shutil.copytree(run, tmp_path / "second")
    before = contents(run)
    args = FinetuneArguments(output_dir=str(run), max_steps=1, report_to="none", overwrite_output_dir=True)
    trainer = LlamaTrainer(model=load_model(run), args=args, train_dataset=[{"input_ids": [1, 5], "labels": [5, 2]}])
    trainer.train()
    trainer.save_model(str(second))
    assert contents(run / "earlier-1") == contents(second / "earlier-1") == before
    assert verify(second) and not (second / "metrics.jsonl").exists()


def test_from_python_an_earlier_run_is_moved_aside_whole(run, tiny_llama, capsys):
    before = contents(run)
    args = FinetuneArguments(output_dir=str(run), max_steps=1, report_to="none")
    trainer = LlamaTrainer(
        model=load_model(tiny_llama), args=args, train_dataset=[{"input_ids": [1, 5, 6], "labels": [5, 6, 2]}]
    )
    for _ in range(2):
        trainer.train()
        trainer.save_model()
    assert contents(run / "earlier-1") == before and not (run / "earlier-2").exists()
    assert verify(run)["step"] == 1 and not checkpoint_steps(run) and str(run / "earlier-1") in capsys.readouterr().err


def zero_some_bytes(path):
    data = path.read_bytes()
    path.write_bytes(data[:-64] + bytes(64))


@pytest.mark.parametrize("kind", [{}, {"lora": True}, {"adapter": "seq_bn"}], ids=["full", "lora", "adapter"])
def test_damaged_weights_are_refused_by_name_and_the_runs_command_mends_them(job, tmp_path, capsys, kind):
    job |= {**kind, "max_steps": 2}
    run = finetune(job)
    whole = weight_entries(run)
    (damaged,) = run.glob("*.safetensors")
    zero_some_bytes(damaged)
    evaluation = {key: job[key] for key in ("model_name_or_path", "dataset_name_or_path")}
    evaluation |= {"do_eval": True, "output_dir": tmp_path / "scores"}
    commands = [
        ["generate", str(run), "--prompt", "a"],
        ["finetune", *flags({**evaluation, "model_name_or_path": run})],
        *([["finetune", *flags({**evaluation, "lora_path": run})]] if "lora" in kind else []),
    ]
    for command in commands:
        assert main(command) == 2
        assert f"{damaged.name} does not match its checksum" in capsys.readouterr().err
    assert weight_entries(finetune(job)) == whole


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_without_a_checkpoint_goes_on_as_a_new_runs_model(job, lora, tmp_path, capsys):
    job |= {"lora": lora, "num_train_epochs": 1, "save_strategy": "no", "warmup_ratio": 0.3}
    run = finetune(job)
    message = refusal(job, capsys, num_train_epochs=2)
    assert "no checkpoint to go on from" in message
    assert f"model_name_or_path={run}" in message
    for other in ({"num_train_epochs": 0.5}, {"num_train_epochs": 2, "learning_rate": 1}):
        assert "result of another run" in refusal(job, capsys, **other)
    further = finetune(job, model_name_or_path=run, output_dir=tmp_path / "further")
    assert curve(further, "loss")[0] < curve(run, "loss")[0]


def test_an_evaluation_without_the_runs_prompt_template_says_so(job, tmp_path, capsys):
    run = finetune(job, max_steps=1, prompt_template="Q {src}")
    job |= {"model_name_or_path": run, "do_train": False, "do_eval": True}
    finetune(job, output_dir=tmp_path / "same", prompt_template="Q {src}")
    assert "prompt_template" not in capsys.readouterr().err
    finetune(job, output_dir=tmp_path / "plain")
    assert "trained with prompt_template 'Q {src}'" in capsys.readouterr().err
