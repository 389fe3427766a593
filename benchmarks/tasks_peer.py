"""The side of transformers in tasks.py: its Trainer with fused AdamW, on rows that are already tokenised."""

import torch
import transformers
from workers.protocol import SPEC, TRAINING, finish, padded, stopwatch


class CosineLoss(torch.nn.Module):
    """Mean pooling and the squared error of each pair's cosine, as in sentence-transformers."""

    def __init__(self):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(SPEC["model"], add_pooling_layer=False)

    def forward(self, input_ids, attention_mask, labels):
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        vectors = (states * attention_mask[..., None]).sum(1)
        cosines = torch.cosine_similarity(vectors[::2], vectors[1::2])
        return {"loss": torch.nn.functional.mse_loss(cosines, labels)}


class SequentialTrainer(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def collate(rows):
    input_ids = torch.tensor(padded([ids for row in rows for ids in row["texts"]], 0))
    return {
        "input_ids": input_ids,
        "attention_mask": (input_ids != 0).long(),
        "labels": torch.tensor([row["label"] for row in rows]),
    }


torch.set_num_threads(SPEC["threads"])
if SPEC["job"] == "embedding":
    model = CosineLoss()
else:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SPEC["model"], num_labels=SPEC["labels"])
args = transformers.TrainingArguments(
    SPEC["output"],
    max_steps=SPEC["steps"],
    per_device_train_batch_size=SPEC["batch"],
    optim="adamw_torch_fused",
    use_cpu=True,
    remove_unused_columns=False,
    **TRAINING,
)
watch = stopwatch(transformers.TrainerCallback)
trainer = SequentialTrainer(
    model=model, args=args, data_collator=collate, train_dataset=SPEC["rows"], callbacks=[watch]
)
trainer.train()
finish(**watch.result())
