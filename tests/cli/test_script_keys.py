"""The keys of PaddleNLP's scripts and benchmark configs, and those of other trainers."""

import json
from dataclasses import fields

import pytest

from paddle_trainers import FinetuneArguments, UserError
from paddle_trainers.cli import finetune as command
from paddle_trainers.config import foreign_keys, script_keys
from tests.runs import curve, finetune

# What PaddleNLP's benchmarks add to a plain config, for one card.
SPEED_KEYS = {
    "use_fused_rms_norm": True,
    "use_fused_rope": True,
    "use_fast_layer_norm": True,
    "use_fused_linear_cross_entropy": True,
    "recompute_granularity": "full_attn",
    "tensor_parallel_output": True,
    "virtual_pp_degree": 1,
    "autotuner_benchmark": False,
    "hidden_dropout_prob": 0,
    "sharding_parallel_config": "split_param enable_stage1_overlap",
    "tensor_parallel_config": "enable_delay_scale_loss",
    "ignore_save_lr_and_optim": True,
    "load_best_model_at_end": True,
    "save_strategy": "no",
}


@pytest.fixture
def parse(tmp_path):
    def parse(*words, **keys):
        needed = {"model_name_or_path": "m", "dataset_name_or_path": "d", "output_dir": str(tmp_path), "do_train": True}
        (tmp_path / "run.json").write_text(json.dumps({**needed, "report_to": "none", **keys}))
        return command.parse([str(tmp_path / "run.json"), *words])

    return parse


def test_keys_that_only_tune_speed_leave_the_run_as_it_is(job, tmp_path, capsys):
    plain = finetune(job, max_steps=2, zero_padding=True, max_length=80)
    capsys.readouterr()
    tuned = finetune(job, max_steps=2, intokens=1, max_length=80, output_dir=tmp_path / "tuned", **SPEED_KEYS)
    assert curve(tuned, "loss", "grad_norm") == curve(plain, "loss", "grad_norm")
    (notice,) = capsys.readouterr().err.splitlines()
    assert "without sharding_parallel_config and ignore_save_lr_and_optim" in notice
    assert "without load_best_model_at_end" in notice


def test_every_key_that_paddlenlp_declares_is_taken_at_its_default_or_named(parse):
    from paddlenlp.trl import DataConfig, ModelConfig, SFTConfig

    ours = {field.name for field in fields(FinetuneArguments)}
    theirs = {field.name: field.default for config in (DataConfig, ModelConfig, SFTConfig) for field in fields(config)}
    named = {"max_seq_length", "dataset_text_field", "dataset_kwargs", "model_init_kwargs"}
    args = parse(**{name: value for name, value in theirs.items() if name not in ours | named})
    assert args.to_dict() | {"logging_dir": ""} == parse().to_dict() | {"logging_dir": ""}
    for name in named:
        with pytest.raises(UserError, match="Here that is|Write it as|Remove it|Change it there"):
            parse(**{name: theirs[name]})


def test_the_tables_name_only_keys_that_we_lack_and_point_to_ours():
    ours = {field.name for field in fields(FinetuneArguments)}
    assert not ours & {*script_keys.WITHOUT_EFFECT, *script_keys.NOT_OFFERED, *script_keys.RENAMED}
    assert [name for name in ours if foreign_keys.advice_for(name, ours)] == []
    assert set(foreign_keys.OTHER_NAMES) <= ours


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gradient_checkpointing": True}, "Here that is 'recompute'"),
        ({"packing": True}, "Here that is 'zero_padding'"),
        ({"save_only_model": True}, "A checkpoint always has the optimizer's state"),
        ({"eos_token": "<|end|>"}, "The tokenizer's own is used"),
        ({"dataloader_pin_memory": True}, "has no counterpart here"),
        ({"hub_revision": "main"}, "Nothing is sent to the Hub"),
        ({"generation_max_length": 9}, "Here that is 'tgt_length'"),
        ({"optim": "adamw_torch"}, "Write adamw for any AdamW"),
        ({"optim": "adafactor"}, "For Adafactor, set adafactor"),
        ({"lora_r": 8}, "Here that is 'lora_rank'"),
        ({"eval_strategy": "epoch"}, "Here that is 'evaluation_strategy'"),
        (
            {"target_modules": ["q"], "dislora_rank": 8, "dislora": True},
            "dislora is on, and that method is not offered",
        ),
        ({"rope_scaling_factor": 4}, "set rope_scaling in its config.json"),
        ({"autotuner_benchmark": 1}, "For the same run, set benchmark"),
        ({"to_static": True}, "models run as dynamic graphs only"),
        ({"recompute_granularity": "ful"}, "Did you mean 'full'"),
        ({"use_fused_rope": "maybe"}, "must be true or false"),
        ({"intokens": True, "zero_padding": False}, "are one setting"),
        ({"task": "classification", "hidden_dropout_prob": 0.2}, "would be ignored"),
        ({"task": "seq2seq", "neftune_noise_alpha": 10}, "neftune_noise_alpha is for task=causal_lm"),
    ],
)
def test_a_refusal_gives_the_reason_or_our_name(parse, keys, message):
    with pytest.raises(UserError, match=message):
        parse(**keys)


def test_a_flag_wins_under_either_name(parse):
    assert parse("--intokens", "1", zero_padding=False).zero_padding
    assert not parse("--zero_padding", "0", intokens=True).zero_padding


def test_noise_that_is_sized_and_not_turned_on_is_named(parse, capsys):
    parse(neftune=True, neftune_noise_alpha=5)
    assert capsys.readouterr().err == ""
    parse(neftune_noise_alpha=5)
    assert "neftune_noise_alpha has no effect" in capsys.readouterr().err
