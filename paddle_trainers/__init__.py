"""Fine-tuning for PaddlePaddle. Names load on first use, so that importing the package does not import Paddle."""

import os
import sys
from importlib import import_module
from typing import Any

from paddle_trainers.moved import MovedModules

__version__ = "0.1.0"

# The public names, by the module that defines them.
_EXPORTS = {
    "errors": ["UserError"],
    "api.chat": ["chat"],
    "api.generate": ["generate"],
    "jobs.chat": ["AnswerDetails", "ChatSession"],
    "api.finetune": ["finetune"],
    "api.run": ["Run"],
    "api.data": ["load_data"],
    "metrics": ["compute_metrics", "compute_metrics_not_do_generation"],
    "api.export": ["export", "ExportResult"],
    "config.quantization": ["Quantization"],
    "models.tokenizer": ["load_tokenizer"],
    "adapters.composition": ["Average", "Fuse", "Parallel", "Stack"],
    "adapters.lora": ["add_lora"],
    "adapters.manage": [
        "add_adapter",
        "add_fusion",
        "delete_adapter",
        "freeze_adapter",
        "set_active_adapters",
        "train_adapter",
        "watch_fusion",
    ],
    "runners.task_model": ["add_head"],
    "checkpoint.adapters.files": ["load_adapter", "save_adapter"],
    "checkpoint.loading": ["load_model"],
    "trainers.arguments": ["FinetuneArguments"],
    "trainers.llama": ["LlamaTrainer"],
    "trainers.seq2seq": ["Seq2SeqTrainer"],
    "trainers.task": ["TaskTrainer"],
    "trainers.preferences": ["DPOTrainer", "KTOTrainer"],
    "trainers.adapter": ["AdapterTrainer", "Seq2SeqAdapterTrainer"],
    "federated.trainer": ["ATCTrainer"],
    "api.score": ["score", "Scores"],
    "api.inspect": ["inspect", "Inspection", "InspectedSplit"],
    "api.inspect_tokens": ["InspectedRow", "TokenSequence"],
    "api.doctor": ["doctor", "Diagnosis"],
    "jobs.precision_check": ["PrecisionCheck"],
    "api.bench": ["bench_ab", "bench_compare", "bench_count", "bench_report", "bench_run"],
    "api.bench_results": ["BenchResult", "GateResult"],
    "api.bench_history": ["bench_history", "bench_record", "HistoryResult", "RecordedResult"],
    "api.bench_bisect": ["bench_bisect", "BisectResult"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_OF)

sys.meta_path.insert(0, MovedModules())
# PaddleNLP and the Parquet reader import pyarrow, whose allocator would reserve 1 GiB of any ulimit that has room.
os.environ.setdefault("MIMALLOC_ARENA_RESERVE", "0")


def __getattr__(name: str) -> Any:  # noqa: ANN401 (each name has a type of its own)
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
