import subprocess
import sys

from paddle_trainers import add_head, add_lora, load_model
from paddle_trainers.checkpoint.contents import save_weights


def test_a_lora_run_gives_its_base_models_config_and_tokenizer_without_paddle(tiny_llama, tmp_path):
    save_weights(add_lora(add_head(load_model(tiny_llama), "regression")), tmp_path, 0)
    code = """
import sys
from pathlib import Path
from paddle_trainers.checkpoint.model_folders import base_model_of, config_of, tokenizer_folder

run, base = sys.argv[1:]
assert base_model_of(Path(run)) == base and base_model_of(Path(base)) is None
assert tokenizer_folder(run) == Path(base)
settings = config_of(run)
assert settings["model_type"] == "llama" and settings["task_head"]["heads"]["default"]["kind"] == "regression"
assert "paddle" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, tmp_path, tiny_llama.resolve()], check=True)
