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
    names = {
        "model": "model_name_or_path",
        "data": "dataset_name_or_path",
        "output": "output_dir",
        "threads": "threads",
    }
    names |= {"prompt": "prompt_template", "steps": "max_steps", "batch": "per_device_train_batch_size"}
    settings = {**TRAINING, **{key: SPEC[name] for name, key in names.items()}, "adafactor": SPEC["job"] == "adafactor"}
    trainer = build_job(
        parse(["--task=seq2seq", "--do_train", *(f"--{key}={x}" for key, x in settings.items())])
    ).trainer
    trainer.add_callback(watch := stopwatch(TrainerCallback))
    trainer.train()
    assert trainer.benchmark.record["tokens"]["real"] == SPEC["tokens"], "our steps did not have the peer's rows"
    finish(seconds=watch.result()["seconds"], phases=trainer.benchmark.record["phase_seconds"])


def search():
    process.use_threads(SPEC["threads"])
    model = load_model(SPEC["model"])

    def write(prompts, new_tokens):
        settings = TrainerSettings(tgt_length=new_tokens, num_beams=SPEC["beams"])
        return Generator(model, settings, 0).generate(prompts, [model.config.eos_token_id])

    time_decoding(write, model.config.eos_token_id)


(search if SPEC["job"] == "beams" else train)()
