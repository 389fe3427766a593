import re
import shutil

import pytest
from huggingface_hub import ModelCard

import paddle_trainers
from paddle_trainers import export
from tests import tiny
from tests.runs import finetune, results

AWKWARD = "a|b `c` <img src=x> [d](e)"


def card_of(run, folder, **keys):
    export(run, folder, **keys)
    return ModelCard.load(folder / "README.md")


@pytest.fixture(scope="module")
def run(tiny_llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("private")
    job = {
        "model_name_or_path": shutil.copytree(tiny_llama, root / "my: base"),
        "dataset_name_or_path": tiny.write_data(root / AWKWARD),
        "output_dir": root / "run",
        "prompt_template": "# Title\n---\n{src}",
    }
    job |= {"do_train": True, "do_eval": True, "eval_with_do_generation": True, "tgt_length": 2, "threads": 1}
    job |= {"max_steps": 2, "save_steps": 1, "learning_rate": 0.003, "report_to": "none", "wandb_api_key": "hunter2222"}
    return finetune(job, lora=True, lora_rank=4, lora_target_modules=".*[qv]_proj|.*up_proj")


@pytest.mark.parametrize("format", ["transformers", "peft", "gguf"])
def test_each_format_has_the_base_the_data_the_settings_and_the_scores(format, run, tmp_path):
    card = card_of(run, tmp_path / "out", format=format)
    assert card.data.to_dict() == {
        "library_name": format,
        "pipeline_tag": "text-generation",
        "tags": ["paddle-trainers"],
    }
    assert "tuned from the local model `my: base`" in card.text
    assert f"trained on 11 rows of `` {AWKWARD} ``." in card.text
    assert r'`"# Title\n---\n{src}"`' in card.text
    for row in ("steps | `2`", "learning_rate | `0.003`", "lora_rank | `4`", r'| `[".*[qv]_proj\|.*up_proj"]` |'):
        assert row in card.text
    assert f"| dev | `loss` | {results(run)['eval_loss']:.4f} |" in card.text

    assert re.findall("^#.*", card.text, re.MULTILINE)[1:] == [
        "## Use",
        "## Precision",
        "## Data",
        "## Settings",
        "## Scores",
    ]
    rows = [row["src"] for seed in (0, 1) for row in tiny.text_rows(5, seed)]
    for private in (run.parent.name, "hunter2222", "runtime", *rows):
        assert private not in card.content


def test_scores_say_that_they_came_before_the_rounding(run, tmp_path):
    assert "measured before the weights were rounded to float16" in card_of(run, tmp_path / "out", dtype="float16").text


def test_a_checkpoint_has_none_of_the_final_scores(run, tmp_path):
    text = card_of(run / "checkpoint-1", tmp_path / "out").text
    assert "| steps | `1` |" in text
    assert "`loss`" not in text


def test_scores_of_a_quantized_base_are_not_those_of_the_merged_weights(job, tmp_path):
    run = finetune(job, lora=True, weight_quantize_algo="nf4", max_steps=1, do_eval=True)
    text = card_of(run, tmp_path / "out").text
    assert '| weight_quantize_algo | `"nf4"` |' in text
    assert "`loss`" not in text


def test_a_folder_with_no_settings_claims_nothing(tiny_llama, tmp_path):
    text = card_of(tiny_llama, tmp_path / "out").text
    assert "No base model is recorded" in text
    assert text.count("Not recorded.") == 2


def test_rows_from_memory_are_counted_and_not_shown(job, tmp_path):
    rows = tiny.text_rows(7)
    data = {"train": rows, "dev": job["dataset_name_or_path"] / "dev.json"}
    run = paddle_trainers.finetune(**{**job, "dataset_name_or_path": data, "max_steps": 1})
    text = card_of(run, tmp_path / "out").text
    assert re.search(r"trained on 7 rows of `the train data in memory \(\w+\)`\.", text)
    assert not any(row["src"] in text for row in rows)


def test_only_data_from_the_hub_has_its_whole_name(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("client/letters", "client/unused"):
        shutil.copytree(job["dataset_name_or_path"], name)
    data = {"client/letters": 1, "client/unused": 0}
    keys = {"dataset_name_or_path": data, "max_steps": 1, "additional_special_tokens": ["</note>"]}
    run = paddle_trainers.finetune(**job | keys)
    shutil.rmtree("client")
    text = card_of(run, tmp_path / "local").text
    assert "rows of `letters`." in text
    assert '| additional_special_tokens | `["</note>"]` |' in text
    monkeypatch.setattr("paddle_trainers.checkpoint.export.card.is_cached", lambda dataset: True)
    assert "rows of `client/letters`." in card_of(run, tmp_path / "hub").text
