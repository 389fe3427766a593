"""A trainer that is built by hand acts on each key of FinetuneArguments, or says that it does not."""

import re
from dataclasses import dataclass
from pathlib import Path

import pandas
import pytest

import paddle_trainers as pt
from paddle_trainers import UserError
from paddle_trainers.adapters.lora import lora_config_of, lora_layers
from paddle_trainers.callbacks import UploaderCallback
from paddle_trainers.config.finetune import FinetuneSettings, row_keys
from paddle_trainers.config.keys import keys_of
from paddle_trainers.framework import paddle
from tests import runs, tiny, tiny_tasks
from tests.trainers.support import make_trainer

# isort: split
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers import AutoModelForCausalLM

ROWS = tiny.token_rows([3, 5])
# No code of a trainer's needs to name these.
TRUE_OF_ANY_TRAINER = {"check_memory", "lazy"}
READ_THROUGH_A_METHOD = {"weight_blocksize", "weight_double_quant", "weight_double_quant_block_size"}
READ_THROUGH_A_METHOD |= {"sft_loss_ratio", "reference_free"}


@pytest.fixture
def make(tiny_llama, tmp_path):
    def make(model=None, rows=ROWS, cls=pt.LlamaTrainer, given=None, **keys):
        args = pt.FinetuneArguments(output_dir=tmp_path / "run", max_steps=1, threads=1, report_to="none", **keys)
        return cls(model=model or pt.load_model(tiny_llama), args=args, train_dataset=rows, **given or {})

    return make


def test_no_key_is_read_by_the_job_alone():
    """A new key belongs in a trainer or a task, among the keys that shape rows, or in trainers/job_keys.py."""
    package = runs.ROOT / "paddle_trainers"
    folders = ("trainers", "tasks", "optim", "generation", "checkpoint", "callbacks", "parallel")
    code = "".join(path.read_text() for folder in folders for path in (package / folder).rglob("*.py"))
    keys = keys_of(FinetuneSettings)
    ours = keys.keys() - {each.name for each in FinetuneSettings.inherited_keys}
    aliases = {alias for each in keys.values() for alias in each.aliases}
    unread = {name for name in ours - aliases - set(row_keys()) if not re.search(rf"[.\"]{name}\b", code)}
    assert unread - TRUE_OF_ANY_TRAINER == READ_THROUGH_A_METHOD


def test_lora_leaves_the_models_own_weights_as_they_are(make, tiny_llama, tmp_path):
    model = pt.load_model(tiny_llama)
    before = [(weight, weight.numpy().copy()) for weight in model.parameters()]
    trainer = make(model, lora=True, lora_rank=3, lora_target_modules="q_proj", pad_to_multiple_of=16)
    trainer.train()
    trainer.save_model(tmp_path / "first")
    assert all((weight.numpy() == old).all() for weight, old in before)
    assert (lora_config_of(model).rank, len(lora_layers(model))) == (3, 2)
    assert trainer.data_collator(ROWS)["input_ids"].shape == (2, 16)
    assert make(lora_path=tmp_path / "first").evaluate(ROWS)["eval_loss"] == trainer.evaluate(ROWS)["eval_loss"]


def test_keys_that_a_program_has_acted_on_itself_pass_in_silence(make, tiny_llama, tmp_path, capsys):
    tokenizer = pt.load_tokenizer(tiny_llama)
    shared = {"rank_pattern": {"v_proj": 2}, "modules_to_save": ["norm"], "additional_special_tokens": ["<x>"]}
    model = pt.add_lora(
        pt.load_model(tiny_llama), 4, target_modules=["q_proj", "v_proj"], tokenizer=tokenizer, **shared
    )
    weights = len(model.parameters())
    keys = {"lora": True, "lora_rank": 4, "lora_target_modules": ["q_proj", "v_proj"], "model_name_or_path": tiny_llama}
    given = {"tokenizer": tokenizer, "callbacks": UploaderCallback(str(tmp_path / "copy"), str(tmp_path / "run"))}
    trainer = make(model, given=given, upload_to=tmp_path / "copy", **keys, **shared)
    trainer.train()
    assert len(model.parameters()) == weights
    assert trainer.tokenizer is tokenizer
    assert not capsys.readouterr().err


