"""From the data settings to the data sets of a causal language model."""

from collections.abc import Sequence

from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import say
from paddle_trainers.data.build import build_splits
from paddle_trainers.data.io.records import counted
from paddle_trainers.data.text.builder import CausalLMBuilder
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.data.text.prompts import stop_ids
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError


def prepare(
    settings: DataSettings, tokenizer: TextTokenizer, splits: Sequence[str], *, seed: int, generation: bool
) -> dict[str, TokenDataset]:
    """Reads, checks and tokenises `splits` (of train, dev and test), and says what was found. Safe on all ranks.

    `generation` says that dev and test will be generated for. `tokenizer.chat_template` becomes the template in use.
    """
    settings = DataSettings.of(settings)
    if not splits:
        return {}
    datasets = {}
    for name, split in build_splits(CausalLMBuilder(settings, tokenizer), splits, seed).items():
        facts = split.store.facts
        if generation and name != "train" and facts["text"]:
            raise UserError(f"The {name} data is plain text, with no prompts to generate from. Turn generation off.")
        datasets[name] = TokenDataset(split.store, split.rows, stop_ids(settings, tokenizer, chat=facts["chat"]))
    if "train" in datasets and (settings.zero_padding or settings.greedy_zero_padding):
        datasets["train"] = _packed(datasets["train"], settings)
    return datasets


def _packed(train: TokenDataset, settings: DataSettings) -> TokenDataset:
    packed = train.packed(settings.max_length, settings.greedy_zero_padding)
    fullness = int(train.input_lengths.sum()) / len(packed) / settings.max_length
    say(f"train: packed into {counted(len(packed), 'row')}, {fullness:.0%} full")
    return packed
