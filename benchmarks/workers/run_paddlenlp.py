"""Stock PaddleNLP. It gets our threads and our settings of MKL and malloc, without which it is slower still."""

from protocol import LORA_TARGETS, SPEC, TRAINING, finish, padded, stopwatch, time_decoding

from paddle_trainers import load_model
from paddle_trainers.framework import paddle
from paddle_trainers.parallel import process

# isort: split
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments

process.use_threads(SPEC["threads"])
model = load_model(SPEC["model"])  # a plain LlamaForCausalLM


class InOrder(Trainer):
    def _get_train_sampler(self):
        return paddle.io.BatchSampler(self.train_dataset, batch_size=SPEC["batch"])


def collate(rows):
    ids, labels = ([row[key] for row in rows] for key in ("input_ids", "labels"))
    batch = {
        "input_ids": padded(ids, 0),
        "labels": padded(labels, -100),
        "attention_mask": padded([[1] * len(x) for x in ids], 0),
    }
    return {key: paddle.to_tensor(value) for key, value in batch.items()}


def train(model):
    if SPEC["lora"]:
        targets = [f".*{name}.*" for name in LORA_TARGETS]
        model = LoRAModel(model, LoRAConfig(target_modules=targets, r=8, lora_alpha=16, dtype="float32"))
        model.mark_only_lora_as_trainable()
    args = TrainingArguments(
        SPEC["output"], max_steps=SPEC["steps"], per_device_train_batch_size=SPEC["batch"], **TRAINING
    )
    watch = stopwatch(TrainerCallback)
    InOrder(model, args=args, train_dataset=SPEC["rows"], data_collator=collate, callbacks=[watch]).train()
    finish(**watch.result())


def write(prompts, new_tokens):
    ids, mask = (paddle.to_tensor(padded(rows, 0, left=True)) for rows in (prompts, [[1] * len(x) for x in prompts]))
    eos, inputs = model.config.eos_token_id, {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clip(0)}
    options = {"decode_strategy": "greedy_search", "eos_token_id": eos, "pad_token_id": eos}
    return model.generate(ids, **inputs, max_new_tokens=new_tokens, **options)[0].tolist()


train(model) if SPEC["job"] == "train" else time_decoding(write, model.config.eos_token_id)
