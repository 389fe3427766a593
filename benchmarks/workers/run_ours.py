"""Our command's own job, from the data files."""

from protocol import SPEC, TRAINING, finish, stopwatch, time_decoding

from paddle_trainers import load_model
from paddle_trainers.cli.finetune import parse
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.generation.generator import Generator
from paddle_trainers.jobs.build import build_job
from paddle_trainers.parallel import process

# isort: split
from paddlenlp.trainer import TrainerCallback

process.use_threads(SPEC["threads"])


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
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    trainer = build_job(parse(flags)).trainer
    watch = stopwatch(TrainerCallback)
    trainer.add_callback(watch)
    trainer.train()
    record = trainer.benchmark.record
    if record["tokens"]["real"] != SPEC["tokens"]:
        raise SystemExit("Our steps did not have the peers' rows.")
    finish(**watch.result(), phases=record["phase_seconds"])


def decode():
    model = load_model(SPEC["model"])
    eos_id = model.config.eos_token_id

    def generate(prompts, new_tokens):
        settings = TrainerSettings(tgt_length=new_tokens)
        return Generator(model, settings, seed=0).generate(prompts, [eos_id])

    time_decoding(generate, eos_id)


if SPEC["job"] == "train":
    train()
else:
    decode()
