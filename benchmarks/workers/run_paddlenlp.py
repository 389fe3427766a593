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


class SequentialTrainer(Trainer):
    def _get_train_sampler(self):
        return paddle.io.BatchSampler(self.train_dataset, batch_size=SPEC["batch"])


def collate(rows):
    input_ids = [row["input_ids"] for row in rows]
    batch = {
        "input_ids": padded(input_ids, 0),
        "labels": padded([row["labels"] for row in rows], -100),
        "attention_mask": padded([[1] * len(ids) for ids in input_ids], 0),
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
    trainer = SequentialTrainer(model, args=args, train_dataset=SPEC["rows"], data_collator=collate, callbacks=[watch])
    trainer.train()
    finish(**watch.result())


def generate(prompts, new_tokens):
    input_ids = paddle.to_tensor(padded(prompts, 0, left=True))
    attention_mask = paddle.to_tensor(padded([[1] * len(prompt) for prompt in prompts], 0, left=True))
    eos_id = model.config.eos_token_id
    outputs = model.generate(
        input_ids,
        attention_mask=attention_mask,
        position_ids=(attention_mask.cumsum(1) - 1).clip(0),
        max_new_tokens=new_tokens,
        decode_strategy="greedy_search",
        eos_token_id=eos_id,
        pad_token_id=eos_id,
    )
    return outputs[0].tolist()


if SPEC["job"] == "train":
    train(model)
else:
    time_decoding(generate, model.config.eos_token_id)
