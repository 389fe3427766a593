"""`export RUN --to DIR [--adapter]`: a run as a folder that transformers or peft loads."""

import argparse
import glob
from pathlib import Path
from typing import Any

from paddle_trainers.checkpoint import manifest
from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import notice, printable, say
from paddle_trainers.errors import UserError
from paddle_trainers.models.hub import is_hub_name, model_folder
from paddle_trainers.storage import PARTIAL_SUFFIX, read_json_object, staged, writing


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    target = Path(args.to).expanduser().resolve()
    _check_target(target)
    run = model_folder(args.run) if is_hub_name(args.run) else Path(args.run).expanduser()
    run_manifest = _verified_manifest(run)

    from paddle_trainers.checkpoint.export import export_run
    from paddle_trainers.parallel.process import on_the_cpu

    with staged(target) as partial, on_the_cpu():
        partial.mkdir()
        export_run(run, partial, adapter=args.adapter, chat=run_manifest.get("chat"), revision=args.revision)
    say(f"Wrote {printable(args.to)}, for {'peft' if args.adapter else 'transformers'}.")
    if run_manifest:
        template = read_json_object(run / manifest.SETTINGS_FILE).get("prompt_template")
        if template not in (None, DataSettings.prompt_template):
            say(f"The run laid out its prompts as {template!r}. Do the same there.")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paddle-trainers export",
        description="Write a run as a folder that transformers loads, with its tokenizer and with LoRA merged.",
    )
    parser.add_argument(
        "run", metavar="RUN", help="a run's output_dir or name on the Hub, a checkpoint, or a PaddleNLP folder"
    )
    parser.add_argument("--to", metavar="DIR", required=True, help="a folder that is new or empty")
    parser.add_argument("--revision", help="of a LoRA run's base model on the Hub, if not the one that the run records")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA weights alone, for peft")
    return parser


def _check_target(target: Path) -> None:
    with writing(target):
        taken = target.exists() and (not target.is_dir() or any(target.iterdir()))
    if taken:
        raise UserError(f"{target} exists and is not an empty folder. Remove it, or give --to a new name.")
    for leftover in target.parent.glob(f".{glob.escape(target.name)}.*{PARTIAL_SUFFIX}"):
        notice(f"{printable(str(leftover))} is from an export that has not finished. If that was killed, delete it.")


def _verified_manifest(run: Path) -> dict[str, Any]:
    """Empty for a folder that another program wrote."""
    if not run.is_dir():
        raise UserError(f"There is no folder {run}. Name a run's output_dir, or one of its checkpoints.")
    newest = max(manifest.checkpoint_steps(run), default=None)
    if (run / manifest.MANIFEST).exists():
        run_manifest = manifest.verify(run, optimizer=False)
        step = run_manifest["step"]
        if newest and newest > step:
            notice(f"These are the weights of step {step}, and checkpoint-{newest} is from a later step.")
        return run_manifest
    has_only_checkpoints = newest and not any(run.glob("*config.json"))
    if (run / manifest.SETTINGS_FILE).exists() or has_only_checkpoints:
        instead = f", or name a checkpoint, such as checkpoint-{newest}" if newest else ""
        raise UserError(f"The run in {run} has no whole final weights. Run its command again to finish it{instead}.")
    return {}
