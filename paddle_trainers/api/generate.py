"""`generate`: the texts that a model or a finished run writes for prompts, conversations or the rows of a file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from paddle_trainers.api.inference import read_request, typed_keys
from paddle_trainers.config.inference import GENERATE_KEYS
from paddle_trainers.data.text.prompts import Prompt
from paddle_trainers.errors import UserError
from paddle_trainers.tasks.records import OutputRecord


def generate(
    model_or_run: str | os.PathLike[str],
    prompts: Prompt | Sequence[Prompt] | os.PathLike[str],
    *,
    system: str | None = None,
    **keys: object,
) -> list[str]:
    """Writes a text for each prompt, and returns the texts in the prompts' order.

    The result is always a list, also for one prompt. Each call loads the model, so give all prompts in one call.

        generate("output/mine", ["Name a river.", "Name a town."], tgt_length=64)
        generate("output/mine", [{"role": "user", "content": "Name a river."}], system="Be brief.")
        generate("output/mine", Path("questions.csv"))

    Args:
        model_or_run: A name on the Hugging Face Hub, a model's folder, a finished run or a checkpoint. A run brings
            its own templates, lengths and beam search.
        prompts: A prompt, a list of prompts, or the `pathlib.Path` of a file. A prompt is a text or a conversation.
            A conversation is a list of turns with `role` and `content`, and ends with the turn to answer. A file is
            any data file, whose last answers stay out of the prompts, or has one prompt a line.
        system: A system turn for each prompt. A conversation that has its own keeps that, with a notice. It needs a
            chat template; if that has no system role, the text goes before the user's, with a notice.
        keys: The flags of `paddle-trainers generate`, such as `tgt_length`, `num_beams`, `top_k`, `temperature`,
            `seed`, `batch_size`, `dtype` and `weight_quantize_algo`.

    Raises:
        UserError: For an unknown key, a wrong value, or a prompt or a model that cannot be used.
    """
    values = typed_keys("generate", GENERATE_KEYS, {"system": system, **keys})
    source = _list_or_file(prompts)

    from paddle_trainers.api.process_state import as_in_a_new_process

    with as_in_a_new_process():
        return [record["output"] for record in generate_records(model_or_run, source, values)]


def generate_records(
    model_or_run: str | os.PathLike[str], prompts: Sequence[Prompt] | Path, values: Mapping[str, object]
) -> Iterator[OutputRecord]:
    """Each row's `src`, `output` and `tgt`, as soon as its batch is done. `values` have their keys' types."""
    request = read_request(model_or_run, values)

    from paddle_trainers.jobs.generate import generated_records

    return generated_records(request, prompts)


def _list_or_file(prompts: object) -> Sequence[Prompt] | Path:
    if isinstance(prompts, os.PathLike):
        return Path(prompts)
    if isinstance(prompts, str):
        if os.path.isfile(os.path.expanduser(prompts)):
            raise UserError(
                f"The prompt {prompts!r} is also the name of a file. Give Path({prompts!r}) for the file's rows, or "
                f"[{prompts!r}] for this text."
            )
        return [prompts]
    if not isinstance(prompts, Sequence) or isinstance(prompts, bytes):
        raise UserError(
            f"prompts must be a text, a conversation, a list of those, or a file's Path, not {type(prompts).__name__}."
        )
    is_conversation = bool(prompts) and all(isinstance(each, Mapping) for each in prompts)
    return [prompts] if is_conversation else prompts
