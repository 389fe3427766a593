import json
import subprocess
import sys

import pytest

from paddle_trainers.api.settings.given import config_values
from paddle_trainers.cli import bench_options, federate, finetune, options
from paddle_trainers.cli.main import main
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.finetune import finetune_key_groups
from paddle_trainers.errors import UserError

COLUMNS = {"src": "question", "tgt": "answer"}
FORMS = [
    ["--columns", "src=question,tgt=answer"],
    ["--columns", "src=question", "tgt=answer"],
    ["--columns=src=question", "tgt=answer"],
    ["--columns", json.dumps(COLUMNS)],
]
NEEDED = ["--model_name_or_path=m", "--dataset_name_or_path=d", "--do_train", "--report_to=none"]


def parse(*argv):
    parser = options.KeyParser("tool", "A command with a file.")
    parser.add_argument("file")
    parser.add_keys(DataSettings, ["columns", "chat_template", "skip_bad_rows", "max_length"])
    parser.keep_abbreviation("--c", "--chat_template")
    return parser.parse(argv)


@pytest.mark.parametrize("form", FORMS)
def test_finetune_federate_and_bench_take_each_form_of_columns(form, tmp_path):
    needed = [*NEEDED, f"--output_dir={tmp_path}"]
    assert finetune.parse([*form, *needed]).columns == COLUMNS

    clients = json.dumps([{"name": "a", "task": "seq2seq", "dataset_name_or_path": "d"}])
    federation = federate.parse([*form, "--method=isolated", f"--output_dir={tmp_path}", "--clients", clients])
    assert federation.clients["a"].columns == COLUMNS

    for command in (["run"], ["count", "--baseline", "counts.json"]):
        args = bench_options.parse([*command, *form, "job.json"])
        assert args.config.name == "job.json"
        assert finetune.parse(["--columns", args.settings["columns"], *needed]).columns == COLUMNS


@pytest.mark.parametrize("form", FORMS)
def test_generate_takes_each_form_of_columns(form, tiny_llama, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("note,question,answer\nx,one,two\n")
    assert main(["generate", *form, str(tiny_llama), "--input", str(tmp_path / "rows.csv"), "--tgt=1"]) == 0
    row = json.loads(capsys.readouterr().out)
    assert (row["src"], row["tgt"]) == ("one", "two")


@pytest.mark.parametrize("form", [*FORMS, ["--col", "src=question", "tgt=answer"]])
def test_a_commands_own_argument_may_follow_the_pairs(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "year=2024.csv").touch()
    for file in ("rows.csv", "year=2024.csv", "year=*.csv"):
        for argv in ([*form, file], [file, *form]):
            args = parse(*argv)
            assert (args.file, args.columns) == (file, COLUMNS)


def test_flags_are_typed_and_may_be_abbreviated():
    args = parse("f", "--max", "1e3", "--c=none", "--skip_bad_rows")
    values = options.flag_values(args, ["columns", "max_length", "chat_template", "skip_bad_rows"])
    assert values == {"max_length": 1000, "chat_template": "none", "skip_bad_rows": True}
    assert parse("--skip_bad_rows", "False", "f").skip_bad_rows is False


def test_a_wrong_value_names_its_flag():
    with pytest.raises(UserError, match="--max_length: must be a whole number, not 'long'"):
        parse("f", "--max_length", "long")


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("generate m --prompt a --max_new_tokens 5", "Here that is 'tgt_length'."),
        ("generate --model_name_or_path m --prompt a", "generate MODEL_OR_RUN"),
        ("generate m --prompt a top_k=5", "as --top_k 5."),
        ("generate m", "--prompt --input is required"),
        ("chat m --do_sample", "set top_k to 0 or above 1"),
        ("chat m --temprature=2", "Did you mean 'temperature'?"),
        ("inspect f --model_name_or_path m", "Here that is 'model'."),
        ("finetune --output_dir o check_memory=false", "as --check_memory false."),
        ("finetune --lora weight_quantize_algo=nf4", "as --weight_quantize_algo nf4."),
        ("finetune --lora_target_modules q_proj lora_rank=2", "as --lora_rank 2."),
    ],
)
def test_a_mistaken_flag_gets_one_line_of_advice(command, advice, capsys):
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert advice in line


def test_a_value_may_look_like_a_setting(tmp_path):
    flags = "--dataset_name_or_path a=3 seed=1 --chat_template_kwargs a=1 seed=2 --prompt_template task={src}"
    args = finetune.parse([*NEEDED, f"--output_dir={tmp_path}", *flags.split()])
    assert args.dataset_name_or_path == ["a=3", "seed=1"]
    assert (args.chat_template_kwargs, args.prompt_template) == ({"a": 1, "seed": 2}, "task={src}")


def test_some_keys_of_a_config_are_read_and_the_rest_left(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("max_length: 1e3\nlazy: perhaps\nlearning_rate: 1\ncolumns:\n")
    assert config_values(str(config), DataSettings, ["max_length", "columns"]) == {"max_length": 1000}
    with pytest.raises(UserError, match="config.yaml, lazy must be true or false"):
        config_values(str(config), DataSettings, ["lazy"])


def test_finetunes_help_has_every_key_and_imports_no_paddle():
    program = "import sys; from paddle_trainers.cli.main import main; main(['finetune', '--help']); "
    program += "sys.exit('paddle' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0
    for group in finetune_key_groups():
        assert f"\n{group.title}:\n  --{group.keys[0].name}" in done.stdout
    for name in ("adapter", "adapter_name", "adapter_options", "fuse_adapters"):
        assert f"\n  --{name}\n" in done.stdout
