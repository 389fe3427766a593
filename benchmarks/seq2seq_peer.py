"""The side of transformers in seq2seq.py: its Seq2SeqTrainer and its `generate`, on rows that are already tokenised."""

import torch
import transformers
from workers.protocol import SPEC, TRAINING, finish, padded, stopwatch, time_decoding

torch.set_num_threads(SPEC["threads"])
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(SPEC["model"], dtype=torch.float32)


def sources(rows):
    ids, mask = padded(rows, model.config.pad_token_id), padded([[1] * len(row) for row in rows], 0)
    return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}


def collate(rows):
    labels = torch.tensor(padded([row["labels"] for row in rows], -100))
    return {**sources([row["input_ids"] for row in rows]), "labels": labels}


class InOrder(transformers.Seq2SeqTrainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def train():
    options = {"max_steps": SPEC["steps"], "per_device_train_batch_size": SPEC["batch"], "use_cpu": True}
    options["optim"] = "adafactor" if SPEC["job"] == "adafactor" else "adamw_torch_fused"
    args = transformers.Seq2SeqTrainingArguments(SPEC["output"], **TRAINING, **options)
    watch = stopwatch(transformers.TrainerCallback)
    InOrder(model=model, args=args, data_collator=collate, train_dataset=SPEC["rows"], callbacks=[watch]).train()
    finish(seconds=watch.result()["seconds"])


def write(prompts, new_tokens):
    return model.generate(**sources(prompts), num_beams=SPEC["beams"], max_new_tokens=new_tokens)[:, 1:].tolist()


if SPEC["job"] == "beams":
    time_decoding(write, model.config.eos_token_id)
else:
    train()
