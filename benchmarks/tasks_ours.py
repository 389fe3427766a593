"""Our side of tasks.py: the command's own job, from a shipped config and its data files."""

from workers.protocol import SPEC, TRAINING, finish, stopwatch

from paddle_trainers.cli.finetune import parse
from paddle_trainers.jobs.build import build_job

# isort: split
from paddlenlp.trainer import TrainerCallback

settings = {
    **TRAINING,
    "output_dir": SPEC["output"],
    "threads": SPEC["threads"],
    "max_steps": SPEC["steps"],
    "do_eval": False,
    "eval_on_start": False,
    "warmup_ratio": 0,
    **SPEC.get("settings", {}),
}
flags = [f"--{key}={value}" for key, value in settings.items()]
trainer = build_job(parse([SPEC["config"], *flags])).trainer
watch = stopwatch(TrainerCallback)
trainer.add_callback(watch)
trainer.train()
record = trainer.benchmark.record
assert sum(record["steps"]["real_tokens"][SPEC["untimed"] :]) == SPEC["tokens"], "our steps had other rows"
finish(**watch.result(), phases=record["phase_seconds"])
