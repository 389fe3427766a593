"""The works of speed.py. Each makes the spec that every contender's worker reads."""

import json
import random
import subprocess
import sys
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.batching.plan import Plan
from paddle_trainers.data.text.prepare import prepare
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.models.hub import model_folder

SMALL = "HuggingFaceTB/SmolLM2-135M"
LARGE = "HuggingFaceTB/SmolLM2-1.7B"
LLAMA_8B = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
PROMPT = "{src}\n"
SEED = 42


def load_dataset(folder: Path, split: str):
    settings = DataSettings(dataset_name_or_path=str(folder), prompt_template=PROMPT)
    tokenizer = TextTokenizer.from_folder(model_folder(SMALL, weights=False))
    return prepare(settings, tokenizer, [split], seed=SEED, generation=split == "dev")[split]


class Training(NamedTuple):
    model: str
    dataset: str
    lora: bool
    untimed_steps: int
    timed_steps: int
    batch_size: int = 8

    def spec(self, data: Path, scratch: Path) -> dict:
        """Our command reads the files itself. The peers get the very rows of its steps, already tokenised."""
        dataset = load_dataset(data / self.dataset, "train")
        plan = Plan(self.batch_size, seed=SEED)
        steps = list(islice(plan.epoch(len(dataset), 0), self.untimed_steps + self.timed_steps))
        rows = [{key: array.tolist() for key, array in dataset[index].items()} for step in steps for index in step]
        timed_rows = rows[self.untimed_steps * self.batch_size :]
        return {
            "job": "train",
            "model": str(model_folder(self.model, weights=self.model in (SMALL, LARGE))),
            "data": str(data / self.dataset),
            "lora": self.lora,
            "batch": self.batch_size,
            "prompt": PROMPT,
            "rows": rows,
            "steps": len(steps),
            "untimed": self.untimed_steps,
            "tokens": sum(len(row["input_ids"]) for row in timed_rows),
        }


class RandomLlama8B:
    """Two steps of LoRA, each on two rows of 256 tokens."""

    dataset = "e2e"

    def spec(self, data: Path, scratch: Path) -> dict:
        model = scratch / "llama-8b"
        model.mkdir()
        (model / "config.json").write_text(json.dumps(LLAMA_8B))
        rows = scratch / "rows"
        rows.mkdir()
        words = random.Random(SEED).choices([" the", " pub", " by", " river"], k=4 * 254)
        texts = ["".join(words[start::4]) for start in range(4)]  # with the prompt's two tokens, 256 inputs
        (rows / "train.json").write_text("".join(json.dumps({"src": "a", "tgt": text}) + "\n" for text in texts))
        spec = Training(str(model), rows.name, True, 1, 1, batch_size=2).spec(scratch, scratch)
        return spec | {"keys": {"tokenizer_name_or_path": SMALL, "continue_training": False, "benchmark": True}}


class Evaluation:
    """Greedy text for 110 rows of E2E, from a model that has been tuned on it."""

    dataset = "e2e"

    def spec(self, data: Path, scratch: Path) -> dict:
        dataset = load_dataset(data / self.dataset, "dev")
        stride = max(round(len(dataset) / 110), 1)
        prompts = [dataset.example(index).prompt_ids for index in range(0, len(dataset), stride)]
        model = self._tuned_model(data / self.dataset, scratch)
        return {"job": "decode", "model": str(model), "prompts": prompts, "batch": 16, "new_tokens": 64, "stops": True}

    def _tuned_model(self, data: Path, scratch: Path) -> Path:
        command = [sys.executable, "-m", "paddle_trainers"]
        flags = ["--model_name_or_path", SMALL, "--dataset_name_or_path", data, "--prompt_template", PROMPT]
        flags += ["--do_train", "--max_steps", "40", "--learning_rate", "1e-4", "--output_dir", scratch / "run"]
        export = ["export", scratch / "run", "--to", scratch / "tuned", "--dtype", "float32"]
        for words in (["finetune", *flags], export):
            subprocess.run([*command, *words], check=True, stdout=subprocess.DEVNULL)
        return scratch / "tuned"


class OneRow:
    """128 greedy tokens after a prompt of one, three times."""

    dataset = "e2e"

    def spec(self, data: Path, scratch: Path) -> dict:
        spec = {"job": "decode", "model": str(model_folder(SMALL)), "prompts": [[504]] * 3, "batch": 1}
        return spec | {"new_tokens": 128, "stops": False, "tokens": 3 * 128}
