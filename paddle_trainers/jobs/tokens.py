"""The tokens that a run adds to its tokenizer."""

from paddle_trainers.adapters.vocabulary import add_special_tokens
from paddle_trainers.checkpoint.model_folders import find_model
from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.inputs import model_name
from paddle_trainers.models.family import ModelFamily
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.tokens import AddedTokens


def starts_from_adapter(args: FinetuneArguments) -> bool:
    _, base_name = find_model(model_name(args))
    return bool(args.lora_path) or base_name is not None


def add_tokens(args: FinetuneArguments, tokenizer: TextTokenizer, family: ModelFamily) -> AddedTokens:
    """To the tokenizer. The model gets their rows as it is built."""
    if not args.additional_special_tokens:
        return AddedTokens()
    tokens = AddedTokens(*add_special_tokens(tokenizer.backend, args.additional_special_tokens))
    mode = model_parallel_mode(args)
    if args.adapter_config() is not None:
        problem = "a named adapter, which cannot hold their rows. Set lora in the place of adapter"
    elif tokens.new and starts_from_adapter(args):
        problem = "an adapter that is loaded. Export it merged, and start from that"
    elif tokens.new and mode:
        problem = f"{mode}. Add them in a run of one step without it, and start from that"
    elif not family.is_supported:
        problem = "a family that docs/reference/models.md does not list. Choose another model"
    else:
        return tokens
    raise UserError(f"additional_special_tokens cannot be added with {problem}.")
