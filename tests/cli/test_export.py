import json
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_trainers import load_model
from paddle_trainers.checkpoint.adapters.lora_files import load_lora
from paddle_trainers.checkpoint.contents import save_weights
from paddle_trainers.checkpoint.export import transformers_files
from paddle_trainers.cli.main import main
from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.text.prompts import encode_prompt
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from tests import tiny
from tests.faults import stop_at
from tests.references.export_cases import CASES, export_case, logits
from tests.references.record_export import export_chat_run, sample
from tests.runs import finetune, results, weights

REFERENCES = Path(__file__).parent.parent / "references"
KILLED_AFTER_THE_WEIGHTS = """
import os, sys
from paddle_trainers.cli.main import main
from paddle_trainers.checkpoint.export import transformers_files
transformers_files.write_json = lambda *_: os.kill(os.getpid(), 9)
main(sys.argv[1:])
"""


def read(path):
    return json.loads(path.read_text())


def exported(run, target, *options, status=0):
    assert main(["export", str(run), "--to", str(target), *options]) == status
    return target


@pytest.fixture(scope="module")
def recorded():
    return read(REFERENCES / "export.json")


@pytest.mark.parametrize("name", CASES)
def test_exports_are_what_transformers_and_peft_read(name, tmp_path, recorded):
    unmerged = logits(export_case(name, tmp_path))
    case = recorded[name]
    assert sample(unmerged) == pytest.approx(case["logits"], abs=1e-3)
    assert read(tmp_path / "merged" / "config.json") == case["config"]
    config = read(tmp_path / "adapter" / "adapter_config.json")
    assert config == {**case["adapter_config"], "base_model_name_or_path": str(tmp_path / "base")}
    # peft's own formula, in its names and shapes.
    expected = weights(tmp_path / "base")
    terms = weights(tmp_path / "adapter")
    scale = config["lora_alpha"] / config["r"] ** (0.5 if config["use_rslora"] else 1)
    for key in (key for key in terms if "lora_A" in key):
        layer = key.removeprefix("base_model.model.").replace(".lora_A", "")
        expected[layer] = expected[layer] + scale * terms[key.replace("lora_A", "lora_B")] @ terms[key]
    merged = weights(tmp_path / "merged")
    assert merged.keys() == expected.keys() and max(abs(merged[key] - expected[key]).max() for key in merged) < 1e-6
    for folder in ("merged", "adapter"):
        np.testing.assert_allclose(logits(load_model(tmp_path / folder)), unmerged, atol=1e-3)


def test_the_chat_template_and_its_stop_token_are_carried(tmp_path, recorded):
    folder = export_chat_run(tmp_path)
    assert encode_prompt("é !", DataSettings(), TextTokenizer.from_folder(folder), chat=True) == recorded["chat"]["ids"]
    assert read(folder / "generation_config.json")["eos_token_id"] == recorded["chat"]["stop"] == [1, 0]


def test_stop_tokens_that_only_the_base_models_generation_config_names_are_carried(job, tmp_path, capsys):
    base = tiny.write_model(tmp_path / "base")
    (base / "generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    run = finetune(job, model_name_or_path=base, lora=True, max_steps=1, prompt_template="Q {src}\n")
    assert read(exported(run, tmp_path / "out") / "generation_config.json")["eos_token_id"] == [0, 7]
    assert r"prompts as 'Q {src}\n'" in capsys.readouterr().out


def test_a_folder_that_peft_wrote_is_trained_on(job, tiny_llama, recorded):
    adapter = REFERENCES / "peft_adapter"
    assert sample(logits(load_lora(load_model(tiny_llama), adapter))) == pytest.approx(
        recorded["peft_adapter"], abs=1e-3
    )
    run = finetune(job, lora_path=adapter, learning_rate=1e-9)
    assert sample(logits(load_model(run))) == pytest.approx(recorded["peft_adapter"], abs=1e-3)


def test_a_local_folder_is_trained_and_exported_offline_in_shards(job, tmp_path, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("a connection was opened"))
    monkeypatch.setattr(transformers_files, "SHARD_BYTES", 60_000)
    run = finetune(job, do_eval=True)
    (tmp_path / "out").mkdir()
    folder = exported(run, tmp_path / "out")
    places = read(folder / "model.safetensors.index.json")["weight_map"]
    shapes = {name: load_file(folder / file)[name].shape for name, file in places.items()}
    assert len(set(places.values())) > 1
    assert shapes == {name: array.shape for name, array in tiny.random_weights(tiny.CONFIG).items()}
    again = finetune(job, model_name_or_path=folder, output_dir=tmp_path / "again", do_train=False, do_eval=True)
    assert results(again)["eval_loss"] == results(run)["eval_loss"]


def test_half_precision_weights_stay_as_they_are(tiny_llama, tmp_path):
    run = shutil.copytree(tiny_llama, tmp_path / "run")
    save_weights(load_model(tiny_llama, dtype="bfloat16"), run, 0)
    folder = exported(run, tmp_path / "out")
    assert read(folder / "config.json")["torch_dtype"] == "bfloat16"
    for name, array in weights(tiny_llama).items():
        assert weights(folder)[name].tobytes() == array.astype(ml_dtypes.bfloat16).tobytes()


def test_refusals_leave_nothing_behind(job, tmp_path, capsys):
    run = job["output_dir"]
    target = tmp_path / "exports" / "out"

    def refusal(source, *options, to=target):
        before = set(tmp_path.rglob("*/*"))
        exported(source, to, *options, status=2)
        assert set(tmp_path.rglob("*/*")) == before
        return capsys.readouterr().err

    assert "There is no folder" in refusal(run)
    stop_at(2, job)
    assert "no whole final weights" in refusal(run)
    exported(run / "checkpoint-2", tmp_path / "early")
    finetune(job)
    assert "no adapter to write" in refusal(run, "--adapter")
    for taken in (run, run / "config.json"):
        assert "is not an empty folder" in refusal(run, to=taken)
    assert "alibi=True, which transformers cannot" in refusal(tiny.write_model(tmp_path / "a", alibi=True))
    assert "'ntk', which transformers cannot" in refusal(tiny.write_model(tmp_path / "n", rope_scaling_type="ntk"))
    (run / "config.json").write_text("{}")
    assert "config.json does not match its checksum" in refusal(run)


def test_a_killed_export_leaves_no_folder_that_looks_finished(tmp_path, capsys):
    export_case("tied", tmp_path)
    command = ["export", str(tmp_path / "run"), "--to", str(tmp_path / "out")]
    assert subprocess.run([sys.executable, "-c", KILLED_AFTER_THE_WEIGHTS, *command]).returncode == -9
    assert not (tmp_path / "out").exists() and list(tmp_path.glob(".out.*.partial/model.safetensors"))
    assert main(command) == 0 and "an export that has not finished" in capsys.readouterr().err
