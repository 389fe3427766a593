"""Whole runs on which a template's date, its variables or an earlier release's rules bear."""

import json

from paddle_trainers.cli.main import main
from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.text.prompts import encode_prompt
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from tests import tiny
from tests.data.release_cases import MARKED_PAIRS, RECORDED
from tests.data.support import write_rows
from tests.runs import ROOT, finetune, flags

DATED = (
    "{{ strftime_now('%d %b %Y') }} {{ mode }}\n"
    "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
)


def recorded_settings(run):
    return json.loads((run / "training_args.json").read_text())


def test_a_run_keeps_its_date_and_its_variables(job, tmp_path, capsys):
    job |= {"chat_template": DATED, "chat_template_kwargs": "mode=brief", "save_steps": 1}
    assert recorded_settings(finetune(job, max_steps=1, output_dir=tmp_path / "today"))["chat_template_date"] > "2025"
    finetune(job, max_steps=1, chat_template_date="2024-02-29")  # which stands for a run that began on that day
    run = finetune(job, max_steps=2)
    assert "Resuming from" in capsys.readouterr().out
    settings = recorded_settings(run)
    assert (settings["chat_template_date"], settings["chat_template_kwargs"]) == ("2024-02-29", {"mode": "brief"})

    assert main(["export", str(run), "--to", str(tmp_path / "exported")]) == 0
    exported = TextTokenizer.from_folder(tmp_path / "exported")
    prompt = exported.decode(encode_prompt("a", DataSettings(), exported, chat=True))
    assert "2024" not in prompt and " brief\nuser: a" in prompt


def test_a_checkpoint_of_the_release_resumes_on_the_same_data_only(job, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", MARKED_PAIRS)
    run = finetune(job, dataset_name_or_path=data, max_steps=1, save_steps=1)
    for path in (run / "manifest.json", run / "checkpoint-1/manifest.json"):  # as the release would have written them
        manifest = json.loads(path.read_text())
        del manifest["data_rules"]
        manifest["run"] |= {"train_data": json.loads(RECORDED.read_text())["marked pairs"], "train_rows": 16}
        path.write_text(json.dumps(manifest))
    edited = write_rows(tmp_path / "edited.jsonl", [{**MARKED_PAIRS[0], "src": "another"}, *MARKED_PAIRS[1:]])
    finetune(job, dataset_name_or_path=edited, max_steps=2, status=2)
    assert "train_data was" in capsys.readouterr().err
    finetune(job, dataset_name_or_path=data, max_steps=2)
    told = capsys.readouterr()
    assert "Resuming from" in told.out and "some rows now tokenise differently" in told.err


def test_the_config_for_ones_own_data_has_no_prompt_template(tiny_llama, tmp_path):
    rows = [{"text": row["tgt"]} for row in tiny.text_rows(10)]
    data = flags({"dataset_name_or_path": write_rows(tmp_path / "my.jsonl", rows), "dev_fraction": 0.1})
    small = flags({"model_name_or_path": tiny_llama, "output_dir": tmp_path / "run", "threads": 1})
    assert main(["finetune", str(ROOT / "llm/config/own_data.json"), *data, *small]) == 0
    assert recorded_settings(tmp_path / "run")["prompt_template"] == "{src}"