def test_a_program_may_score_its_model_and_then_add_lora_itself(make, tiny_llama):
    model = pt.load_model(tiny_llama)
    trainer = make(model, lora=True)
    trainer.evaluate(ROWS)
    pt.add_lora(model, target_modules="q_proj", seed=3)
    expected = make(pt.add_lora(pt.load_model(tiny_llama), target_modules="q_proj", seed=3))
    for each in (trainer, expected):
        each.train()
    assert trainer.evaluate(ROWS)["eval_loss"] == expected.evaluate(ROWS)["eval_loss"]

    trained = make(lora=True)
    trained.train()
    with pytest.raises(UserError, match="already has LoRA"):
        pt.add_lora(trained.model)


def test_paddlenlps_lora_gets_no_second_one(make, tiny_llama):
    model = LoRAModel(pt.load_model(tiny_llama), LoRAConfig(target_modules=[".*q_proj"], r=4, dtype="float32"))
    model.mark_only_lora_as_trainable()
    weights = len(model.parameters())
    assert len(make(model, lora=True, lora_rank=4).model.parameters()) == weights
    with pytest.raises(UserError, match="lora_rank=2"):
        make(model, lora=True, lora_rank=2)


@pytest.mark.parametrize(
    "keys",
    [
        {"lora_rank": 16},
        {"lora_target_modules": ["q_proj"]},
        {"rank_pattern": {"v_proj": 2}},
        {"modules_to_save": ["norm"]},
        {"trainable_token_indices": [5]},
    ],
    ids=str,
)
def test_a_key_that_is_untrue_of_the_models_lora_is_refused(make, tiny_llama, keys):
    with pytest.raises(UserError, match=f"^{next(iter(keys))}=.*already has a LoRA"):
        make(pt.add_lora(pt.load_model(tiny_llama)), lora=True, **keys)


def test_targets_beyond_the_models_lora_are_refused(make, tiny_llama):
    keys = {"lora": True, "lora_target_modules": "all-linear"}
    make(pt.add_lora(pt.load_model(tiny_llama), modules_to_save="o_proj"), **keys)
    with pytest.raises(UserError, match=r"^lora_target_modules="):
        make(pt.add_lora(pt.load_model(tiny_llama), target_modules="q_proj"), **keys)


@pytest.mark.parametrize("keys", [{"continue_training": False}, {"adapter": "seq_bn"}], ids=str)
def test_a_key_that_is_untrue_of_the_model_stops_its_training_and_not_its_evaluation(make, keys):
    trainer = make(**keys)
    assert trainer.evaluate(ROWS)["eval_loss"] > 0
    with pytest.raises(UserError, match=rf"{next(iter(keys))}.*finetune\(\.\.\.\)"):
        trainer.train()


@pytest.mark.parametrize("keys", [{"task": "dpo"}, {"upload_to": "copy"}], ids=str)
def test_a_key_that_the_program_may_have_a_use_for_is_named(make, keys, capsys):
    assert make(**keys).train().global_step == 1
    assert re.search(rf"{next(iter(keys))}.*finetune\(\.\.\.\)", capsys.readouterr().err)


def test_a_programs_own_fields_are_left_to_it(tiny_llama, tmp_path):
    @dataclass
    class Extended(pt.FinetuneArguments):
        folder: Path | None = None
        width: int | str | None = None

    args = Extended(output_dir=tmp_path, folder=tmp_path, width="auto")
    assert (args.folder, args.width) == (tmp_path, "auto")
    trainer, _ = make_trainer(tiny_llama, tmp_path, ROWS, own={"tokenizer_name_or_path": str(tmp_path)})
    assert trainer.tokenizer is None


def test_a_key_that_is_untrue_of_the_head_is_refused(make, tmp_path):
    model = pt.add_head(pt.load_model(tiny_tasks.write_encoder(tmp_path / "bert")), "regression")
    for name, value in {"problem_type": "multi_label", "head_depth": 1, "pooling": "max"}.items():
        with pytest.raises(UserError, match=f"^{name}=.*add_head"):
            make(model, None, pt.TaskTrainer, task="classification", **{name: value})


def test_keys_that_come_too_late_are_named(make, tiny_data, capsys):
    keys = {
        "max_length": 99,
        "dev_fraction": 0.5,
        "additional_special_tokens": ["<x>"],
        "model_name_or_path": tiny_data,
    }
    keys |= {"dataset_name_or_path": tiny_data, "eval_with_do_generation": True}
    make(**keys).evaluate(ROWS)
    notices = capsys.readouterr().err
    assert [name for name in keys if name not in notices] == []


