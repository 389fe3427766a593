"""`export RUN --to DIR [--adapter]`: a run as a folder that transformers or peft loads."""

import argparse
import glob
from pathlib import Path
from typing import Any

from paddle_trainers.checkpoint import manifest
from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import notice, printable, say
from paddle_trainers.data.text.prompts import stop_ids
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.models.families import family_of
from paddle_trainers.storage import PARTIAL_SUFFIX, read_json_object, staged, write_json, writing


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paddle-trainers export",
        description="Write a run as a folder that transformers loads, with its tokenizer and with LoRA merged.",
    )
    parser.add_argument("run", metavar="RUN", help="a run's output_dir, one of its checkpoints, or a PaddleNLP folder")
    parser.add_argument("--to", metavar="DIR", required=True, help="a folder that is new or empty")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA weights alone, for peft")
    return parser


def _check_target(target: Path) -> None:
    with writing(target):
        taken = target.exists() and (not target.is_dir() or any(target.iterdir()))
    if taken:
        raise UserError(f"{target} exists and is not an empty folder. Remove it, or give --to a new name.")
    for leftover in target.parent.glob(f".{glob.escape(target.name)}.*{PARTIAL_SUFFIX}"):
        notice(f"{printable(str(leftover))} is from an export that has not finished. If that was killed, delete it.")


def _verified(run: Path) -> dict[str, Any]:
    """The run's manifest; empty for a folder that another program wrote."""
    if not run.is_dir():
        raise UserError(f"There is no folder {run}. Name a run's output_dir, or one of its checkpoints.")
    newest = max(manifest.checkpoint_steps(run), default=None)
    if (run / manifest.MANIFEST).exists():
        facts = manifest.verify(run)
        if newest and newest > facts["step"]:
            notice(f"These are the weights of step {facts['step']}, and checkpoint-{newest} is from a later step.")
        return facts
    if (run / manifest.SETTINGS_FILE).exists() or (newest and not any(run.glob("*config.json"))):
        instead = f", or name a checkpoint, such as checkpoint-{newest}" if newest else ""
        raise UserError(f"The run in {run} has no whole final weights. Run its command again to finish it{instead}.")
    return {}


def _token_ids(codec: TextTokenizer, chat: bool | None) -> dict[str, Any]:
    """With the tokens that end an answer here, so that it ends at the same place in transformers."""
    stops = stop_ids(DataSettings(), codec, chat=codec.chat_template is not None if chat is None else chat)
    bos = codec.special_tokens.get("bos_token")
    return {
        "bos_token_id": bos and codec.backend.token_to_id(bos),
        "eos_token_id": stops[0] if len(stops) == 1 else list(stops),
        "pad_token_id": codec.pad_id,
    }


def _stored_dtype(run: Path) -> str:
    """Half-precision weights stay as they are. A LoRA sum would lose its small terms in them."""
    stored = read_json_object(run / "config.json").get("dtype")
    return stored if stored in ("float16", "bfloat16") else "float32"


def _write(run: Path, folder: Path, *, adapter: bool, chat: bool | None) -> None:
    from paddle_trainers.adapters.manage import keep_only_lora
    from paddle_trainers.checkpoint import export
    from paddle_trainers.checkpoint.loading import base_model_of, config_of, load_model, tokenizer_folder

    config, is_lora = config_of(str(run)), base_model_of(run) is not None
    family = family_of(config)
    if adapter and not is_lora:
        raise UserError(f"{run} holds full weights, so it has no adapter to write. Remove --adapter.")
    if adapter and family:
        raise UserError("Only a causal language model's adapter can be written for peft. Remove --adapter to merge it.")
    if not family:
        export.check_expressible(config)
    codec = TextTokenizer.from_folder(tokenizer_folder(str(run)))
    model = load_model(run, dtype="float32" if is_lora or family else _stored_dtype(run))
    keep_only_lora(model)
    codec.save_pretrained(folder)
    if not adapter:
        export.merge_lora(model)
    if family:
        family.write_transformers(model, folder)
        return
    token_ids = _token_ids(codec, chat)
    write_json(folder / manifest.GENERATION_FILE, token_ids)
    if not adapter:
        export.write_transformers(model, folder, token_ids)
        return
    export.write_peft(model, folder)
    if (Path(model.base_name) / manifest.MANIFEST).exists():
        notice(f"The adapter's base model is the run {printable(model.base_name)}. Export that too, for peft to load.")


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    run, target = Path(args.run).expanduser(), Path(args.to).expanduser().resolve()
    _check_target(target)
    facts = _verified(run)
    with staged(target) as partial:
        partial.mkdir()
        _write(run, partial, adapter=args.adapter, chat=facts.get("chat"))
    say(f"Wrote {printable(args.to)}, for {'peft' if args.adapter else 'transformers'}.")
    template = read_json_object(run / manifest.SETTINGS_FILE).get("prompt_template") if facts else None
    if template not in (None, DataSettings.prompt_template):
        say(f"The run laid out its prompts as {template!r}. Do the same there.")
    return 0
