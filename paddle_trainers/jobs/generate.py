"""Generates text with a model or a finished run, for some prompts or for the rows of a file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from paddle_trainers.checkpoint.loading import load_model
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.quantization import UNQUANTIZED
from paddle_trainers.console import notice, progress
from paddle_trainers.data.batching.plan import chunks
from paddle_trainers.data.text.example import Example
from paddle_trainers.data.text.prompts import Prompt, encode_prompts, needs_template, read_prompts, stop_ids, uncut
from paddle_trainers.data.text.seq2seq import Seq2SeqTokenizer, check_seq2seq_settings
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.generation.generator import Generator
from paddle_trainers.jobs.generate_request import GenerationRequest
from paddle_trainers.parallel import process
from paddle_trainers.tasks.records import OutputRecord
from paddle_trainers.tasks.text_outputs import text_record


def generated_records(request: GenerationRequest, prompts: Sequence[Prompt] | Path) -> Iterator[OutputRecord]:
    """A record for each prompt, batch by batch. All prompts are checked before the model loads."""
    settings = request.settings
    if settings.columns and not isinstance(prompts, Path):
        notice("columns has no effect, since the prompts come from no file")
    if request.is_encoder_decoder:
        chat = False
        examples = _seq2seq_examples(request, prompts)
    else:
        chat = _uses_chat(request, prompts)
        examples = _examples(request, prompts, settings, chat=chat)
    if not examples:
        return
    stops = stop_ids(settings, request.tokenizer, chat=chat)

    generator = load_generator(request)
    with progress("Generating", len(examples), "row") as bar:
        for batch in chunks(examples, settings.batch_size):
            generated = generator.generate([example.prompt_ids for example in batch], stops)
            for example, ids in zip(batch, generated, strict=True):
                yield text_record(example, request.tokenizer.decode(token for token in ids if token not in stops))
            bar.update(len(batch))


def load_generator(request: GenerationRequest) -> Generator:
    settings = request.settings
    process.use_threads(settings.threads)
    quantization = UNQUANTIZED if settings.wants_unquantized else settings.quantization()
    has_bf16_products = paddle.get_device() == "cpu" and settings.dtype == "bfloat16"
    model = load_model(request.model, dtype=_weights_dtype(settings.dtype), frozen=True, quantization=quantization)
    generator = Generator(model, settings, settings.seed, "bfloat16" if has_bf16_products else None)
    if has_bf16_products and not generator.path.fast:
        raise UserError(f"On a CPU, dtype bfloat16 needs the fast path, and {generator.path.stock_reason}. Remove it.")
    return generator


def _weights_dtype(asked: str | None) -> str:
    """A GPU holds the weights in half precision. bfloat16 begins with compute capability 8."""
    if not paddle.get_device().startswith("gpu"):
        is_possible = asked in (None, "float32") or (asked == "bfloat16" and paddle.get_device() == "cpu")
        if not is_possible:
            raise UserError(f"dtype {asked} is for a GPU, and this is a {paddle.get_device()}. Remove it.")
        return asked or "float32"
    return asked or ("bfloat16" if paddle.device.cuda.get_device_capability()[0] >= 8 else "float16")


def _uses_chat(request: GenerationRequest, prompts: Sequence[Prompt] | Path) -> bool:
    """As in a data set, one conversation sends all prompts through a template."""
    settings = request.settings
    asks_for_a_layout = settings.chat_template or settings.chat_template_kwargs or settings.system is not None
    is_usual = request.has_template if request.trained_on_chat is None or asks_for_a_layout else request.trained_on_chat
    if is_usual or not needs_template(prompts, settings):
        return is_usual
    if not request.has_template:
        notice("the prompts need a chat template and there is none, so the default one is used")
    return True


def _examples(
    request: GenerationRequest, prompts: Sequence[Prompt] | Path, data: DataSettings, chat: bool
) -> list[Example]:
    system = request.settings.system
    if isinstance(prompts, Path):
        return list(read_prompts(prompts, data, request.tokenizer, chat=chat, system=system))
    return encode_prompts(prompts, data, request.tokenizer, chat=chat, system=system)


def _seq2seq_examples(request: GenerationRequest, prompts: Sequence[Prompt] | Path) -> list[Example]:
    """The prompts are read whole, and then tokenised and cut as an encoder's sources."""
    check_seq2seq_settings(request.settings)
    if not isinstance(prompts, Path) and needs_template(prompts, request.settings):
        request.require_template("A conversation", "Give plain prompts")
    source_tokenizer = Seq2SeqTokenizer(request.settings, request.tokenizer, request.context_length, predict=True)
    return list(source_tokenizer.with_sources(_examples(request, prompts, uncut(request.settings), chat=False)))
