"""task=dpo and task=kto through the command."""

import json
from pathlib import Path

import numpy as np
import pytest

from paddle_trainers import UserError
from paddle_trainers.checkpoint.reference_log_probs import load_reference, row_key
from paddle_trainers.cli.finetune import parse
from paddle_trainers.cli.main import main
from paddle_trainers.data.batching.answers import PairCollator, answer_rows
from paddle_trainers.run_files import REFERENCE_FILE
from tests import tiny
from tests.faults import assert_same_run, stop_at
from tests.runs import ROOT, curve, finetune, flags, results, scores, weight_gap
from tests.tiny_preferences import text_pairs, token_pairs, write_pairs

# The keys that PaddleNLP's configs for both tasks have, with values for a tiny model.
PADDLENLP = {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "per_device_eval_batch_size": 1,
    "max_steps": 2,
    "evaluation_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 10,
    "max_seq_len": 4096,
    "max_prompt_len": 2048,
    "bf16": True,
    "fp16_opt_level": "O2",
    "do_train": True,
    "do_eval": True,
    "disable_tqdm": True,
    "load_best_model_at_end": True,
    "tensor_parallel_degree": 1,
    "sharding": "stage1",
    "use_flash_attention": True,
    "flash_mask": True,
    "recompute_granularity": "full",
    "beta": 0.1,
    "unified_checkpoint": True,
    "autotuner_benchmark": False,
    "lazy": False,
    "lora": True,
    "lora_alpha": -1,
    "use_quick_lora": True,
    "report_to": "none",
    "threads": 1,
}


@pytest.fixture
def job(job, tmp_path):
    del job["tgt_length"]
    return {**job, "task": "dpo", "dataset_name_or_path": write_pairs(tmp_path / "data"), "do_eval": True}


@pytest.mark.parametrize("own", [{}, {"task": "kto", "lora": True, "lora_dropout": 0.2}], ids=["dpo", "kto"])
def test_a_run_resumes_exactly_and_scores_no_row_twice(own, job, tmp_path, capsys):
    job |= {**own, "logging_steps": 3, "do_predict": True}
    whole = finetune(job, output_dir=tmp_path / "whole")
    printed = capsys.readouterr()
    assert printed.out.count("The reference scored") == 2 and "reward_accuracy: " in printed.out
    assert not printed.err
    stop_at(2, job)
    capsys.readouterr()
    resumed = finetune(job)
    assert "The reference scored" not in capsys.readouterr().out
    assert_same_run(resumed, whole)
    assert curve(resumed, "rewards/accuracies", "rewards/margins") == curve(
        whole, "rewards/accuracies", "rewards/margins"
    )
    assert curve(whole, "rewards/margins")[-1] > 0
    assert "Reward margin" in (whole / "report.html").read_text()


def test_a_short_run_scores_only_its_own_rows_and_can_be_made_longer(job, tmp_path, capsys):
    job |= {"lr_scheduler": "constant", "save_steps": 1}
    finetune(job, max_steps=1)
    assert "scored 4 rows for training" in capsys.readouterr().out
    longer = finetune(job, max_steps=4)
    assert "scored 7 rows for training" in capsys.readouterr().out
    assert weight_gap(longer, finetune(job, max_steps=4, output_dir=tmp_path / "whole")) == 0
    finetune(job, max_steps=5, beta=0.2, status=2)
    assert "beta was 0.1 and is now 0.2" in capsys.readouterr().err


def test_a_finished_run_is_evaluated_against_its_reference_and_exports_and_generates(job, tmp_path, capsys):
    run = finetune(job, max_steps=2)
    evaluating = {**job, "model_name_or_path": run, "do_train": False, "output_dir": tmp_path / "scores"}
    assert scores(finetune(evaluating)) == pytest.approx(scores(run), abs=1e-5)
    finetune(evaluating, do_predict=True, status=2)
    assert "Run the training's own command" in capsys.readouterr().err
    at_once = finetune(job, max_steps=2, do_predict=True, output_dir=tmp_path / "at once")
    assert scores(finetune(job, max_steps=2, do_predict=True)) == scores(at_once)
    assert main(["export", str(run), "--to", str(tmp_path / "export")]) == 0
    assert weight_gap(tmp_path / "export", job["model_name_or_path"]) > 0
    assert main(["generate", str(run), "--prompt", "red:", "--tgt_length", "2"]) == 0


def test_a_lora_run_is_evaluated_on_new_rows_unless_it_began_with_an_adapter(job, tmp_path, capsys):
    run = finetune(job, lora=True, max_steps=2)
    foreseen = finetune(job, lora=True, max_steps=2, do_predict=True, output_dir=tmp_path / "foreseen")
    evaluating = {**job, "do_train": False, "do_predict": True, "output_dir": tmp_path / "scores"}
    assert scores(finetune(evaluating, model_name_or_path=run)) == pytest.approx(scores(foreseen), abs=1e-5)
    second = finetune(job, lora_path=run, max_steps=1, output_dir=tmp_path / "second")
    finetune(evaluating, model_name_or_path=second, output_dir=second, status=2)
    assert "The reference has not scored these rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    "own", [{"lora": True, "weight_quantize_algo": "nf4", "bf16": True}, {"adapter": "seq_bn"}], ids=["nf4", "adapter"]
)
def test_a_frozen_model_starts_as_its_reference_and_learns(own, job, tmp_path):
    job["model_name_or_path"] = tiny.write_model(tmp_path / "base", hidden_size=64)
    run = finetune(job, **own, per_device_train_batch_size=11, max_steps=4)
    losses = curve(run, "loss")
    assert losses[0] == pytest.approx(np.log(2))
    assert losses[-1] < losses[0] - 0.01


