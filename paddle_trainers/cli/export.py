"""`export RUN --to DIR`: a run as files that transformers, peft, llama.cpp or Ollama load."""

import argparse

from paddle_trainers.api.export import DTYPES, FORMATS, ExportResult, export
from paddle_trainers.console import printable, say

_READERS = {"transformers": "transformers", "peft": "peft", "gguf": "llama.cpp and Ollama"}


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    file_format = "peft" if args.adapter else args.format or "transformers"
    result = export(args.run, args.to, format=file_format, dtype=args.dtype, revision=args.revision)
    say(f"Wrote {printable(args.to)}, for {_READERS[file_format]}.")
    if file_format != "peft":
        say(_precision(result))
    if result.prompt_template:
        say(f"The run laid out its prompts as {result.prompt_template!r}. Do the same there.")
    return 0


def _precision(result: ExportResult) -> str:
    text = f"The weights are {result.dtype}, with a logit gap of {result.logit_gap:.2g}."
    if result.fallback_reason:
        return f"{text} {result.fallback_reason} To choose a smaller precision, set --dtype."
    if result.tuning_effect is not None:
        verdict = _verdict(result.logit_gap, result.tuning_effect)
        return f"{text} The tuning moved the logits by {result.tuning_effect:.2g}, {verdict}."
    if result.logit_gap:
        return f"{text} That is how far rounding moved the logits; --dtype float32 rounds nothing."
    return f"{text} Rounding changed nothing."


def _verdict(logit_gap: float, tuning_effect: float) -> str:
    from paddle_trainers.checkpoint.export.precision import HARMLESS_SHARE

    if logit_gap <= HARMLESS_SHARE * tuning_effect:
        return "far more than rounding did, so the export keeps what was learnt"
    return "so rounding may blur what was learnt. A finer --dtype keeps more of it"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paddle-trainers export",
        description="Write a run for another program, with its tokenizer, its chat template and a model card.",
    )
    parser.add_argument(
        "run", metavar="RUN", help="a run's output_dir or name on the Hub, a checkpoint, or a PaddleNLP folder"
    )
    parser.add_argument("--to", metavar="DIR", required=True, help="a folder that is new or empty")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument(
        "--format",
        choices=FORMATS,
        help="transformers (the default) and gguf have LoRA merged; gguf is for llama.cpp and Ollama",
    )
    formats.add_argument("--adapter", action="store_true", help="write the LoRA weights alone: --format peft")
    parser.add_argument(
        "--dtype",
        help=f"{', '.join(DTYPES)} (GGUF only); by default the base model's if that keeps the tuning, or else float32",
    )
    parser.add_argument("--revision", help="of a LoRA run's base model on the Hub, if not the one that the run records")
    return parser
