"""Our side of seq2seq.py: the command's own job, from the data files."""

from workers.protocol import SPEC, TRAINING, finish, stopwatch, time_decoding

from paddle_trainers import load_model
from paddle_trainers.cli.finetune import parse
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.generation.generator import Generator
from paddle_trainers.jobs.build import build_job
from paddle_trainers.parallel import process

# isort: split
from paddlenlp.trainer import TrainerCallback


def train():
    settings = {
        **TRAINING,
        "model_name_or_path": SPEC["model"],
        "dataset_name_or_path": SPEC["data"],
        "output_dir": SPEC["output"],
        "threads": SPEC["threads"],
        "prompt_template": SPEC["prompt"],
        "max_steps": SPEC["steps"],
        "per_device_train_batch_size": SPEC["batch"],
        "adafactor": SPEC["job"] == "adafactor",
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    trainer = build_job(parse(["--task=seq2seq", "--do_train", *flags])).trainer
    watch = stopwatch(TrainerCallback)
    trainer.add_callback(watch)
    trainer.train()
    assert trainer.benchmark.record["tokens"]["real"] == SPEC["tokens"], "our steps did not have the peer's rows"
    finish(seconds=watch.result()["seconds"], phases=trainer.benchmark.record["phase_seconds"])


def beam_search():
    process.use_threads(SPEC["threads"])
    model = load_model(SPEC["model"])

    def generate(prompts, new_tokens):
        settings = TrainerSettings(tgt_length=new_tokens, num_beams=SPEC["beams"])
        return Generator(model, settings, seed=0).generate(prompts, [model.config.eos_token_id])

    time_decoding(generate, model.config.eos_token_id)


if SPEC["job"] == "beams":
    beam_search()
else:
    train()
