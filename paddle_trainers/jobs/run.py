"""A whole run: check, build, train, save, evaluate, predict, report, upload."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from paddle_trainers import run_files
from paddle_trainers.bench.reports.report import write_run_report
from paddle_trainers.callbacks.profiler import StepProfiler
from paddle_trainers.callbacks.uploader import UploaderCallback
from paddle_trainers.checkpoint import folder
from paddle_trainers.checkpoint.run_folder import Claim, RunFolder
from paddle_trainers.config.inherited import SECRET_KEYS
from paddle_trainers.console import say
from paddle_trainers.data.batching.loaders import Dataset
from paddle_trainers.errors import UserError
from paddle_trainers.jobs import ownership, scores, uploads
from paddle_trainers.jobs.build import NO_HOOKS, FinetuneJob, Hooks, build_job, read_inputs
from paddle_trainers.jobs.memory.check import describe_run
from paddle_trainers.jobs.revision import pin_revision
from paddle_trainers.jobs.summary import print_records, print_scores
from paddle_trainers.parallel import process, ranks
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.base import BaseTrainer
from paddle_trainers.trainers.startup import use_scratch_folder


class ConfigFile(NamedTuple):
    path: Path
    has_secrets: bool

    @classmethod
    def at(cls, path: str | os.PathLike[str], keys: Iterable[str]) -> "ConfigFile":
        """`keys` are those that the run was given."""
        return cls(Path(path).expanduser(), has_secrets=any(name in SECRET_KEYS for name in keys))


def run(args: FinetuneArguments, config: ConfigFile | None = None, hooks: Hooks = NO_HOOKS) -> Path | None:
    """Returns the folder that holds the run's log and scores. A dry run has none."""
    process.use_threads(args.threads)
    _check_before_loading(args)
    use_scratch_folder(args)
    with ownership.sparing_finished_run(args):
        pin_revision(args)
        ranks.on_first_rank(lambda: ownership.check_inputs(args, config.path if config else None))
        if args.dry_run:
            describe_run(args, read_inputs(args, hooks))
            return None
        uploader = uploads.make_uploader(args, config.path if config and config.has_secrets else None)
        with folder.exclusive(Path(args.output_dir)):
            job = build_job(args, hooks)
            _run_job(job, uploader)
        return job.trainer.outputs_folder


def _run_job(job: FinetuneJob, uploader: UploaderCallback | None) -> None:
    trainer = job.trainer
    args = trainer.args
    trainer.run_report.enabled = False  # `_report` writes it, once
    trainer.choose_path()  # which may still change a setting
    if uploader:
        ranks.on_first_rank(lambda: uploads.check_destination(trainer))
        trainer.add_callback(uploader)
    wanted = [("eval", args.do_eval, trainer.eval_dataset), ("test", args.do_predict, job.test_dataset)]
    datasets = {split: dataset for split, is_wanted, dataset in wanted if is_wanted}

    claim = ownership.claim_for_training(trainer) if args.do_train else None
    if claim:
        _train(trainer, claim)
    else:
        ranks.on_first_rank(lambda: ownership.make_way_for_scores(trainer, datasets))
        _take_up_result(trainer)
    ranks.on_first_rank(trainer.run_log.skip_repeats)
    with scores.keeping_replaced(RunFolder(trainer.outputs_folder)):
        for split, dataset in datasets.items():
            _evaluate(trainer, split, dataset)
    ranks.on_first_rank(lambda: _report(trainer, args))
    if uploader:
        uploader.upload_results()


def _check_before_loading(args: FinetuneArguments) -> None:
    if args.label_names not in (None, ["labels"]):
        raise UserError("label_names is for your own datasets, from Python. For a data file, set columns instead.")
    if args.profiler_options:
        StepProfiler(args.profiler_options)


def _train(trainer: BaseTrainer, claim: Claim) -> None:
    """A signal that comes too late for a checkpoint waits for the final weights."""
    args = trainer.args
    trainer.checkpointer.granted = claim
    with trainer.interruption.listening():
        results = dict(trainer.train(claim.resume).metrics)
        if trainer.progress.best_step is not None:
            results["best_step"] = trainer.progress.best_step
        ranks.on_first_rank(lambda: _write_training_results(trainer, results))
        if not args.benchmark:
            trainer.save_model(merge_tensor_parallel=args.tensor_parallel_degree > 1)


def _write_training_results(trainer: BaseTrainer, results: Mapping[str, object]) -> None:
    """Before the weights, so that no finished run lacks them. Only records of those weights stay."""
    is_current = trainer.metrics_at(trainer.state.global_step) is not None
    stale = (run_files.RESULTS_FILE, *(() if is_current else run_files.RECORDS))
    RunFolder(trainer.outputs_folder).discard_outputs(stale)
    scores.add_results(trainer.outputs_folder, {**results, **_metric_settings(trainer)})


def _take_up_result(trainer: BaseTrainer) -> None:
    """Evaluations of a run's final weights are logged at its last step, once."""
    args = trainer.args
    result = ranks.on_first_rank(trainer.checkpointer.folder.result)
    if args.do_train:
        say(f"The run in {trainer.output_dir} is finished, so nothing is trained.")
        trainer.before_weights_change(trainer.output_dir)
        trainer.checkpointer.fill_model(trainer.output_dir)
    last_event = ranks.on_first_rank(lambda: trainer.run_log.events()[-1:])
    if result and last_event:
        trainer.state.global_step = result.step or last_event[0].get("step", 0)
        trainer.state.epoch = last_event[0].get("epoch")


def _evaluate(trainer: BaseTrainer, split: str, dataset: Dataset | None) -> None:
    known = trainer.metrics_at(trainer.state.global_step) if split == "eval" else None
    metrics = trainer.evaluate(dataset, metric_key_prefix=split) if known is None else known

    def write() -> None:
        scores.add_evaluations(trainer.outputs_folder, {split: scores.describe_evaluation(trainer, dataset)})
        scores.add_results(trainer.outputs_folder, {**metrics, **_metric_settings(trainer)})

    ranks.on_first_rank(write)


def _metric_settings(trainer: BaseTrainer) -> dict[str, object]:
    settings = trainer.settings
    return {"metric_tokenizer": settings.metric_tokenizer, "metric_lowercase": settings.metric_lowercase}


def _report(trainer: BaseTrainer, args: FinetuneArguments) -> None:
    """Writes report.html, and prints the closing summary."""
    write_run_report(trainer.outputs_folder)
    if args.benchmark:
        return
    results = scores.read_results(trainer.outputs_folder)
    events = trainer.run_log.events() if args.do_train else []
    at_start = next((event for event in events if event["step"] == 0), {})
    print_scores(before=at_start, dev=results if args.do_eval else {}, test=results if args.do_predict else {})
    if args.do_eval or args.do_predict:
        print_records(trainer.record_file("eval" if args.do_eval else "test"))
    say(f"\nThe results are in {trainer.output_dir}; open report.html to see them.")
