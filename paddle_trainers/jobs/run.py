"""A whole run: check, build, train, save, evaluate, predict, report, upload."""

import json
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from paddle_trainers.bench.records.outputs import FUSION_FILE
from paddle_trainers.bench.reports.report import write_run_report
from paddle_trainers.callbacks.profiler import StepProfiler
from paddle_trainers.callbacks.uploader import UploaderCallback
from paddle_trainers.checkpoint import folder, manifest
from paddle_trainers.config.trainer import TASKS
from paddle_trainers.console import say
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.summary import print_summary
from paddle_trainers.parallel import process, ranks
from paddle_trainers.storage import read_json_object, write_json

_OUTPUTS: tuple[str, ...] = (
    "all_results.json",
    "generated_output.json",
    "test_output.json",
    "benchmark.json",
    "report.html",
)
_OUTPUTS += (FUSION_FILE,)


@dataclass
class Job:
    trainer: Any
    test_dataset: Any = None


def wanted_splits(args: Any) -> list[str]:
    wanted = {"train": args.do_train, "dev": args.do_eval or args.eval_on_start, "test": args.do_predict}
    return [split for split, is_wanted in wanted.items() if is_wanted]


def _check_before_loading(args: Any) -> UploaderCallback | None:
    if args.label_names not in (None, ["labels"]):
        raise UserError("label_names is for your own datasets, from Python. For a data file, set columns instead.")
    if args.profiler_options:
        StepProfiler(args.profiler_options)
    output_dir, model = Path(args.output_dir), Path(args.model_name_or_path).expanduser()
    if args.do_train and model.is_dir() and output_dir.resolve() in (model.resolve(), model.resolve().parent):
        holds_it = model.resolve() == output_dir.resolve() or model.name.startswith("checkpoint-")
        if holds_it:
            raise UserError(
                f"Training into {output_dir} would replace the model that it starts from. Choose another output_dir."
            )
    if not args.upload_to:
        return None
    uploader = UploaderCallback(
        args.upload_to, args.output_dir, checkpoints=args.upload_checkpoints, at_train_end=False
    )
    uploader.check()
    return uploader


def _protect_result(trainer: Any) -> None:
    """Weights in output_dir that this command would not simply write again are somebody's result."""
    output_dir = trainer.output_dir
    if not (output_dir / manifest.MANIFEST).exists():
        foreign = [*output_dir.glob("*.safetensors"), *output_dir.glob("*.pdparams")]
        changed = [f"it holds {foreign[0].name}"] if foreign and not (output_dir / "metrics.jsonl").exists() else []
    else:
        changed = manifest.differences(manifest.read_manifest(output_dir)["run"], trainer.identity())
        changed += trainer.reshaped(output_dir)
    if changed:
        raise UserError(
            f"{output_dir} holds the result of another run: {'; '.join(changed)}. Choose another output_dir, or set "
            "overwrite_output_dir to replace it."
        )


def _train(trainer: Any, args: Any) -> dict[str, Any]:
    fresh = args.overwrite_output_dir or args.benchmark
    resumes = args.resume_from_checkpoint or (not fresh and bool(manifest.checkpoint_steps(trainer.output_dir)))
    from_elsewhere = isinstance(resumes, str) and Path(resumes).resolve().parent != trainer.output_dir.resolve()
    if not resumes or from_elsewhere:
        if not fresh:
            ranks.on_first_rank(lambda: _protect_result(trainer))
        ranks.on_first_rank(lambda: [(trainer.output_dir / name).unlink(missing_ok=True) for name in _OUTPUTS])
    results = dict(trainer.train(resumes).metrics)
    if not args.benchmark:
        trainer.save_model(merge_tensor_parallel=args.tensor_parallel_degree > 1)
    if trainer.progress.best_step is not None:
        results["best_step"] = trainer.progress.best_step
    return results


def _write_results(trainer: Any, args: Any, results: dict[str, Any]) -> None:
    path = trainer.output_dir / "all_results.json"
    earlier = read_json_object(path) if path.exists() and not args.do_train else {}
    results = {
        **earlier,
        **results,
        "metric_tokenizer": args.metric_tokenizer,
        "metric_lowercase": args.metric_lowercase,
    }
    results.pop("progress_or_epoch", None)
    write_json(path, results)
    write_run_report(trainer.output_dir)
    if not args.benchmark:
        events = [json.loads(line) for line in trainer.run_log.read()] if args.do_train else []
        print_summary(results, next((event for event in events if event["step"] == 0), {}), trainer, args)
        say(f"The results are in {trainer.output_dir}; open report.html to see them.")


def run(args: Any) -> None:
    process.use_threads(args.threads)
    uploader = _check_before_loading(args)
    with folder.exclusive(Path(args.output_dir)):
        job = import_module(f"paddle_trainers.jobs.{TASKS[args.task]}").build(args)
        trainer = job.trainer
        if uploader:
            trainer.add_callback(uploader)
        results = _train(trainer, args) if args.do_train else {}
        if args.do_eval:
            step, known = trainer.last_evaluation or (None, {})
            results |= known if step == trainer.state.global_step else trainer.evaluate()
        if args.do_predict:
            results |= trainer.evaluate(job.test_dataset, metric_key_prefix="test")
        ranks.on_first_rank(lambda: _write_results(trainer, args, results))
        if uploader:
            uploader.upload_results()
