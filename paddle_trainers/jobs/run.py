"""A whole run: check, build, train, save, evaluate, predict, report, upload."""

import json
from pathlib import Path
from typing import Any

from paddle_trainers.bench.records.outputs import FUSION_FILE, RESULTS_FILE
from paddle_trainers.bench.reports.report import write_run_report
from paddle_trainers.callbacks.profiler import StepProfiler
from paddle_trainers.callbacks.uploader import UploaderCallback
from paddle_trainers.checkpoint import folder, manifest
from paddle_trainers.console import say
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.build import RECIPES, build_job
from paddle_trainers.jobs.inputs import model_name
from paddle_trainers.jobs.memory.check import describe_run
from paddle_trainers.jobs.revision import pin_revision
from paddle_trainers.jobs.summary import print_records, print_scores
from paddle_trainers.models.hub import split_revision
from paddle_trainers.parallel import process, ranks
from paddle_trainers.storage import read_json_object, write_json
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.base import BaseTrainer

# What an earlier run in the folder wrote about its weights, and a fresh start removes.
_OUTPUT_FILES = (
    RESULTS_FILE,
    "generated_output.json",
    "test_output.json",
    "benchmark.json",
    "report.html",
    FUSION_FILE,
)


def run(args: FinetuneArguments) -> None:
    process.use_threads(args.threads)
    _check_before_loading(args)
    pin_revision(args)
    if args.dry_run:
        describe_run(args, RECIPES[args.task].inputs(args).datasets)
        return
    uploader = _make_uploader(args)
    with folder.exclusive(Path(args.output_dir)):
        job = build_job(args)
        trainer = job.trainer
        if uploader:
            trainer.add_callback(uploader)
        results = _train(trainer, args) if args.do_train else {}
        if args.do_eval:
            known = trainer.metrics_at(trainer.state.global_step)
            results |= trainer.evaluate() if known is None else known
        if args.do_predict:
            results |= trainer.evaluate(job.test_dataset, metric_key_prefix="test")
        ranks.on_first_rank(lambda: _report(trainer, args, results))
        if uploader:
            uploader.upload_results()


def _check_before_loading(args: FinetuneArguments) -> None:
    if args.label_names not in (None, ["labels"]):
        raise UserError("label_names is for your own datasets, from Python. For a data file, set columns instead.")
    if args.profiler_options:
        StepProfiler(args.profiler_options)
    name, _ = split_revision(model_name(args))
    model = Path(name).expanduser()
    if args.do_train and model.is_dir():
        output_dir = Path(args.output_dir).resolve()
        is_its_checkpoint = model.resolve().parent == output_dir and model.name.startswith("checkpoint-")
        if model.resolve() == output_dir or is_its_checkpoint:
            raise UserError(
                f"Training into {Path(args.output_dir)} would replace the model that it starts from. Choose another "
                "output_dir."
            )


def _make_uploader(args: FinetuneArguments) -> UploaderCallback | None:
    if not args.upload_to:
        return None
    uploader = UploaderCallback(
        args.upload_to, args.output_dir, checkpoints=args.upload_checkpoints, at_train_end=False
    )
    uploader.check()
    return uploader


def _train(trainer: BaseTrainer, args: FinetuneArguments) -> dict[str, Any]:
    may_replace = args.overwrite_output_dir or args.benchmark
    resume = args.resume_from_checkpoint
    if not resume:
        resume = not may_replace and bool(manifest.checkpoint_steps(trainer.output_dir))
    is_from_elsewhere = isinstance(resume, str) and Path(resume).resolve().parent != trainer.output_dir.resolve()
    if not resume or is_from_elsewhere:
        if not may_replace:
            ranks.on_first_rank(lambda: _protect_result(trainer))
        ranks.on_first_rank(lambda: _remove_outputs(trainer.output_dir))
    results = dict(trainer.train(resume).metrics)
    if not args.benchmark:
        trainer.save_model(merge_tensor_parallel=args.tensor_parallel_degree > 1)
    if trainer.progress.best_step is not None:
        results["best_step"] = trainer.progress.best_step
    return results


def _protect_result(trainer: BaseTrainer) -> None:
    """Weights in output_dir that this command would not simply write again are somebody's result."""
    output_dir = trainer.output_dir
    changes = []
    if (output_dir / manifest.MANIFEST).exists():
        changes = trainer.checkpointer.identity_changes(output_dir) + trainer.checkpointer.setting_changes(output_dir)
    elif not trainer.run_log.path.exists():
        foreign = [*output_dir.glob("*.safetensors"), *output_dir.glob("*.pdparams")]
        changes = [f"it holds {path.name}" for path in foreign[:1]]
    if changes:
        raise UserError(
            f"{output_dir} holds the result of another run: {'; '.join(changes)}. Choose another output_dir, or set "
            "overwrite_output_dir to replace it."
        )


def _remove_outputs(output_dir: Path) -> None:
    for name in _OUTPUT_FILES:
        (output_dir / name).unlink(missing_ok=True)


def _report(trainer: BaseTrainer, args: FinetuneArguments, new_results: dict[str, Any]) -> None:
    """Writes all_results.json and report.html, and prints the closing summary."""
    path = trainer.output_dir / RESULTS_FILE
    results = read_json_object(path) if path.exists() and not args.do_train else {}
    results |= new_results
    results |= {"metric_tokenizer": args.metric_tokenizer, "metric_lowercase": args.metric_lowercase}
    results.pop("progress_or_epoch", None)
    write_json(path, results)
    write_run_report(trainer.output_dir)
    if args.benchmark:
        return
    events = [json.loads(line) for line in trainer.run_log.read()] if args.do_train else []
    at_start: dict[str, Any] = next((event for event in events if event["step"] == 0), {})
    print_scores(before=at_start, dev=results if args.do_eval else {}, test=results if args.do_predict else {})
    if args.do_eval or args.do_predict:
        print_records(trainer.record_file("eval" if args.do_eval else "test"))
    say(f"\nThe results are in {trainer.output_dir}; open report.html to see them.")
