"""From the data settings to the data sets of a run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import notice, printable, say
from paddle_trainers.data.io.cache import RowStore
from paddle_trainers.data.io.records import BadRows, counted
from paddle_trainers.data.io.splits import UNSPLIT, assign_unsplit, find_splits
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.data.text.prompts import stop_ids
from paddle_trainers.data.text.tokenizing import CUTS, tokenize_files
from paddle_trainers.data.tokenizer.template import chosen_template, default_template
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError

_CUT_WORDS = {"prompt": "part of the prompt", "target": "the end of the target", "turns": "whole turns"}


def prepare(
    settings: DataSettings, codec: TextTokenizer, splits: Sequence[str], *, seed: int, generation: bool
) -> dict[str, TokenDataset]:
    """Read, check and tokenise `splits` (of train, dev and test), and say what was found. Safe on all ranks at once.

    `generation` says that dev and test will be generated for. `codec.chat_template` becomes the template in use.
    """
    settings.check_data_settings()
    if not splits:
        return {}
    sources = choose_files(settings, splits)
    stores = tokenize_splits(sources, settings, codec)
    datasets = {}
    for split, store in stores.items():
        if generation and split != "train" and store.facts["text"]:
            raise UserError(f"The {split} data is plain text, with no prompts to generate from. Turn generation off.")
        rows = choose_rows(len(store), split, settings, seed)
        datasets[split] = TokenDataset(store, rows, stop_ids(settings, codec, chat=store.facts["chat"]))
        report(split, sources[split], datasets[split])
        if cuts := describe_cuts(datasets[split]):
            notice(f"{split}: {cuts} (src_length {settings.src_length}, max_length {settings.max_length})")
    report_overlap(datasets)
    if "train" in datasets and (settings.zero_padding or settings.greedy_zero_padding):
        train = datasets["train"] = datasets["train"].packed(settings.max_length, settings.greedy_zero_padding)
        tokens = int((train.store.lengths("tokens")[train.rows] - 1).sum())
        say(f"train: packed into {counted(len(train), 'row')}, {tokens / len(train) / settings.max_length:.0%} full")
    return datasets


def tokenize_splits(
    sources: Mapping[str, list[Path]], settings: DataSettings, codec: TextTokenizer
) -> dict[str, RowStore]:
    """Every split through the same template, which is left in `codec.chat_template`."""

    def tokenize(split: str, template: str | None) -> RowStore:
        examples = split in ("dev", "test") or settings.dev_fraction > 0
        return tokenize_files(sources[split], settings, codec, template, examples=examples, predict=split == "test")

    template = chosen_template(settings.chat_template, codec)
    stores = {split: tokenize(split, template) for split in sources}
    if template is None and any(store.facts["chat"] for store in stores.values()):
        template = default_template(codec)
        notice("the data has conversations and there is no chat template, so the default one is used")
        stores = {split: store if store.facts["chat"] else tokenize(split, template) for split, store in stores.items()}
    codec.chat_template = template
    return stores


def choose_files(settings: DataSettings, splits: Sequence[str]) -> dict[str, list[Path]]:
    location = settings.dataset_name_or_path
    found = find_splits(location)
    if UNSPLIT in found:
        alone = len(splits) == 1 and len(found) == 1 and (splits[0] == "test" or not settings.dev_fraction)
        found = assign_unsplit(found, splits[0] if alone else "train")
    if settings.dev_fraction:
        if "dev" in found:
            raise UserError(
                f"dev_fraction is set, but {location} has a dev split ({found['dev'][0].name}). Remove one."
            )
        if "train" in found:
            found["dev"] = found["train"]
    for split in splits:
        if split not in found:
            hold_out = ", or set dev_fraction (such as 0.1) to hold out part of train" if split == "dev" else ""
            raise UserError(f"{location} has no {split} split. Give a folder that holds {split}.jsonl{hold_out}.")
    return {split: found[split] for split in splits}


def choose_rows(count: int, split: str, settings: DataSettings, seed: int) -> np.ndarray:
    rows = np.arange(count)
    if settings.dev_fraction and split != "test":
        if count < 2:
            raise UserError("dev_fraction needs at least 2 rows, one to train on and one to hold out.")
        held = min(max(1, round(count * settings.dev_fraction)), count - 1)
        # RandomState's stream is the one that NumPy keeps the same across versions, as a resumed run needs.
        order = np.random.RandomState(seed % 2**32).permutation(count)
        rows = np.sort(order[:held] if split == "dev" else order[held:])
    return rows[: settings.max_train_samples if split == "train" else settings.max_eval_samples]


def report(split: str, files: Sequence[Path], dataset: TokenDataset) -> None:
    facts, total = dataset.store.facts, len(dataset.store)
    origin = str(files[0]) if len(files) == 1 else f"{len(files)} files"
    share = counted(total, "row") if len(dataset) == total else f"{len(dataset):,} of {total:,} rows"
    reading = "; ".join(facts["formats"]) + (", chat template" if facts["chat"] else "")
    say(printable(f"{split}: {share} from {origin} ({reading})"))
    report_left_out(split, BadRows(**facts["bad"]), BadRows(**facts["untargeted"]))
    if facts["adaptations"]:
        notice(f"the chat template cannot write all of the data, so {'; '.join(facts['adaptations'])}")
    if not dataset.has_targets:
        notice(f"{split}: not every row has a target, so it can be predicted but not scored")


def report_left_out(split: str, bad: BadRows, untargeted: BadRows) -> None:
    if bad.count:
        notice(f"{split}: skipped {counted(bad.count, 'bad row')}:{bad.listing()}")
    if untargeted.count:
        notice(f"{split}: left out {counted(untargeted.count, 'row')} with no target:{untargeted.listing()}")


def describe_cuts(dataset: TokenDataset) -> str:
    cuts = dataset.store.column("cuts")[dataset.rows]
    kinds = [
        f"{count:,} lost {_CUT_WORDS[cut]}" for cut, bit in CUTS.items() if (count := np.count_nonzero(cuts & bit))
    ]
    return f"{counted(np.count_nonzero(cuts), 'row')} truncated: {', '.join(kinds)}" if kinds else ""


def report_overlap(datasets: Mapping[str, TokenDataset]) -> None:
    identities = {split: data.store.column("identity").view(np.uint64)[data.rows] for split, data in datasets.items()}
    for split in ("dev", "test"):
        if {split, "train"} <= set(datasets) and (seen := np.isin(identities[split], identities["train"]).sum()):
            notice(f"{split}: {seen:,} of {len(identities[split]):,} rows also occur in train, which flatters scores")