def test_a_trainers_mistakes_are_user_errors(make, tiny_llama, tmp_path):
    model = pt.load_model(tiny_llama)
    nameless = pt.load_model(tiny_llama)
    del nameless.loaded_from, nameless.base_name
    optimizers = (paddle.optimizer.AdamW(parameters=model.parameters()), None)
    cases = {
        "Here that is 'lora_rank'": lambda: make(model, lora_r=4),
        "learning_rate must be a number": lambda: make(model, learning_rate="1e-3"),
        "lora must be True or False": lambda: make(model, lora="false"),
        "output_dir": lambda: pt.FinetuneArguments(max_steps=1),
        "args is a dict": lambda: pt.LlamaTrainer(model=model, args={}),
        "Here that is tokenizer": lambda: make(model, given={"processing_class": None}),
        r"FinetuneArguments\(lora=": lambda: make(model, given={"lora": True}),
        "would not train": lambda: make(model, given={"optimizers": optimizers}, lora=True),
        "need a tokenizer": lambda: make(nameless, tiny.text_rows(2)).train(),
        "has no known shape": lambda: make(model, [{"tokens": [1, 2]}]).train(),
        "A row needs input_ids": lambda: make(model, [[1, 2]]).train(),
        "one list of token ids": lambda: make(model, [{"input_ids": "a text", "labels": "a text"}]).train(),
        "Some rows have labels": lambda: make(model, [*ROWS, {"input_ids": [1]}]).train(),
        "Set max_steps": lambda: pt.LlamaTrainer(model=model, train_dataset=iter(ROWS), args=no_steps),
    }
    no_steps = pt.FinetuneArguments(output_dir=tmp_path / "run", threads=1)
    for message, mistake in cases.items():
        with pytest.raises(UserError, match=message):
            mistake()


def test_a_row_may_be_one_of_a_data_frame(make):
    frame = pandas.DataFrame(ROWS)
    trainer = make()
    assert trainer.evaluate([frame.iloc[0], frame.iloc[1]])["eval_loss"] == trainer.evaluate(ROWS)["eval_loss"]


def test_unshifted_labels_are_refused_and_repeated_tokens_are_not(make):
    class Shifting(pt.LlamaTrainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            return super().compute_loss(
                model, {"input_ids": inputs["input_ids"][:, :-1], "labels": inputs["labels"][:, 1:]}
            )

    unshifted = [{"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, 0]}]
    shifted = [{"input_ids": [5, 6, 7], "labels": [-100, 7, 0]}]
    trainer = make(rows=unshifted)
    with pytest.raises(UserError, match=r"input_ids\[:-1\] and labels\[1:\]"):
        trainer.train()
    repeating = [{"input_ids": [5, 7, 7], "labels": [-100, 7, 7]}, {"input_ids": [4, 9], "labels": [-100, 9]}]
    assert trainer.evaluate(repeating)["eval_loss"] > 0
    expected = trainer.evaluate(shifted)["eval_loss"]
    assert make(cls=Shifting).evaluate(unshifted)["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_an_evaluation_loses_nothing_of_a_finished_run(job, make, tiny_llama):
    run = runs.finetune(job, max_steps=1, do_eval=True, eval_with_do_generation=True, tgt_length=2)
    before = runs.contents(run)
    rows = tiny.text_rows(2, 7)
    keys = {"rows": None, "given": {"do_generation": True}, "tgt_length": 2}

    other = make(**keys)
    other.evaluate(rows)
    assert runs.contents(run).items() > before.items()
    assert other.record_file("eval").parent == run / "other-evaluations"
    assert len(runs.json_lines(other.record_file("eval"))) == 2

    make(pt.load_model(run), **keys).evaluate(rows)
    after = runs.contents(run)
    assert [name for name in before if after[name] != before[name]] == ["generated_output.json"]
    assert after["earlier-1/generated_output.json"] == before["generated_output.json"]

    by_paddlenlp = make(AutoModelForCausalLM.from_pretrained(str(run), dtype="float32"), **keys)
    by_paddlenlp.evaluate(rows)
    assert by_paddlenlp.record_file("eval").parent == run
