"""`chat`: a conversation with a model or a finished run."""

import os
from collections.abc import Mapping

from paddle_trainers.api.inference import read_request, typed_keys
from paddle_trainers.api.process_state import as_in_a_new_process
from paddle_trainers.config.inference import CHAT_KEYS
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.chat import ChatSession


def chat(model_or_run: str | os.PathLike[str], *, system: str | None = None, **keys: object) -> ChatSession:
    """Loads a model, and returns a conversation with it.

        session = chat("output/mine", system="Be brief.")
        print(session.send("Name a river."))
        for piece in session.stream("How long is it?"):
            print(piece, end="", flush=True)

    Args:
        model_or_run: A name on the Hugging Face Hub, a model's folder, a finished run or a checkpoint. It must be a
            causal language model with a chat template. A run brings its own templates and `tgt_length`. Its beam
            search is turned off, with a notice, since beams cannot be streamed.
        system: The conversation's system turn. If the template has no system role, the text goes before the user's,
            with a notice.
        keys: The flags of `paddle-trainers chat`, such as `tgt_length`, `top_k`, `top_p`, `temperature`, `seed`,
            `chat_template`, `dtype` and `weight_quantize_algo`.

    Raises:
        UserError: For an unknown key, a wrong value, or a model that cannot hold a conversation.
    """
    values = typed_keys("chat", (*CHAT_KEYS, "num_beams"), {"system": system, **keys})
    with as_in_a_new_process():
        return start_chat(model_or_run, values)


def start_chat(model_or_run: str | os.PathLike[str], values: Mapping[str, object]) -> ChatSession:
    """`values` have their keys' types."""
    if values.get("num_beams", 1) != 1:
        raise UserError("chat shows each token as it is chosen, which beams do not. Remove num_beams, or use generate.")
    return ChatSession(read_request(model_or_run, values))
