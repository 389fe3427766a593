"""docs/reference/keys.md follows the declarations, and a new key takes one line."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import fields

from paddle_trainers import FinetuneArguments
from paddle_trainers.config import inherited
from tests.runs import ROOT

NEW_KEY = """\
    strip_marks: int = key(0, "How many marks to strip.", check=at_least(0), effects=Effect.TOKENIZING)

"""
TRIAL = """
import contextlib, io, json, runpy
from paddle_trainers.cli import finetune
from paddle_trainers.cli.main import main

def printed(*argv):
    stream = io.StringIO()
    with contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream), contextlib.suppress(SystemExit):
        main(argv)
    return stream.getvalue()

needed = ["--model_name_or_path=m", "--dataset_name_or_path=d", "--output_dir=o", "--do_train", "--report_to=none"]
docs = runpy.run_path("docs/update_reference.py")
print(json.dumps({
    "help": [printed(command, "--help") for command in ("finetune", "generate")],
    "refusal": printed("finetune", *needed, "--strip_marks=-1"),
    "cache_key": finetune.parse([*needed, "--strip_marks", "1e1"]).cache_key(),
    "page": docs["updated"](docs["PAGES"][0].read_text()),
}))
"""


def test_the_declared_keys_of_paddlenlp_exist():
    names = {field.name for field in fields(FinetuneArguments)}
    declared = [each.name for each in inherited.INHERITED_KEYS]
    declared += [*inherited.HARMLESS, *inherited.PADDLENLP_ONLY, *inherited.REFUSED]
    assert set(declared) <= names
    assert len(set(declared)) == len(declared)


def test_one_new_field_gets_its_flag_help_check_cache_effect_and_row(tmp_path):
    for folder in ("paddle_trainers", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    source = tmp_path / "paddle_trainers/config/data.py"
    end_of_fields = "    def check_together("
    source.write_text(source.read_text().replace(end_of_fields, NEW_KEY + end_of_fields))

    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", TRIAL], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])

    for text in found["help"]:
        assert "--strip_marks" in text
        assert "How many marks to strip." in text
    assert found["refusal"] == "error: strip_marks must be at least 0, not -1.\n"
    assert found["cache_key"]["strip_marks"] == 10
    assert "| `strip_marks` | `0` | How many marks to strip. |" in found["page"]
