"""Generates text with a model or a finished run, for one prompt or for the rows of a file."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from paddle_trainers.checkpoint.loading import load_model
from paddle_trainers.checkpoint.model_folders import config_of, tokenizer_folder
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.config.quantization import UNQUANTIZED, QuantizationSettings
from paddle_trainers.console import printable, progress
from paddle_trainers.data.batching.plan import chunks
from paddle_trainers.data.text import prompts
from paddle_trainers.data.text.example import Example
from paddle_trainers.data.text.seq2seq import Seq2SeqTokenizer, check_seq2seq_settings
from paddle_trainers.data.tokenizer.template_choice import chosen_template
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.generation.generator import Generator
from paddle_trainers.models.config import context_length
from paddle_trainers.models.families import family_of
from paddle_trainers.parallel import process
from paddle_trainers.tasks.text_outputs import text_record


@dataclass
class GenerationRequest:
    model: str
    source: str | Path  # one prompt, or a file of them
    data: DataSettings
    settings: GenerationSettings
    trained_on_chat: bool | None  # whether a run trained through a chat template; None for any other model
    batch_size: int
    seed: int
    dtype: str | None = None  # of the weights and the products
    storage: QuantizationSettings = field(default_factory=QuantizationSettings)


def print_generations(request: GenerationRequest) -> None:
    """Prints the text that follows one prompt, or a line of JSON for each row of a file."""
    tokenizer = TextTokenizer.from_folder(tokenizer_folder(request.model))
    config = config_of(request.model)
    family = family_of(config)
    if family.is_encoder_decoder and family.is_supported:
        chat = False
        examples = _seq2seq_examples(request, tokenizer, context_length(config))
    else:
        chat = _uses_chat(request, tokenizer)
        # With None, a file of conversations still gets a template.
        examples = _examples(request.source, request.data, tokenizer, chat=chat or None)
    stop_ids = prompts.stop_ids(request.data, tokenizer, chat=chat)

    process.use_threads(request.settings.threads)
    generator = _generator(request)
    with progress("Generating", len(examples), "row") as bar:
        for batch in chunks(examples, request.batch_size):
            generated = generator.generate([example.prompt_ids for example in batch], stop_ids)
            for example, ids in zip(batch, generated, strict=True):
                text = tokenizer.decode(token for token in ids if token not in stop_ids)
                print(_output(request.source, example, text), flush=True)
            bar.update(len(batch))


def _generator(request: GenerationRequest) -> Generator:
    quantization = UNQUANTIZED if request.storage.wants_unquantized else request.storage.quantization()
    has_bf16_products = paddle.get_device() == "cpu" and request.dtype == "bfloat16"
    model = load_model(request.model, dtype=_weights_dtype(request.dtype), frozen=True, quantization=quantization)
    generator = Generator(model, request.settings, request.seed, "bfloat16" if has_bf16_products else None)
    if has_bf16_products and not generator.path.fast:
        raise UserError(
            f"On a CPU, --dtype bfloat16 needs the fast path, and {generator.path.stock_reason}. Remove it."
        )
    return generator


def _weights_dtype(asked: str | None) -> str:
    """A GPU holds the weights in half precision. bfloat16 begins with compute capability 8."""
    if not paddle.get_device().startswith("gpu"):
        is_possible = asked in (None, "float32") or (asked == "bfloat16" and paddle.get_device() == "cpu")
        if not is_possible:
            raise UserError(f"--dtype {asked} is for a GPU, and this is a {paddle.get_device()}. Remove it.")
        return asked or "float32"
    return asked or ("bfloat16" if paddle.device.cuda.get_device_capability()[0] >= 8 else "float16")


def _uses_chat(request: GenerationRequest, tokenizer: TextTokenizer) -> bool:
    has_template = chosen_template(request.data, tokenizer) is not None
    if request.trained_on_chat is None or request.data.chat_template or request.data.chat_template_kwargs:
        return has_template
    return request.trained_on_chat


def _examples(source: str | Path, data: DataSettings, tokenizer: TextTokenizer, chat: bool | None) -> list[Example]:
    if isinstance(source, Path):
        return list(prompts.read_prompts(source, data, tokenizer, chat=chat))
    return [Example(prompts.encode_prompt(source, data, tokenizer, chat=bool(chat)), source, "")]


def _seq2seq_examples(request: GenerationRequest, tokenizer: TextTokenizer, positions: int | None) -> list[Example]:
    """The prompts are read whole, and then tokenised and cut as an encoder's sources."""
    check_seq2seq_settings(request.data)
    source_tokenizer = Seq2SeqTokenizer(request.data, tokenizer, positions, predict=True)
    uncut = replace(request.data, src_length=2**30, max_length=2**31)
    return list(source_tokenizer.with_sources(_examples(request.source, uncut, tokenizer, chat=False)))


def _output(source: str | Path, example: Example, text: str) -> str:
    if isinstance(source, Path):
        return json.dumps(text_record(example, text), ensure_ascii=False)
    return "\n".join(printable(line) for line in text.split("\n"))