def test_a_dry_run_counts_a_prompt_once(job, capsys):
    finetune(job, dry_run=True, num_train_epochs=1)
    tokens = int(capsys.readouterr().out.partition("tokens: about ")[2].partition(", ")[0].replace(",", ""))
    characters = sum(len(text) for pair in text_pairs(11) for text in pair.values())
    assert 0.9 * characters < tokens <= characters


@pytest.mark.parametrize(("task", "sort"), [("dpo", [1, 0]), ("kto", [1])])
def test_paddlenlps_config_runs_with_only_its_paths_changed(task, sort, tiny_llama, tmp_path):
    rows = [{"src": [f"{n}:"], "tgt": [], "response": ["yes", "no"][: len(sort)], "sort": sort} for n in range(6)]
    data = tiny.write_data(tmp_path / "data", train=rows[:4], dev=[], test=rows[4:])
    paths = {"train_dataset_path": data / "train.json", "dev_dataset_path": data / "test.json"}
    own = {"loss_type": "sigmoid", "label_smoothing": 0.0, "ref_model_update_steps": -1} if task == "dpo" else {}
    config = {**PADDLENLP, **own, **paths, "model_name_or_path": tiny_llama, "output_dir": tmp_path / "run"}
    (tmp_path / "config.json").write_text(json.dumps(config, default=str))
    assert main(["finetune", str(tmp_path / "config.json")]) == 0
    assert main(["inspect", "--config", str(tmp_path / "config.json")]) == 0
    stored = json.loads((tmp_path / "run" / "training_args.json").read_text())
    taken = [stored[name] for name in ("task", "src_length", "max_length", "max_pair_length", "lora_alpha")]
    assert taken == [task, 2048, 4096, 4096 if task == "dpo" else None, None]
    assert "eval_rewards/chosen" in results(tmp_path / "run")


def test_keys_that_stand_for_others_or_have_no_effect_are_named(job, capsys):
    args = parse(flags({**job, "lora": True, "rslora_plus": True, "greedy_zero_padding": True, "simpo_gamma": 1}))
    assert (args.rslora, args.lora_plus_scale, args.lora_alpha, args.greedy_zero_padding) == (True, 4, 4, False)
    notices = capsys.readouterr().err
    assert "greedy_zero_padding has no effect" in notices and "simpo_gamma has no effect" in notices
    args = parse(flags({**job, "loss_type": "orpo", "beta": 0.5, "pad_to_max_length": True}))
    notices = capsys.readouterr().err
    assert "beta only scales the logged rewards" in notices and "pad_to_max_length has no effect" in notices
    assert not args.pad_to_max_length


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"ref_model_update_steps": 10}, "cannot follow the model"),
        ({"loss_type": "dpop", "reference_free": True}, "Remove reference_free"),
        ({"loss_type": "sigmod"}, "loss_type must be one of"),
        ({"label_smoothing": 0.5}, "no longer preferred"),
        ({"pref_loss_ratio": 0}, "nothing would be learnt"),
        ({"task": "kto", "sft_loss_ratio": 1}, "sft_loss_ratio is for task=dpo"),
        ({"task": "causal_lm", "beta": 0.2}, "beta is for task=dpo or kto"),
        ({"eval_with_do_generation": True}, "is for task=causal_lm or seq2seq"),
        ({"pipeline_parallel_degree": 2}, "does not run with pipeline parallelism"),
        ({"train_dataset_path": "pairs.jsonl"}, "both name the data"),
    ],
)
def test_settings_without_meaning_are_refused(own, message, job):
    with pytest.raises(UserError, match=message):
        parse(flags({**job, **own}))


def test_the_shipped_config_runs(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    small = {"model_name_or_path": tiny_llama, "output_dir": tmp_path, "max_steps": 1, "max_eval_samples": 4}
    assert main(["finetune", "llm/config/dpo.json", *flags(small), "--threads", "1"]) == 0
    assert "eval_rewards/accuracies" in results(tmp_path)


def test_the_first_format_of_the_reference_opens_and_a_damaged_one_is_named(tmp_path):
    sample = Path(__file__).with_name("format_1")
    (row,) = answer_rows(PairCollator(0)(token_pairs()[:1]))
    assert load_reference(sample) == {row_key(row): [-1.5, -2.25]}
    (tmp_path / REFERENCE_FILE).write_bytes((sample / REFERENCE_FILE).read_bytes()[:100])
    with pytest.raises(UserError, match="is damaged"):
        load_reference(tmp_path)
