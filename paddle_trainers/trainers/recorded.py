"""What a run's folder says of the training that is about to go on there."""

from pathlib import Path

import paddle_trainers.framework  # noqa: F401

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.checkpoint import manifest
from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object


def resumed_checkpoint(args: TrainingArguments) -> Path | None:
    """The checkpoint that the run is about to go on from, if any."""
    if isinstance(args.resume_from_checkpoint, str):
        return Path(args.resume_from_checkpoint)
    output_dir = Path(args.output_dir)
    steps = manifest.checkpoint_steps(output_dir)
    if steps and (args.resume_from_checkpoint or not args.overwrite_output_dir):
        return manifest.checkpoint_folder(output_dir, steps[0])
    return None


def recorded_settings(args: TrainingArguments) -> dict[str, object]:
    """Those of the run that the command goes on with, or finds finished. Empty if it starts anew."""
    finished = None if args.overwrite_output_dir and args.do_train else Path(args.output_dir)
    saved = resumed_checkpoint(args) or finished
    try:
        return read_json_object(saved / manifest.SETTINGS_FILE) if saved else {}
    except UserError:  # there is none, or a damaged checkpoint, which is named or passed over when the run resumes
        return {}
