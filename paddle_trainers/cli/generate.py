"""`generate MODEL_OR_RUN --prompt TEXT` or `--input FILE`: try a result."""

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from paddle_trainers.checkpoint.manifest import MANIFEST, SETTINGS_FILE, checkpoint_steps, read_manifest
from paddle_trainers.cli import options
from paddle_trainers.config.checks import at_least, valid_seed
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.config.keys import Effect, keys_of, keys_with
from paddle_trainers.config.quantization import QuantizationSettings
from paddle_trainers.errors import UserError
from paddle_trainers.models.hub import at_revision, model_folder
from paddle_trainers.storage import read_json_object

_KEYS = [
    "columns",
    *keys_with(DataSettings, Effect.TOKENIZING),
    *keys_of(GenerationSettings),
    *keys_of(QuantizationSettings),
]


def main(argv: list[str]) -> int:
    args = _parser().parse(argv)
    at_least(1)("--batch_size", args.batch_size)
    valid_seed("--seed", args.seed)
    model = at_revision(args.model, args.revision)
    run_settings, trained_on_chat = _read_run(model_folder(model, weights=False))
    flags = options.flag_values(args, _KEYS)
    values = SimpleNamespace(**(_defaults_from_run(run_settings, flags) | flags))
    data = DataSettings.of(values)
    settings = GenerationSettings.of(values)
    storage = QuantizationSettings.of(values)

    from paddle_trainers.jobs.generate import GenerationRequest, print_generations

    source = args.prompt if args.input is None else args.input
    print_generations(
        GenerationRequest(
            model, source, data, settings, trained_on_chat, args.batch_size, args.seed, args.dtype, storage
        )
    )
    return 0


def _parser() -> options.KeyParser:
    parser = options.KeyParser(
        prog="paddle-trainers generate",
        description="Write text with a model. A finished run brings its own prompt template, lengths and beam search.",
    )
    parser.add_argument("model", metavar="MODEL_OR_RUN", help="a hub name, a model folder, a run or a checkpoint")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", help="one prompt; prints the text that follows it")
    source.add_argument(
        "--input", type=Path, metavar="FILE", help="a data file or one prompt a line; prints JSON Lines"
    )
    parser.add_argument("--revision", help=keys_of(FinetuneSettings)["revision"].help)
    parser.add_argument("--batch_size", type=options.flag_type(int), default=16)
    parser.add_argument("--seed", type=options.flag_type(int), default=42, help="for sampling")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="of the weights and products; by default half precision on a GPU, and float32 on a CPU",
    )
    parser.add_keys(FinetuneSettings, _KEYS)
    for length in range(len("--c"), len("--chat_template")):
        parser.keep_abbreviation("--chat_template"[:length], "--chat_template")
    return parser


def _read_run(folder: Path) -> tuple[dict[str, Any], bool | None]:
    """A run's settings, and whether it trained through a chat template; nothing for any other model."""
    if (folder / MANIFEST).exists() and (folder / SETTINGS_FILE).exists():
        return read_json_object(folder / SETTINGS_FILE), read_manifest(folder).get("chat")
    steps = checkpoint_steps(folder)
    if steps:
        raise UserError(f"The run in {folder} has no final weights. Name a checkpoint, such as checkpoint-{steps[-1]}.")
    return {}, None


def _defaults_from_run(run_settings: Mapping[str, object], flags: Mapping[str, object]) -> dict[str, object]:
    """A flag that asks for another kind of search turns the run's beams off."""
    names = keys_with(FinetuneSettings, Effect.FROM_RUN)
    defaults = {name: run_settings[name] for name in names if name in run_settings}
    if flags.get("top_k", 1) != 1 or flags.get("num_beams") == 1:
        defaults.pop("num_beams", None)
        defaults.pop("length_penalty", None)
    return defaults
