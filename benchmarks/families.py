"""What a family's own features cost: Qwen's shapes beside a Llama's, a large vocabulary, and a sliding window.

python benchmarks/families.py [shapes] [vocabulary] [window] [--rounds 2]

The models have random weights, and train on the shipped E2E sample with SmolLM2's tokenizer.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

DATA = Path(__file__).parent.parent / "llm/data/e2e"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
_QWEN = {"vocab_size": 151936, "tie_word_embeddings": True, "max_position_embeddings": 32768, "rope_theta": 1e6}
SHAPES = {
    "Qwen2.5-0.5B": {
        **_QWEN,
        "model_type": "qwen2",
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
    },
    "Qwen3-0.6B": {
        **_QWEN,
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
}
SMALL_GEMMA = {
    "model_type": "gemma2",
    "hidden_size": 640,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}


def write_model(folder: Path, config: dict) -> Path:
    """In a process of its own, which then gives its memory back."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    subprocess.run([sys.executable, __file__, "--fill", str(folder)], check=True)
    return folder


def fill(folder: Path) -> None:
    from paddle_trainers import load_model
    from paddle_trainers.checkpoint.export import write_transformers

    write_transformers(load_model(folder, pretrained=False), folder)


def train(model: Path, lora: bool, steps: int = 3, **keys: object) -> dict:
    """The run's benchmark.json. Its first step is not timed."""
    settings = {
        "model_name_or_path": model,
        "tokenizer_name_or_path": TOKENIZER,
        "dataset_name_or_path": DATA,
        "output_dir": model.with_name("run"),
        "per_device_train_batch_size": 8,
        "max_steps": steps,
        "benchmark_warmup_steps": 1,
        "lora": lora,
        **keys,
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "paddle_trainers", "finetune", *flags, "--do_train", "--benchmark"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads((model.with_name("run") / "benchmark.json").read_text())


def compare_shapes(scratch: Path, args: argparse.Namespace) -> None:
    print("| shape | trained | tokens/s, own and Llama's | ratio | peak MiB, own and Llama's | ratio |")
    for name in args.shapes:
        own = write_model(scratch / "own", SHAPES[name])
        llama = write_model(scratch / "llama", {**SHAPES[name], "model_type": "llama"})
        for trained in args.trained:
            records = {own: [], llama: []}
            for number in range(args.rounds):
                for model in (llama, own) if number % 2 else (own, llama):
                    records[model].append(train(model, lora=trained == "lora"))
            cells = [name, trained]
            for key in ("tokens_per_second", "peak_memory_mb"):
                cells += describe_pair(*([record[key] for record in runs] for runs in records.values()))
            print(f"| {' | '.join(cells)} |", flush=True)
        shutil.rmtree(own)
        shutil.rmtree(llama)


def describe_pair(own: list[float], llama: list[float]) -> list[str]:
    """Both medians, and their ratio with the lowest and the highest of a round."""
    first, second = statistics.median(own), statistics.median(llama)
    ratios = np.divide(own, llama)
    return [f"{first:,.0f} and {second:,.0f}", f"{first / second:.2f} ({ratios.min():.2f} to {ratios.max():.2f})"]


def compare_vocabularies(scratch: Path, args: argparse.Namespace) -> None:
    print("| vocabulary | its weights, MiB | peak MiB less those: with LoRA | with DoRA and a new token |")
    for size in (49152, 151936, 262144):
        model = write_model(scratch / str(size), {**SMALL_GEMMA, "vocab_size": size})
        weights = size * SMALL_GEMMA["hidden_size"] * 4 / 2**20
        records = [train(model, True), train(model, True, use_dora=True, additional_special_tokens="<tool>")]
        rest = [f"{record['peak_memory_mb'] - weights:,.0f}" for record in records]
        print(f"| {size:,} | {weights:,.0f} | {' | '.join(rest)} |", flush=True)


def compare_windows(scratch: Path, args: argparse.Namespace) -> None:
    from paddle_trainers.framework import paddle
    from paddle_trainers.kernels.dispatch import kernels_for
    from paddle_trainers.kernels.operands import AttentionHeads, AttentionOptions, Spans
    from paddle_trainers.parallel.process import use_threads

    use_threads()
    heads = AttentionHeads(8, 2, 64)
    tokens = 8192
    values = np.random.default_rng(0).standard_normal((tokens, heads.qkv_width), dtype=np.float32)
    qkv = paddle.to_tensor(values, stop_gradient=False)

    def seconds(window: int | None) -> float:
        options = AttentionOptions(heads.head_dim**-0.5, causal=True, window=window)
        start = time.perf_counter()
        kernels_for().attention(qkv, Spans([tokens]), heads, options).backward()
        return time.perf_counter() - start

    print(f"| window | ms for attention over {tokens:,} tokens, forward and backward |")
    for window in (256, 512, 1024, 2048, None):
        print(f"| {window or 'none'} | {1e3 * min(seconds(window) for _ in range(1 + args.rounds)):,.0f} |", flush=True)


def main() -> None:
    parts = {"shapes": compare_shapes, "vocabulary": compare_vocabularies, "window": compare_windows}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--trained", nargs="+", choices=("all", "lora"), default=["all", "lora"])
    parser.add_argument("--fill", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.fill:
        fill(args.fill)
        return
    with tempfile.TemporaryDirectory() as scratch:
        for part in args.parts:
            parts[part](Path(scratch), args)


if __name__ == "__main__":
    main()
