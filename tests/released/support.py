"""Reads the public surface of the installed release, for recording it and for comparing a later release with it."""

import contextlib
import inspect
import io
import json
import re
from pathlib import Path

from paddle_trainers.cli.main import main
from tests import runs, tiny, tiny_seq2seq, tiny_tasks

RELEASE = Path(__file__).with_name("0.1.0")
PACKAGES = ("paddle_trainers", "paddle_trainers.callbacks", "paddle_trainers.metrics")
COMMANDS = (
    *("finetune", "generate", "score", "inspect", "export", "federate", "doctor"),
    *(f"bench {name}" for name in ("run", "ab", "compare", "count", "report")),
)
# In an order that lets the fusion find its two adapters.
CPU_CONFIGS = (
    *("quickstart", "sft_argument", "lora_argument", "seq2seq", "classification", "reranker", "embedding", "span_qa"),
    *("adapter", "adapter_similarity", "adapter_fusion"),
)
_OF_THE_MACHINE = ("logging_dir", "model_name_or_path")


def parameters(function):
    """Each named parameter as [name, kind, default]."""
    return [
        [parameter.name, parameter.kind.name, None if parameter.default is parameter.empty else repr(parameter.default)]
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]


def flags_of(command):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
    return sorted(set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", printed.getvalue(), re.MULTILINE)))


def run_config(name):
    """Runs a released config for one step of a tiny model, in the current folder. Returns what the run recorded."""
    if not Path("llm").exists():
        Path("llm").symlink_to(runs.ROOT / "llm")
        tiny.write_model(Path("causal_lm"), max_position_embeddings=2048)
        tiny_seq2seq.write_model(Path("seq2seq"), "t5")
        tiny_tasks.write_encoder(Path("encoder"), max_position_embeddings=512)
    path = RELEASE / "configs" / f"{name}.json"
    config = json.loads(path.read_text())
    task = config.get("task", "causal_lm")
    small = {"model_name_or_path": task if Path(task).is_dir() else "encoder", "threads": 1}
    small |= {"max_steps": 1, "max_train_samples": 400, "max_eval_samples": 2}
    if name.endswith("_argument"):
        small |= {"dataset_name_or_path": "llm/data/e2e"}
    if task in ("causal_lm", "seq2seq"):
        small |= {"tgt_length": 4}
    assert main(["finetune", str(path), *runs.flags(small)]) == 0
    run = Path(config["output_dir"])
    settings = json.loads((run / "training_args.json").read_text())
    return {
        "settings": {key: value for key, value in settings.items() if key not in _OF_THE_MACHINE},
        "identity": json.loads((run / "manifest.json").read_text())["run"],
        "files": sorted(path.name for path in run.iterdir()),
        "losses": {key: value for key, value in runs.results(run).items() if key.endswith("_loss")},
        "results": sorted(runs.results(run)),
    }
