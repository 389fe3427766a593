"""Data whose tokens release 0.1.0 hashed. It imports nothing of the package, so that the release can run it too."""

import json
import shutil
from pathlib import Path

from tests import tiny, tiny_seq2seq
from tests.references.template_cases import FAMILIES, FOLDER, ROWS, template_of

CASES = Path(__file__).with_name("cases")
RECORDED = Path(__file__).with_name("release_0.1.0.json")
MARKED_PAIRS = [{**row, "tgt": row["tgt"] + "</s>", "label": n % 4 > 0} for n, row in enumerate(tiny.text_rows(16))]
CONVERSATIONS = list(ROWS.values())


def rows_of(name):
    return [json.loads(line) for line in (CASES / name).read_text().splitlines()]


def copy_of(name):
    return lambda folder: shutil.copytree(CASES / name, folder, dirs_exist_ok=True)


def family_tokenizer(family):
    def write(folder):
        shutil.copy(FOLDER / f"{FAMILIES[family].tokenizer}.json", folder / "tokenizer.json")
        config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template_of(family)}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))

    return write


# Each is a function that writes a tokenizer, the rows, and the settings.
RUNS = {
    "marked pairs": (tiny.write_tokenizer, MARKED_PAIRS, {}),
    "packed": (tiny.write_tokenizer, MARKED_PAIRS, {"zero_padding": True, "dev_fraction": 0.2, "max_length": 60}),
    "seq2seq": (lambda folder: tiny_seq2seq.write_tokenizer(folder, "bart"), MARKED_PAIRS, {}),
    "context": (tiny.write_tokenizer, [{"instruction": "a", "context": "c", "output": "b"}], {}),
    "marked turns": (tiny.write_tokenizer, rows_of("turn-flags/loss.jsonl"), {}),
    "text": (copy_of("pieces"), rows_of("doubled-bos-eos/text.jsonl"), {}),
    "a space": (copy_of("pieces"), rows_of("target-extra-space/rows.jsonl"), {}),
    "legacy": (copy_of("legacy-false/tok"), rows_of("legacy-false/rows.jsonl"), {}),
    **{name: (family_tokenizer(name), CONVERSATIONS, {"skip_bad_rows": True}) for name in FAMILIES if " " not in name},
}


def write_run(name, folder):
    """Writes the tokenizer and the data there, and returns the settings."""
    write_tokenizer, rows, keys = RUNS[name]
    write_tokenizer(folder)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"dataset_name_or_path": str(folder / "rows.jsonl"), **keys}
