"""Our command's own job, from the data files."""

import io
import re
from contextlib import redirect_stdout

from protocol import SPEC, TRAINING, finish, stopwatch, time_decoding, time_preferences

from paddle_trainers import load_model
from paddle_trainers.cli.finetune import parse
from paddle_trainers.cli.main import main
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.generation.generator import Generator
from paddle_trainers.jobs.build import build_job
from paddle_trainers.parallel import process

# isort: split
from paddlenlp.trainer import TrainerCallback

KEYS = {
    "bf16": {"bf16": True},
    "nf4": {"weight_quantize_algo": "nf4"},
    "int8": {"weight_quantize_algo": "weight_only_int8"},
    "recompute": {"recompute": True},
}
CHOSEN = {key: value for option in SPEC["options"] for key, value in KEYS[option].items()}
process.use_threads(SPEC["threads"])


def estimated_mb(flags):
    with redirect_stdout(io.StringIO()) as printed:
        main(["finetune", *flags, "--dry_run"])
    return re.search(r"peak memory: about ([\d,]+)", printed.getvalue())[1]


def train():
    settings = {
        **TRAINING,
        "model_name_or_path": SPEC["model"],
        "dataset_name_or_path": SPEC["data"],
        "do_train": True,
        "output_dir": SPEC["output"],
        "prompt_template": SPEC["prompt"],
        "threads": SPEC["threads"],
        "max_steps": SPEC["steps"],
        "per_device_train_batch_size": SPEC["batch"],
        "lora": SPEC["lora"],
        "benchmark_warmup_steps": SPEC["untimed"],
        **CHOSEN,
        **SPEC.get("keys", {}),
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    estimate = estimated_mb(flags)
    trainer = build_job(parse(flags)).trainer
    watch = stopwatch(TrainerCallback)
    trainer.add_callback(watch)
    trainer.train()
    record = trainer.benchmark.record
    if record["tokens"]["real"] != SPEC["tokens"]:
        raise SystemExit("Our steps did not have the peers' rows.")
    finish(**watch.result(), estimate_mb=estimate, matmul_share=record["matmul_share"])


def dpo():
    settings = {
        "model_name_or_path": SPEC["model"],
        "dataset_name_or_path": SPEC["data"],
        "output_dir": SPEC["output"],
        "threads": SPEC["threads"],
        "max_steps": SPEC["steps"],
        "save_strategy": "no",
        **CHOSEN,
    }
    trainer = build_job(parse([SPEC["config"], *(f"--{key}={value}" for key, value in settings.items())])).trainer
    if len(trainer.train_dataset) != SPEC["file_rows"]:
        raise SystemExit("Some pairs were left out, so our steps would not have TRL's. Remove them from the file.")
    dev = trainer.eval_dataset
    trainer.eval_dataset = None  # or its reference would be scored, and timed, with the training's
    time_preferences(trainer.train, lambda: trainer.evaluate(dev))


def decode():
    """With the model and the generator that `generate` makes."""
    dtype = "bfloat16" if "bf16" in CHOSEN else None
    model = load_model(
        SPEC["model"], dtype=dtype or "float32", frozen=True, quantization=CHOSEN.get("weight_quantize_algo")
    )
    eos_id = model.config.eos_token_id if SPEC["stops"] else -1

    def generate(prompts, new_tokens):
        settings = TrainerSettings(tgt_length=new_tokens)
        return Generator(model, settings, seed=0, dtype=dtype).generate(prompts, [eos_id])

    time_decoding(generate, eos_id)


{"train": train, "dpo": dpo, "decode": decode}[SPEC["job"]]()
