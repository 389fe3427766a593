"""Templates in the shape of the main families, against the ids that `transformers` gave them."""

import json

import pytest
from tokenizers import Tokenizer

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.text.prompts import read_prompts
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from tests.data.support import prepared, write_rows
from tests.references import template_cases
from tests.references.template_cases import FAMILIES, FOLDER, ROWS, template_of, variables_of, words

RECORDED = json.loads(FOLDER.with_suffix(".json").read_text())


def tokenizer_and_keys(family):
    backend = Tokenizer.from_file(str(FOLDER / f"{FAMILIES[family].tokenizer}.json"))
    tokenizer = TextTokenizer(backend, {"bos_token": "<s>", "eos_token": "</s>"}, template_of(family))
    date = RECORDED["date"] if "strftime_now" in template_of(family) else None
    return tokenizer, {"chat_template_kwargs": variables_of(family), "chat_template_date": date}


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_and_trained_tokens(family, tmp_path):
    tokenizer, keys = tokenizer_and_keys(family)
    dev = prepared(write_rows(tmp_path / "dev.json", list(ROWS.values())), tokenizer, ["dev"], **keys)["dev"]
    for index, (name, row) in enumerate(ROWS.items()):
        expected = RECORDED["families"][family][name]
        inputs = dev[index]["input_ids"].tolist()
        labels = dev[index]["labels"].tolist()
        if "ids" in expected:
            ids = expected["ids"]
            trained = {place for start, end in expected["trained"] for place in range(start, end)}
            assert inputs == ids[:-1], name
            assert labels == [ids[place] if place in trained else -100 for place in range(1, len(ids))], name

        # Where `transformers` refuses the row or leaves some of it out, we still have all of it.
        answers = [turn for turn in row["messages"] if turn["role"] == "assistant"]
        lost = {"MOON"} if family == "smollm3 enable_thinking=false" and name == "thought in a field" else set()
        everything = words(row) - lost
        assert {word for word in words(row) if word in tokenizer.decode(inputs)} == everything, name
        assert {word for word in words(row) if word in tokenizer.decode(labels)} == words(answers) - lost, name
        assert labels.count(dev.stop_ids[0]) == len(answers), name
        assert {word for word in everything if word in dev.example(index).tgt} == words(answers[-1]) - lost, name


@pytest.mark.parametrize("family", FAMILIES)
def test_evaluation_prediction_and_generate_have_the_generation_prompt(family, tmp_path):
    tokenizer, keys = tokenizer_and_keys(family)
    write_rows(tmp_path / "dev.json", list(ROWS.values()))
    write_rows(tmp_path / "test.json", [{**row, "messages": row["messages"][:-1]} for row in ROWS.values()])
    generated = list(read_prompts(tmp_path / "test.json", DataSettings(**keys), tokenizer, chat=True))
    data = prepared(tmp_path, tokenizer, ["dev", "test"], **keys)
    for index, (name, row) in enumerate(ROWS.items()):
        prompt = generated[index].prompt_ids
        recorded = RECORDED["families"][family][name]
        if "prompt_ids" in recorded:
            assert prompt == recorded["prompt_ids"], name
        # Where `transformers` refuses the turns or leaves some out, we still have them all, and not the answer.
        asked = words({**row, "messages": row["messages"][:-1]})
        assert {word for word in words(row) if word in tokenizer.decode(prompt)} == asked, name
        assert data["dev"].example(index).prompt_ids == data["test"].example(index).prompt_ids == prompt, name


def test_sentencepiece_settings(tmp_path):
    for settings, expected in zip(template_cases.SPACE_SETTINGS, RECORDED["spaces"], strict=True):
        template_cases.write_llama_tokenizer(tmp_path, settings)
        tokenizer = TextTokenizer.from_folder(tmp_path)
        assert tokenizer.encode_many(template_cases.SPACED_TEXTS, special_tokens=False) == expected, settings
