"""A run with a chat template, used on the device."""

from paddle_trainers import chat, export, generate
from tests import tiny_chat
from tests.runs import contents

KEYS = {"system": "S", "tgt_length": 6, "min_new_tokens": 6, "threads": 1}


def use(run, folder):
    half = chat(run, **KEYS)
    full = chat(run, dtype="float32", **KEYS)
    for session in (half, full):
        session.send("red")
        session.send("old pub")
    assert half.last_answer.cached_tokens > 0
    export(run, folder, dtype="float16")
    return full.messages, generate(run, ["red", full.messages[:-1]], dtype="float32", **KEYS), contents(folder)


def test_chat_generate_and_export_give_what_they_give_on_a_cpu(gpu, job, tmp_path):
    run = gpu.finetune(1, job, model_name_or_path=tiny_chat.write_model(tmp_path / "base"), lora=True, max_steps=1)
    (found,) = gpu.call(1, use, run, tmp_path / "on the device")
    assert found == use(run, tmp_path / "on the cpu")
