"""`generate MODEL_OR_RUN --prompt TEXT` or `--input FILE`: try a result."""

import argparse
import json
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.keys import Effect, keys_with
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.console import printable, progress
from paddle_trainers.data.batching.plan import chunks
from paddle_trainers.data.text.example import Example
from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object

# What a run's own settings give the default for. Its data file's columns and encoding are not among them.
_FROM_RUN = ("prompt_template", "src_length", "max_length", "tgt_length")
SEARCH_KEYS = tuple(keys_with(TrainerSettings, Effect.SEARCH))
_SAMPLING = {"top_k": int, "top_p": float, "temperature": float}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paddle-trainers generate",
        description="Write text with a model. A finished run brings its own prompt template, lengths and beam search.",
    )
    parser.add_argument("model", metavar="MODEL_OR_RUN", help="a hub name, a model folder, a run or a checkpoint")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", help="one prompt; prints the text that follows it")
    source.add_argument("--input", metavar="FILE", help="a data file or one prompt a line; prints JSON Lines")
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--seed", type=int, default=42, help="for sampling")
    purposes = {f.name: f.metadata["help"] for cls in (DataSettings, TrainerSettings) for f in fields(cls)}
    kinds = {"prompt_template": str, "chat_template": str, "src_length": int, "max_length": int, "tgt_length": int}
    search = {name: type(getattr(TrainerSettings, name)) for name in SEARCH_KEYS}
    for name, kind in {**kinds, **search, **_SAMPLING, "threads": int}.items():
        parser.add_argument(f"--{name}", type=kind, help=purposes[name])
    parser.add_argument("--fast_path", type=str.lower, choices=["true", "false"], default="true")
    return parser


def _run_facts(folder: Path) -> tuple[dict[str, Any], bool | None]:
    """A run's settings, and whether it trained through a chat template; nothing for any other model."""
    from paddle_trainers.checkpoint.manifest import MANIFEST, checkpoint_steps, read_manifest

    if (folder / MANIFEST).exists() and (folder / "training_args.json").exists():
        return read_json_object(folder / "training_args.json"), read_manifest(folder).get("chat")
    if steps := checkpoint_steps(folder):
        raise UserError(f"The run in {folder} has no final weights. Name a checkpoint, such as checkpoint-{steps[-1]}.")
    return {}, None


def _settings(cls: Any, values: dict[str, Any]) -> Any:
    return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})


def _values(args: argparse.Namespace, saved: dict[str, Any]) -> dict[str, Any]:
    """The flags over the run's settings. A flag that asks for another kind of search turns the run's beams off."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    no_beams = given.get("top_k", 1) != 1 or given.get("num_beams") == 1
    names = [name for name in (*_FROM_RUN, *SEARCH_KEYS) if not (no_beams and name in ("num_beams", "length_penalty"))]
    return {name: saved[name] for name in names if name in saved} | given


def _examples(args: argparse.Namespace, data: DataSettings, codec: Any, chat: bool | None) -> list[Example]:
    from paddle_trainers.data.text import prompts

    if args.input is None:
        return [Example(prompts.encode_prompt(args.prompt, data, codec, chat=bool(chat)), args.prompt, "")]
    return list(prompts.read_prompts(args.input, data, codec, chat=chat))


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    if args.batch_size < 1 or not 0 <= args.seed < 2**31:
        raise UserError("--batch_size must be at least 1, and --seed between 0 and 2147483647.")

    from paddle_trainers.data.text import prompts
    from paddle_trainers.data.text.seq2seq import Seq2SeqTokenizer, check_seq2seq_settings
    from paddle_trainers.data.tokenizer.template import chosen_template
    from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
    from paddle_trainers.models.hub import model_folder

    saved, chat = _run_facts(model_folder(args.model, weights=False))
    values = _values(args, saved)
    data, settings = (
        _settings(DataSettings, values),
        _settings(TrainerSettings, {**values, "fast_path": args.fast_path == "true"}),
    )
    data.check_data_settings()
    settings.check_trainer_settings()

    from paddle_trainers.checkpoint.loading import config_of, load_model, tokenizer_folder
    from paddle_trainers.generation.generator import Generator
    from paddle_trainers.models.config import SEQ2SEQ, context_length
    from paddle_trainers.parallel import process
    from paddle_trainers.tasks.text_outputs import text_record

    codec = TextTokenizer.from_folder(tokenizer_folder(args.model))
    if (config := config_of(args.model))["model_type"] in SEQ2SEQ:
        check_seq2seq_settings(data)
        chat, uncut = False, replace(data, src_length=2**30, max_length=2**31)
        encoder = Seq2SeqTokenizer(data, codec, context_length(config), predict=True)
        examples = list(encoder.with_sources(_examples(args, uncut, codec, chat)))
    else:
        if chat is None or args.chat_template:
            chat = chosen_template(data.chat_template, codec) is not None
        examples = _examples(args, data, codec, chat or None)
    process.use_threads(settings.threads)
    writer, stop_ids = Generator(load_model(args.model), settings, args.seed), prompts.stop_ids(data, codec, chat=chat)
    with progress("Generating", len(examples), "row") as bar:
        for batch in chunks(examples, args.batch_size):
            for example, ids in zip(batch, writer.generate([x.prompt_ids for x in batch], stop_ids), strict=True):
                text = codec.decode(token for token in ids if token not in stop_ids)
                lines = "\n".join(printable(line) for line in text.split("\n"))
                print(
                    lines if args.input is None else json.dumps(text_record(example, text), ensure_ascii=False),
                    flush=True,
                )
            bar.update(len(batch))
    return 0
