"""60 LoRA steps of SmolLM2-135M on E2E, and the same text from the export in transformers.

    python benchmarks/lora_quality.py DATA_FOLDER --peer-python PYTHON [--seed 42] [--output DIR]

DATA_FOLDER holds the train and dev splits, with `src`, `tgt` and, in dev, `references`. PYTHON has torch,
transformers and peft. Exits with 1 if a goal is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from paddle_trainers.cli.main import main as paddle_trainers
from paddle_trainers.data.io.splits import find_splits

BLEU_GOAL = 0.58
LOGIT_GOAL = 1e-3
SETTINGS = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M",
    "prompt_template": "{src}\n",
    "lora": True,
    "do_train": True,
    "do_eval": True,
    "eval_with_do_generation": True,
    "metric_lowercase": True,
    "max_steps": 60,
    "per_device_train_batch_size": 8,
    "learning_rate": 1e-3,
    "warmup_steps": 6,
    "lr_decay_ratio": 0,
    "per_device_eval_batch_size": 16,
    "tgt_length": 64,
    "logging_steps": 10,
    "report_to": "none",
}


def run_command(*arguments: object) -> None:
    status = paddle_trainers([str(argument) for argument in arguments])
    if status:
        sys.exit(status)


def train(source: Path, folder: Path, seed: int) -> Path:
    splits = find_splits(str(source))
    data = folder / "data"
    data.mkdir(parents=True, exist_ok=True)
    for split, stride in (("train", 1), ("dev", 5)):
        lines = splits[split][0].read_bytes().splitlines(keepends=True)
        (data / f"{split}.jsonl").write_bytes(b"".join(lines[::stride]))
    (folder / "job.json").write_text(json.dumps({**SETTINGS, "seed": seed}))
    run_command("finetune", folder / "job.json", "--dataset_name_or_path", data, "--output_dir", folder / "run")
    return folder / "run"


def our_logits(run: Path, text: str) -> np.ndarray:
    from paddle_trainers import load_model, load_tokenizer
    from paddle_trainers.framework import paddle
    from paddle_trainers.runners.stock import logits_of

    with paddle.no_grad():
        model = load_model(run)
        tokenizer = load_tokenizer(run)
        input_ids = paddle.to_tensor([tokenizer(text)["input_ids"]])
        return logits_of(model(input_ids)).numpy()[0]


def measure(args: argparse.Namespace, folder: Path) -> bool:
    run = train(args.data, folder, args.seed)
    run_command("export", run, "--to", folder / "merged", "--dtype", "float32")
    run_command("export", run, "--to", folder / "adapter", "--adapter")
    rows = [json.loads(line) for line in (run / "generated_output.json").read_bytes().splitlines()]
    prompts = [SETTINGS["prompt_template"].format(src=row["src"]) for row in rows]
    task = {"prompts": prompts, "new_tokens": SETTINGS["tgt_length"], "text": prompts[0] + rows[0]["tgt"]}
    (folder / "task.json").write_text(json.dumps(task))
    subprocess.run([args.peer_python, Path(__file__).with_name("lora_quality_peer.py"), folder], check=True)

    peer_texts = json.loads((folder / "peer_texts.json").read_text())
    same = sum(row["output"] == text for row, text in zip(rows, peer_texts, strict=True))
    logits = our_logits(run, task["text"])
    gaps = {name: abs(np.load(folder / f"{name}.npy") - logits).max() for name in ("merged", "adapter")}
    bleu = json.loads((run / "all_results.json").read_text())["eval_bleu4"]
    print(f"lower-cased BLEU on {len(rows)} rows: {bleu:.4f} (goal {BLEU_GOAL})")
    print(f"same text in transformers: {same} of {len(rows)} rows")
    print(f"largest logit gap: {gaps['merged']:.1e} merged, {gaps['adapter']:.1e} in peft (goal {LOGIT_GOAL})")
    return bleu >= BLEU_GOAL and same == len(rows) and max(gaps.values()) <= LOGIT_GOAL


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--output", type=Path, help="a new folder in which to keep the run and its exports")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        return 0 if measure(args, args.output or Path(scratch)) else 1


if __name__ == "__main__":
    sys.exit(main())
