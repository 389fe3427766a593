"""TRL's SFTTrainer, and `generate` of transformers. Runs in the peer's environment."""

import torch
from protocol import LORA_TARGETS, SPEC, TRAINING, finish, padded, stopwatch, time_decoding
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

torch.set_num_threads(SPEC["threads"])
model = AutoModelForCausalLM.from_pretrained(SPEC["model"], dtype=torch.float32)


def unshifted(row):
    """Our rows hold token t + 1 as the label of t; TRL shifts by itself."""
    trained = [0, *(int(label != -100) for label in row["labels"])]
    return {"input_ids": [*row["input_ids"], max(row["labels"][-1], 0)], "completion_mask": trained}


def train():
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    args = SFTConfig(
        SPEC["output"],
        max_steps=SPEC["steps"],
        per_device_train_batch_size=SPEC["batch"],
        train_sampling_strategy="sequential",
        completion_only_loss=True,
        max_length=None,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        padding_free="padding_free" in SPEC["options"],
        **TRAINING,
    )
    tokenizer, watch = AutoTokenizer.from_pretrained(SPEC["model"]), stopwatch(TrainerCallback)
    tokenizer.pad_token = tokenizer.eos_token
    lora = LoraConfig(r=8, lora_alpha=16, target_modules=LORA_TARGETS, task_type="CAUSAL_LM") if SPEC["lora"] else None
    rows = Dataset.from_list([unshifted(row) for row in SPEC["rows"]])
    trainer = SFTTrainer(
        model, args, train_dataset=rows, processing_class=tokenizer, peft_config=lora, callbacks=[watch]
    )
    if model.is_gradient_checkpointing:
        raise SystemExit("TRL recomputes activations, which is not its fastest setting.")
    for layer in model.model.layers if "compile" in SPEC["options"] else ():
        layer.compile(dynamic=True)  # the layers share one compiled graph, which serves every length
    trainer.train()
    finish(**watch.result())


@torch.inference_mode()
def write(prompts, new_tokens):
    ids, mask = (torch.tensor(padded(rows, 0, left=True)) for rows in (prompts, [[1] * len(x) for x in prompts]))
    eos = model.config.eos_token_id
    rows = model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens, do_sample=False, pad_token_id=eos)
    return rows[:, ids.shape[1] :].tolist()


train() if SPEC["job"] == "train" else time_decoding(write, model.config.eos_token_id)
