"""`finetune`: a whole run, from a model's name and some data to a folder."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainerCallback

from paddle_trainers.api.process_state import as_in_a_new_process
from paddle_trainers.api.run import Run, read_run
from paddle_trainers.api.settings.arguments import check_has_work, finetune_values
from paddle_trainers.api.settings.config_file import read_config
from paddle_trainers.api.settings.given import GivenValue, given_in, given_keywords, path_or_keys, typed_value
from paddle_trainers.config.task_names import LANGUAGE_MODEL_TASKS
from paddle_trainers.console import notice
from paddle_trainers.data.choosing import present_splits
from paddle_trainers.data.io.memory import Data, as_location
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.build import Hooks
from paddle_trainers.jobs.run import ConfigFile, run
from paddle_trainers.parallel import process, ranks
from paddle_trainers.tasks.metric_function import MetricFunction, check_metric_function
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.events import listed_callbacks
from paddle_trainers.trainers.recorded import resumed_checkpoint

_WORK = ("do_train", "do_eval", "do_predict")


def finetune(
    config: str | os.PathLike[str] | Mapping[str, object] | None = None,
    *,
    model_name_or_path: str | os.PathLike[str] | None = None,
    dataset_name_or_path: Data | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    callbacks: Sequence[TrainerCallback] = (),
    compute_metrics: MetricFunction | None = None,
    **keys: object,
) -> Run:
    """Trains a model, evaluates it if the data has a dev split, and saves it, as `paddle-trainers finetune` does.

    The same call again resumes from the newest checkpoint, or finds the run finished and returns it. A call with other
    data or settings is refused that folder, unless it sets `overwrite_output_dir`. `do_train=False` only evaluates, and
    `do_predict=True` also scores the test split. A config file that turns on any of those is followed as it stands.

    Args:
        config: A JSON or YAML file of keys, or a dict of them. Keywords win over it.
        model_name_or_path: A Hugging Face name, a model's folder, or an earlier run.
        dataset_name_or_path: A file, a glob, a folder or a Hugging Face name; or rows in memory, as a list of dicts, a
            `datasets.Dataset` or a pandas DataFrame; or a dict of any of those, as `{"train": ..., "dev": ...}`.
        output_dir: The run's folder.
        callbacks: PaddleNLP `TrainerCallback`s.
        compute_metrics: A function of two lists, the predictions and their references, that returns scores by name. A
            language model then generates text at each evaluation, and both are texts. For classification they are
            labels, and for span_qa a text and its right answers. The scores join the run's own, as `eval_NAME`, and
            `metric_for_best_model` may name one.
        **keys: Any other key, such as `lora=True` or `learning_rate=2e-4`. None leaves a key at its default.

    Raises:
        UserError: For a mistake in the keys, the data or the folders.
    """
    if isinstance(model_name_or_path, paddle.nn.Layer) or isinstance(keys.get("model"), paddle.nn.Layer):
        raise UserError("finetune loads its model, by name or folder. Give a loaded one to a trainer, as LlamaTrainer.")
    hooks = Hooks(listed_callbacks(callbacks), compute_metrics)
    path, keywords = path_or_keys(config)
    named = {
        "model_name_or_path": model_name_or_path,
        "dataset_name_or_path": dataset_name_or_path,
        "output_dir": output_dir,
    }
    keywords |= {name: value for name, value in named.items() if value is not None} | keys

    with as_in_a_new_process():
        in_file = given_in(path, read_config(path)) if path else {}
        args = _arguments(in_file, keywords, compute_metrics)
        folder = Path(args.output_dir)
        outputs_folder = run(args, ConfigFile.at(path, in_file) if path else None, hooks)
        result = ranks.on_first_rank(lambda: read_run(folder, outputs_folder))
    process.release_freed_memory()
    return result


def _arguments(
    in_file: Mapping[str, GivenValue], keywords: dict[str, object], compute_metrics: MetricFunction | None
) -> FinetuneArguments:
    if keywords.get("dataset_name_or_path") is not None:
        keywords["dataset_name_or_path"] = as_location(keywords["dataset_name_or_path"])
    resume = keywords.get("resume_from_checkpoint")
    if isinstance(resume, bool):  # which no file can say
        keywords["resume_from_checkpoint"] = None
    given = {**in_file, **given_keywords(keywords)}
    values = finetune_values(given, spelled="{}=...")
    if resume is True:
        values["resume_from_checkpoint"] = True

    file_chooses = any(_is_on(name, in_file.get(name)) for name in _WORK)
    if not file_chooses:
        values.setdefault("do_train", True)
    if compute_metrics is not None:
        _turn_on_predictions(values, keywords, compute_metrics)
    args = FinetuneArguments(**values)
    checkpoint = ranks.on_first_rank(lambda: resumed_checkpoint(args)) if resume is False and args.do_train else None
    if checkpoint:
        raise UserError(
            f"resume_from_checkpoint=False, and there is {checkpoint}. To start anew, set overwrite_output_dir or "
            "choose another output_dir."
        )
    if "do_eval" not in values and not args.benchmark and (compute_metrics or not file_chooses):
        args.do_eval = args.do_eval or _evaluates_by_default(args)
    check_has_work(args, given)
    if compute_metrics is not None and not (args.do_eval or args.do_predict or args.eval_on_start):
        raise UserError("compute_metrics is given, and nothing is evaluated. Give a dev split, or set dev_fraction.")
    return args


def _is_on(name: str, given: GivenValue | None) -> bool:
    return given is not None and given.value is not None and bool(typed_value(name, given, bool))


def _turn_on_predictions(values: dict[str, Any], keywords: Mapping[str, object], function: MetricFunction) -> None:
    task = values.get("task", FinetuneArguments.task)
    check_metric_function(function, task)
    if values.get("prediction_loss_only") or keywords.get("eval_with_do_generation") is False:
        name = "prediction_loss_only" if values.get("prediction_loss_only") else "eval_with_do_generation=False"
        raise UserError(f"compute_metrics needs predictions, and with {name} there are none. Remove one.")
    if task in LANGUAGE_MODEL_TASKS:
        values["eval_with_do_generation"] = True


def _evaluates_by_default(args: FinetuneArguments) -> bool:
    if not args.do_train:
        return not args.do_predict
    splits = ranks.on_every_rank(lambda: present_splits(args))
    if "test" in splits and "dev" not in splits and not args.do_predict:
        notice("The data has no dev split, so nothing is evaluated. To score its test split, set do_predict.")
    return "dev" in splits
