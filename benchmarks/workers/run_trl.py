"""TRL's SFTTrainer, and `generate` of transformers. Runs in the peer's environment."""

import torch
from protocol import LORA_TARGETS, SPEC, TRAINING, finish, padded, stopwatch, time_decoding
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

torch.set_num_threads(SPEC["threads"])
AUTOCAST = "autocast" in SPEC["options"]
DTYPE = torch.bfloat16 if "bf16_weights" in SPEC["options"] else torch.float32
model = AutoModelForCausalLM.from_pretrained(SPEC["model"], dtype=DTYPE)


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
        bf16=AUTOCAST,
        gradient_checkpointing=False,
        padding_free="padding_free" in SPEC["options"],
        **TRAINING,
    )
    tokenizer = AutoTokenizer.from_pretrained(SPEC["model"])
    tokenizer.pad_token = tokenizer.eos_token
    lora_config = None
    if SPEC["lora"]:
        lora_config = LoraConfig(r=8, lora_alpha=16, target_modules=LORA_TARGETS, task_type="CAUSAL_LM")
    dataset = Dataset.from_list([unshifted(row) for row in SPEC["rows"]])
    watch = stopwatch(TrainerCallback)
    trainer = SFTTrainer(
        model, args, train_dataset=dataset, processing_class=tokenizer, peft_config=lora_config, callbacks=[watch]
    )
    if model.is_gradient_checkpointing:
        raise SystemExit("TRL recomputes activations, which is not its fastest setting.")
    if "compile" in SPEC["options"]:
        for layer in model.model.layers:
            layer.compile(dynamic=True)  # the layers share one compiled graph, which serves every length
    trainer.train()
    finish(**watch.result())


@torch.inference_mode()
@torch.autocast("cpu", torch.bfloat16, enabled=AUTOCAST)
def generate(prompts, new_tokens):
    input_ids = torch.tensor(padded(prompts, 0, left=True))
    attention_mask = torch.tensor(padded([[1] * len(prompt) for prompt in prompts], 0, left=True))
    output_ids = model.generate(
        input_ids,
        attention_mask=attention_mask,
        max_new_tokens=new_tokens,
        do_sample=False,
        pad_token_id=model.config.eos_token_id,
    )
    return output_ids[:, input_ids.shape[1] :].tolist()


if SPEC["job"] == "train":
    train()
else:
    time_decoding(generate, model.config.eos_token_id)
