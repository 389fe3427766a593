"""Tokens that a run adds, and those that its model never learnt."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from paddle_trainers import load_tokenizer
from paddle_trainers.cli.main import main
from tests import runs, tiny

EMBEDDING = "model.embed_tokens.weight"
OLD_SIZE = tiny.CONFIG["vocab_size"]
ANSWERS = {"Is it red?": "Yes.", "Is it old?": "No."}
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def merged(run):
    assert main(["export", str(run), "--to", f"{run}-merged"]) == 0
    return runs.weights(run.with_name(f"{run.name}-merged"))


@pytest.mark.parametrize("tied", [True, False])
def test_with_lora_only_the_new_rows_of_the_tables_are_trained(tied, job, tmp_path):
    base = tiny.write_model(tmp_path / "base", tie_word_embeddings=tied)
    run = runs.finetune(
        job, model_name_or_path=base, lora=True, additional_special_tokens=["river", "pub"], weight_decay=0.1
    )
    assert load_tokenizer(run).encode("pubriver")["input_ids"] == [OLD_SIZE + 1, OLD_SIZE]
    before = runs.weights(base)
    after = merged(run)
    assert after.keys() == before.keys()
    for name in {EMBEDDING, "lm_head.weight"} & before.keys():
        assert np.array_equal(after[name][:OLD_SIZE], before[name])
        change = abs(after[name][OLD_SIZE:] - before[name].mean(axis=0)).max(axis=1)
        assert change.shape == (2,)
        assert (change > 1e-3).all()
    assert max(len(array) for array in runs.weights(run).values()) < OLD_SIZE


def test_a_new_row_starts_as_the_mean_row_and_trains_with_all_weights(job, tiny_llama):
    run = runs.finetune(job, additional_special_tokens=["river"], max_steps=1, learning_rate=1e-4)
    before = runs.weights(tiny_llama)[EMBEDDING]
    change = abs(merged(run)[EMBEDDING] - np.vstack([before, before.mean(axis=0)]))
    assert change.max(axis=1) == pytest.approx(1e-4, rel=0.1)  # AdamW's first step has the size of the rate


@pytest.fixture
def chat_job(tmp_path):
    """A base model whose template ends a turn with a token that has the same row as an unused one."""
    model = tiny.write_model(tmp_path / "model", vocab_size=OLD_SIZE + 2)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|unused|>", "<|done|>"])
    tokenizer.save(str(model / "tokenizer.json"))
    (model / "chat_template.jinja").write_text(TEMPLATE)
    weights = {name: array.copy() for name, array in load_file(model / "model.safetensors").items()}
    weights[EMBEDDING][-1] = 0.999 * weights[EMBEDDING][-2]
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
    rows = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in ANSWERS.items()
    ]
    return {
        "model_name_or_path": model,
        "dataset_name_or_path": tiny.write_data(tmp_path / "data", rows, rows, rows),
        "output_dir": tmp_path / "run",
        "do_train": True,
        "do_eval": True,
        "eval_with_do_generation": True,
        "tgt_length": 12,
        "max_steps": 60,
        "learning_rate": 0.01,
        "per_device_train_batch_size": 2,
        "threads": 1,
        "report_to": "none",
    }


def outputs(run):
    return [row["output"] for row in runs.json_lines(run / "generated_output.json")]


def test_lora_learns_to_stop_with_a_token_that_the_model_never_learnt(chat_job, capsys):
    run = runs.finetune(chat_job, lora=True)
    assert "LoRA also trains the embeddings of <|done|>, which start out" in capsys.readouterr().out
    assert outputs(run) == list(ANSWERS.values())
    trained = json.loads((run / "lora_config.json").read_text())["trainable_token_indices"]
    assert list(trained.values()) == [[OLD_SIZE + 1]] * 2


def test_without_that_row_no_answer_ends(chat_job):
    run = runs.finetune(chat_job, lora=True, train_untrained_tokens=False)
    assert not set(outputs(run)) & set(ANSWERS.values())


def test_a_named_adapter_is_told_that_it_cannot_learn_the_token(chat_job, capsys):
    runs.finetune(chat_job, adapter="seq_bn", max_steps=1, do_eval=False, eval_with_do_generation=False)
    assert "never learnt <|done|>, and an adapter cannot teach it" in capsys.readouterr().err
