"""Runs every `sh` and `python` block of the manual, unless `<!-- not run: REASON -->` stands above it.

A page's blocks run in order, in one folder. A block under `<!-- file: NAME -->` is written to that file. To be quick,
SmolLM2 is a tiny random model with the real tokenizer, and each command is cut to a few steps.
"""

import csv
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_trainers.cli.main import main
from paddle_trainers.models.hub import model_folder
from tests import runs, tiny
from tests.bench.fakes import log_text
from tests.bench.repositories import commit, git
from tests.docs.pages import PAGES, blocks, name_of

pytestmark = pytest.mark.hub

_FINETUNE = {"max_steps": 2, "max_eval_samples": 2}
# Later flags win, so these are added at the end.
SHORTER = {
    "finetune": _FINETUNE,
    "llm/run_finetune.py": _FINETUNE,
    "federate": {"rounds": 1, "local_steps": 1, "max_eval_samples": 2},
    "generate": {"tgt_length": 4},
    "chat": {"tgt_length": 4},
    "run": {"runs": 1, "max_steps": 7},
}


@pytest.fixture(scope="module")
def small_smollm(tmp_path_factory):
    real = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 49152, "max_position_embeddings": 2048}
    folder = tiny.write_model(tmp_path_factory.mktemp("smollm"), eos_token_id=2, **sizes)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(real / name, folder / name)
    return lambda text: re.sub(r"HuggingFaceTB/SmolLM2-[\w.-]*\w", str(folder), text)


@pytest.fixture
def clone(tmp_path, monkeypatch, small_smollm):
    """A reader's working folder: the shipped configs and samples, some data of their own, and a config for it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello.\n"))
    shutil.copytree(runs.ROOT / "llm", "llm")
    for config in Path("llm/config").glob("*.json"):
        config.write_text(small_smollm(config.read_text()))
    with open("my.csv", "w", newline="") as file:
        rows = [(row["src"], row["tgt"]) for row in tiny.text_rows(20)]
        csv.writer(file).writerows([("question", "answer"), *rows])
    own = json.loads(Path("llm/config/own_data.json").read_text())
    Path("job.json").write_text(json.dumps({**own, "dataset_name_or_path": "my.csv", "dev_fraction": 0.1}))


@pytest.fixture
def project_that_slowed_down(clone, tmp_path, monkeypatch):
    """In a shell, `paddle-trainers` prints the step lines of the commit that is checked out."""
    git("init", "--initial-branch=main")
    commit("steps.log", log_text(0.1))
    git("tag", "v1.0")
    commit("steps.log", log_text(0.2))
    stand_in = tmp_path / "bin/paddle-trainers"
    stand_in.parent.mkdir()
    stand_in.write_text("#!/bin/sh\ncat steps.log\n")
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(stand_in.parent), prepend=os.pathsep)


def run_command(words):
    for word in words[1:]:
        if word in SHORTER:
            words = [*words, *runs.flags(SHORTER[word])]
            break
    if words[0] == "paddle-trainers":
        assert main(words[1:]) == 0
    elif words[0] == "python":
        environment = {**os.environ, "PYTHONPATH": str(runs.ROOT)}
        subprocess.run([sys.executable, *words[1:]], check=True, env=environment, timeout=300)
    elif shutil.which(words[0]):
        subprocess.run(words, check=True, stdin=subprocess.DEVNULL, timeout=300)
    else:
        assert words[0].startswith("llama-"), f"{words[0]} is no command"
        pytest.skip("the last example needs llama.cpp on PATH")


@pytest.mark.parametrize("page", [page for page in PAGES if any(each.is_run for each in blocks(page))], ids=name_of)
def test_the_examples_run(page, clone, small_smollm, request):
    names = {"__name__": "__main__"}
    for block in blocks(page):
        text = small_smollm(block.text)
        if block.mark.startswith("file: "):
            Path(block.mark.removeprefix("file: ")).write_text(text)
        elif block.is_run and block.language == "python":
            exec(text, names)
        elif block.is_run:
            if "--base-ref" in text:
                request.getfixturevalue("project_that_slowed_down")
            for line in text.replace("\\\n", " ").splitlines():
                run_command(shlex.split(line, comments=True))


def test_without_its_penalty_the_custom_loss_is_the_usual_one_on_packed_rows(tiny_llama, tiny_data, tmp_path):
    from paddle_trainers import FinetuneArguments, LlamaTrainer, load_model

    names = {}
    example = blocks(runs.ROOT / "docs/extending.md")[0].text
    exec(example.partition("\nargs = ")[0].replace("1e-4", "0"), names)
    losses = []
    for trainer_type in (names["ZLossTrainer"], LlamaTrainer):
        args = FinetuneArguments(output_dir=tmp_path / trainer_type.__name__, max_steps=1, zero_padding=True, threads=1)
        trainer = trainer_type(model=load_model(tiny_llama), args=args, train_dataset=tiny_data)
        losses.append(trainer.train().training_loss)
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
