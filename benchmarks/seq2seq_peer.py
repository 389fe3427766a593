"""The side of transformers in seq2seq.py: its Seq2SeqTrainer and its `generate`, on rows that are already tokenised."""

import torch
import transformers
from workers.protocol import SPEC, TRAINING, finish, padded, stopwatch, time_decoding

torch.set_num_threads(SPEC["threads"])
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(SPEC["model"], dtype=torch.float32)


def encoder_inputs(rows):
    input_ids = padded(rows, model.config.pad_token_id)
    attention_mask = padded([[1] * len(row) for row in rows], 0)
    return {"input_ids": torch.tensor(input_ids), "attention_mask": torch.tensor(attention_mask)}


def collate(rows):
    labels = torch.tensor(padded([row["labels"] for row in rows], -100))
    return {**encoder_inputs([row["input_ids"] for row in rows]), "labels": labels}


class SequentialTrainer(transformers.Seq2SeqTrainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def train():
    args = transformers.Seq2SeqTrainingArguments(
        SPEC["output"],
        max_steps=SPEC["steps"],
        per_device_train_batch_size=SPEC["batch"],
        use_cpu=True,
        optim="adafactor" if SPEC["job"] == "adafactor" else "adamw_torch_fused",
        **TRAINING,
    )
    watch = stopwatch(transformers.TrainerCallback)
    trainer = SequentialTrainer(
        model=model, args=args, data_collator=collate, train_dataset=SPEC["rows"], callbacks=[watch]
    )
    trainer.train()
    finish(seconds=watch.result()["seconds"])


def generate(prompts, new_tokens):
    output_ids = model.generate(**encoder_inputs(prompts), num_beams=SPEC["beams"], max_new_tokens=new_tokens)
    return output_ids[:, 1:].tolist()  # without the decoder's start token


if SPEC["job"] == "beams":
    time_decoding(generate, model.config.eos_token_id)
else:
    train()
