"""The tokens that a run adds to its model, and those that the model has and never learnt."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import chain

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.adapters.lora import lora_layers
from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.adapters.token_rows import train_rows
from paddle_trainers.adapters.untrained import untrained_tokens
from paddle_trainers.checkpoint.adapters import lora_folder
from paddle_trainers.console import notice, printable, say
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.parallel import ranks
from paddle_trainers.trainers.recorded import resumed_checkpoint

_MOST_SHOWN = 8


@dataclass
class AddedTokens:
    """The ids of `additional_special_tokens`."""

    added: list[int] = field(default_factory=list)
    new: list[int] = field(default_factory=list)  # those that the tokenizer lacked


def train_untrained_tokens(
    model: paddle.nn.Layer, args: TrainingArguments, tokenizer: TextTokenizer, dataset: TokenDataset
) -> None:
    """Gives LoRA the rows of the special tokens that the data uses and pretraining never did, such as a turn's end."""
    has_named_adapters = adapters_of(model) is not None
    if not (has_named_adapters or lora_layers(model)):
        return
    inputs, targets = dataset.uses_of(tokenizer.backend.get_added_tokens_decoder())
    inputs -= set(tokenizer.leading_ids)  # never a target in pretraining, but an input of every text
    ids = ranks.on_first_rank(lambda: untrained_tokens(model, inputs, targets))
    if not ids:
        return
    texts = ", ".join(printable(tokenizer.backend.id_to_token(index)) for index in ids[:_MOST_SHOWN])
    if len(ids) > _MOST_SHOWN:
        texts += f" and {len(ids) - _MOST_SHOWN} more"
    if has_named_adapters:
        notice(f"The model never learnt {texts}, and an adapter cannot teach it tokens. Set lora in its place.")
    elif ranks.on_first_rank(lambda: _resumes_without(args, ids)):
        notice(f"The model never learnt {texts}, and this run began without training them. A new run would.")
    else:
        train_rows(model, ids)
        say(f"LoRA also trains the embeddings of {texts}, which start out nearly equal to others.")


def _resumes_without(args: TrainingArguments, ids: Collection[int]) -> bool:
    """Whether the run goes on from a checkpoint that has no rows for these tokens."""
    checkpoint = resumed_checkpoint(args)
    if checkpoint is None:
        return False
    try:
        ids_by_table = lora_folder.read_settings(checkpoint).get("trainable_token_indices") or {}
    except UserError:  # a damaged checkpoint is named, or passed over, when the run looks for one to resume
        return False
    return not set(ids) <= set(chain.from_iterable(ids_by_table.values()))
