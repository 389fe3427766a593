"""`paddle-trainers score FILE`: ROUGE and BLEU of saved predictions."""

import json
from dataclasses import asdict

from paddle_trainers.api.score import DEFAULT_TOKENIZER, score
from paddle_trainers.cli import options
from paddle_trainers.config.sources import SourceSettings
from paddle_trainers.metrics.text import TOKENIZERS

_KEYS = ("columns", "data_format", "data_encoding", "data_sheet")


def main(argv: list[str]) -> int:
    parser = options.KeyParser("paddle-trainers score", "Print ROUGE and BLEU as one JSON object.")
    parser.add_argument("file", help="rows of output, tgt and optional references, such as generated_output.json")
    parser.add_argument("--tokenizer", metavar="T", help=f"{' or '.join(TOKENIZERS)} (default: {DEFAULT_TOKENIZER})")
    parser.add_argument("--lowercase", action="store_true", help="lower-case all text first")
    parser.add_keys(SourceSettings, _KEYS)
    args = parser.parse(argv)
    scores = score(args.file, **options.flag_values(args, ["tokenizer", "lowercase", *_KEYS]))
    print(json.dumps(asdict(scores)))
    return 0
