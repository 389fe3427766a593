"""One pass from a split's files to its cached token rows, with the counts that are reported about them."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import progress
from paddle_trainers.data.io.cache import RowStore, RowWriter, cached_rows, file_digest
from paddle_trainers.data.io.files import check_is_file, data_suffix
from paddle_trainers.data.io.records import BadRows, RowError, read_options
from paddle_trainers.data.text.conversation_tokenizer import ConversationTokenizer, NeedsTemplate, RenderedExample
from paddle_trainers.data.text.shapes import ConversationFile
from paddle_trainers.data.tokenizer.template import ChatTemplate, default_template
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError

SKIP_ADVICE = "Correct the file, or set skip_bad_rows to leave such rows out."
CUTS = {"prompt": 1, "target": 2, "turns": 4}
_COLUMNS = {"tokens": "i", "trained": "i", "whole_length": "i", "cuts": "B", "identity": "B", "example": "B"}
_KEYED_SETTINGS = ("columns", "skip_bad_rows", "prompt_template", "src_length", "max_length", "autoregressive")


def tokenize_files(
    files: Sequence[Path],
    settings: DataSettings,
    codec: TextTokenizer,
    template: str | None,
    *,
    examples: bool,
    predict: bool,
) -> RowStore:
    """The files' token rows, from the cache if content, tokenizer and settings have been seen before.

    Without a `template`, the default one is taken if any row needs one. `examples` keeps each row's text too.
    `predict` keeps rows that have no target.
    """
    for file in files:
        check_is_file(file)
    key = {
        "files": [(file_digest(file), data_suffix(file)) for file in files],
        "tokenizer": codec.fingerprint,
        "settings": [asdict(read_options(settings)), *(getattr(settings, name) for name in _KEYED_SETTINGS)],
        "use": [template, examples, predict],
    }

    def build(writer: RowWriter) -> dict[str, Any]:
        def run(source: str | None) -> dict[str, Any]:
            encoder = ConversationTokenizer(
                settings, codec, ChatTemplate(source, codec) if source else None, predict=predict
            )
            return _write_rows(files, encoder, writer, examples, predict)

        try:
            return run(template)
        except NeedsTemplate:
            writer.clear()
            return run(default_template(codec))

    return cached_rows(key, _COLUMNS, build)


def _write_rows(
    files: Sequence[Path], encoder: ConversationTokenizer, writer: RowWriter, examples: bool, predict: bool
) -> dict[str, Any]:
    settings, bad, untargeted = encoder.settings, BadRows(), BadRows()
    counts: Counter[str] = Counter()
    formats: list[str] = []

    def drafts() -> Iterator[RenderedExample]:
        for path in files:
            file = ConversationFile(path, settings, bad, prompts=predict, documents=True)
            formats.append(file.description)
            for record, conversation in file:
                bar.update()
                if not conversation.has_target and not predict:
                    untargeted.add(record.where, "no target")
                    continue
                try:
                    draft = encoder.draft(conversation)
                except RowError as error:
                    bad.add(record.where, error)
                    continue
                # Once the run is bound to stop, the remaining rows are only checked.
                if settings.skip_bad_rows or not bad.count:
                    yield draft

    max_token_id = 0
    with progress("reading data", None, " rows") as bar:
        for draft, rows in encoder.encode(drafts()):
            conversation = draft.conversation
            counts["text" if conversation.text is not None else "chat" if draft.rendered else "pair"] += 1
            for row in rows:
                if draft.answered and row.trained[-1] <= max(row.trained[-2], 1):
                    untargeted.add("a row", "its target has no tokens")
                    continue
                example = encoder.example(draft, row) if examples else None
                texts = [row.prompt_length, example.src, example.tgt, example.references] if example else None
                content = repr((conversation.messages, conversation.tools) if conversation.messages else row.tokens)
                writer.add(
                    tokens=row.tokens,
                    trained=row.trained,
                    whole_length=[row.whole_length],
                    cuts=[sum(CUTS[cut] for cut in row.cuts)],
                    identity=hashlib.blake2b(content.encode(), digest_size=8).digest(),
                    example=json.dumps(texts, ensure_ascii=False).encode() if texts else b"",
                )
                max_token_id = max(max_token_id, max(row.tokens))
    check_usable(files, settings, bad, writer.rows, untargeted.count)
    return {
        "formats": list(dict.fromkeys(formats)),
        "chat": bool(counts["chat"]),
        "text": bool(counts["text"]),
        "max_token_id": max_token_id,
        "adaptations": sorted(encoder.template.adaptations) if encoder.template else [],
        "bad": asdict(bad),
        "untargeted": asdict(untargeted),
    }


def check_usable(files: Sequence[Path], settings: DataSettings, bad: BadRows, rows: int, untargeted: int) -> None:
    """Stop for bad rows, unless they are to be skipped, and for data of which nothing is left."""
    if not settings.skip_bad_rows:
        bad.refuse(SKIP_ADVICE)
    if not rows:
        raise UserError(
            f"No row of {', '.join(map(str, files[:3]))} can be used: {untargeted:,} have no target, and "
            f"{bad.count:,} are bad.{bad.listing()}"
        )
