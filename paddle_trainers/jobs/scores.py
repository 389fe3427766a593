"""A folder's scores, in all_results.json, and how each split's were measured, in evaluations.json."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from paddle_trainers.callbacks.run_log import scores_of
from paddle_trainers.checkpoint.identity import as_json, model_identity
from paddle_trainers.checkpoint.run_folder import RunFolder
from paddle_trainers.config.keys import Effect, values_with
from paddle_trainers.console import is_first_rank
from paddle_trainers.data.batching.loaders import Dataset
from paddle_trainers.errors import UserError
from paddle_trainers.parallel.ranks import on_first_rank
from paddle_trainers.run_files import EVALUATIONS_FILE, RESULTS_FILE
from paddle_trainers.storage import read_json_object, remove, write_json
from paddle_trainers.trainers.base import BaseTrainer

FORMAT_VERSION = 1
_ROUNDING = 1e-4  # by which a score may differ with the batches or the machine


def describe_evaluation(trainer: BaseTrainer, dataset: Dataset | None) -> dict[str, object]:
    """What the scores depend on, besides the weights."""
    args = trainer.args
    effects = Effect.CHANGES_SCORES | (Effect.SEARCH if trainer.do_generation else Effect.NONE)
    return as_json(
        {
            "data": getattr(dataset, "fingerprint", None),
            "quantization": model_identity(trainer.model)["quantization"],
            "seed": args.seed if trainer.do_generation and args.top_k != 1 else None,
            "per_device_eval_batch_size": args.per_device_eval_batch_size if args.max_evaluate_steps > 0 else None,
            **trainer.task.identity(),
            **values_with(args, effects),
        }
    )


def read_evaluations(folder: Path) -> dict[str, dict[str, object]]:
    """The descriptions by split, and under `model` that of a model whose weights are not in the folder."""
    path = folder / EVALUATIONS_FILE
    if not path.exists():
        return {}
    evaluations = read_json_object(path)
    if evaluations.pop("format_version", None) != FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer paddle-trainers. Upgrade the package.")
    return evaluations


def add_evaluations(folder: Path, descriptions: Mapping[str, Mapping[str, object]]) -> None:
    evaluations = read_evaluations(folder)
    for name, description in descriptions.items():
        evaluations[name] = {**evaluations.get(name, {}), **description}
    write_json(folder / EVALUATIONS_FILE, {"format_version": FORMAT_VERSION, **evaluations})


def read_results(folder: Path) -> dict[str, object]:
    path = folder / RESULTS_FILE
    return read_json_object(path) if path.exists() else {}


def add_results(folder: Path, new_results: Mapping[str, object]) -> None:
    results = {**read_results(folder), **new_results}
    results.pop("progress_or_epoch", None)
    write_json(folder / RESULTS_FILE, results)


@contextmanager
def keeping_replaced(folder: RunFolder) -> Iterator[None]:
    """On every rank. If the block changes a score for a reason that no record shows, the old ones are set aside."""
    before = on_first_rank(lambda: _scores_in(folder))
    if not before:
        yield
        return
    copy = on_first_rank(folder.copy_scores)
    try:
        yield
    finally:
        if is_first_rank():
            after = _scores_in(folder)
            if all(math.isclose(after[name], value, rel_tol=_ROUNDING) for name, value in before.items()):
                remove(copy)
            else:
                folder.keep_scores(copy)


def _scores_in(folder: RunFolder) -> dict[str, float]:
    scores = scores_of(read_results(folder.path))
    return {name: value for name, value in scores.items() if name.startswith(("eval_", "test_"))}


def forget_split(folder: Path, split: str, record_file: Path) -> None:
    """Before other scores take the place of this split's."""
    results = read_results(folder)
    write_json(folder / RESULTS_FILE, {name: results[name] for name in results if not name.startswith(f"{split}_")})
    record_file.unlink(missing_ok=True)
    evaluations = read_evaluations(folder)
    evaluations.pop(split, None)
    write_json(folder / EVALUATIONS_FILE, {"format_version": FORMAT_VERSION, **evaluations})
