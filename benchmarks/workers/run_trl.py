"""TRL's SFTTrainer and DPOTrainer, and `generate` of transformers. Runs in the peer's environment."""

import time

import torch
from protocol import LORA_TARGETS, SPEC, TRAINING, finish, padded, stopwatch, time_decoding, time_preferences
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
    speed_up()
    trainer.train()
    finish(**watch.result())


def dpo():
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    class TimedTrainer(DPOTrainer):
        reference_seconds = 0.0  # of a pass that the constructor makes

        def _precompute_ref_logps(self, dataset, name, *args, **kwargs):
            start = time.perf_counter()
            scored = super()._precompute_ref_logps(dataset, name, *args, **kwargs)
            if name == "train":
                self.reference_seconds = time.perf_counter() - start
            return scored

    shared_keys = ("beta", "per_device_train_batch_size", "learning_rate", "warmup_steps", "logging_steps")
    args = DPOConfig(
        SPEC["output"],
        max_steps=SPEC["steps"],
        train_sampling_strategy="sequential",
        use_cpu=True,
        bf16=AUTOCAST,
        gradient_checkpointing=False,
        precompute_ref_log_probs="precompute" in SPEC["options"],
        **{**TRAINING, **{key: SPEC["recipe"][key] for key in shared_keys}},
    )
    tokenizer = AutoTokenizer.from_pretrained(SPEC["model"])
    tokenizer.pad_token = tokenizer.eos_token
    trainer = TimedTrainer(
        model,
        args=args,
        train_dataset=Dataset.from_list(SPEC["rows"]),
        eval_dataset=Dataset.from_list(SPEC["dev"]),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules=LORA_TARGETS, task_type="CAUSAL_LM"),
    )
    speed_up()
    time_preferences(trainer.train, trainer.evaluate, trainer.reference_seconds)


def speed_up():
    if model.is_gradient_checkpointing:
        raise SystemExit("TRL recomputes activations, which is not its fastest setting.")
    if "compile" in SPEC["options"]:
        for layer in model.model.layers:
            layer.compile(dynamic=True)  # the layers share one compiled graph, which serves every length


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
elif SPEC["job"] == "dpo":
    dpo()
else:
    time_decoding(generate, model.config.eos_token_id)
