"""A fine-tuning script of the kind that PaddleNLP's Llama example has. All of it is PaddleNLP's but for one import."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import paddle
from paddlenlp.data import DataCollatorForSeq2Seq
from paddlenlp.datasets import MapDataset
from paddlenlp.peft import LoRAConfig, LoRAModel, PrefixConfig, PrefixModelForCausalLM
from paddlenlp.peft.prefix import llama_postprocess_past_key_value
from paddlenlp.trainer import PdArgumentParser, TrainingArguments, get_last_checkpoint
from paddlenlp.transformers import AutoModelForCausalLM, AutoTokenizer
from paddlenlp.utils.log import logger

from paddle_trainers import LlamaTrainer, compute_metrics, compute_metrics_not_do_generation


@dataclass
class ScriptArguments:
    model_name_or_path: str
    dataset_path: str
    tgt_length: int = 6
    padded_length: int = None
    label_smoothing: float = 0.1
    lr_decay_ratio: float = 0.1
    eval_with_do_generation: bool = False
    benchmark: bool = False
    profiler_options: str = None
    lora: bool = False
    lora_rank: int = 4
    prefix_tuning: bool = False
    num_prefix_tokens: int = 3
    prefix_projection: bool = False


def build_model(options):
    model = AutoModelForCausalLM.from_pretrained(options.model_name_or_path, dtype="float32")
    if options.lora:
        config = LoRAConfig(target_modules=[".*_proj"], r=options.lora_rank, lora_alpha=2 * options.lora_rank)
        model = LoRAModel(model, config)
        model.mark_only_lora_as_trainable()
        model.print_trainable_parameters()
    if options.prefix_tuning:
        config = PrefixConfig(
            num_prefix_tokens=options.num_prefix_tokens,
            num_attention_heads=model.config.num_attention_heads,
            num_hidden_layers=model.config.num_hidden_layers,
            hidden_size=model.config.hidden_size,
            prefix_projection=options.prefix_projection,
            prefix_projection_hidden_size=model.config.hidden_size,
        )
        model = PrefixModelForCausalLM(model, config, postprocess_past_key_value=llama_postprocess_past_key_value)
        model.mark_only_prefix_as_trainable()
        model.print_trainable_parameters()
    return model


def to_features(row, tokenizer, for_generation):
    """For generation the input is the prompt alone, and the labels are not shifted."""
    prompt = tokenizer(row["src"])["input_ids"]
    answer = [*tokenizer(row["tgt"], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    labels = [-100] * len(prompt) + answer
    if for_generation:
        return {"input_ids": paddle.to_tensor(prompt), "labels": paddle.to_tensor(labels)}
    return {"input_ids": paddle.to_tensor((prompt + answer)[:-1]), "labels": paddle.to_tensor(labels[1:])}


def read_split(path, tokenizer, for_generation=False):
    rows = MapDataset([json.loads(line) for line in path.read_text().splitlines()])
    return rows.map(partial(to_features, tokenizer=tokenizer, for_generation=for_generation))


def score_texts(eval_preds, tokenizer):
    def texts(rows):
        return tokenizer.batch_decode([row[row != -100] for row in rows], skip_special_tokens=True)

    return compute_metrics(texts(eval_preds.predictions), texts(eval_preds.label_ids))


def main(argv=None):
    options, args = PdArgumentParser((ScriptArguments, TrainingArguments)).parse_args_into_dataclasses(argv)
    args.print_config(options, "Script")
    for name in ("tgt_length", "label_smoothing", "lr_decay_ratio", "benchmark", "profiler_options"):
        setattr(args, name, getattr(options, name))
    paddle.set_device(args.device)
    paddle.seed(args.seed)

    checkpoint = get_last_checkpoint(args.output_dir) if Path(args.output_dir).is_dir() else None
    logger.info(f"The script starts from {checkpoint or 'the first step'}.")
    model = build_model(options)
    tokenizer = AutoTokenizer.from_pretrained(options.model_name_or_path, padding_side="left")
    tokenizer.pad_token = tokenizer.unk_token

    length = options.padded_length
    collator = DataCollatorForSeq2Seq(
        tokenizer,
        padding="max_length" if length else True,
        max_length=length,
        max_label_length=length,
        return_attention_mask=True,
    )
    generates = options.eval_with_do_generation
    trainer = LlamaTrainer(
        model=model,
        args=args,
        train_dataset=read_split(Path(options.dataset_path, "train.json"), tokenizer),
        eval_dataset=read_split(Path(options.dataset_path, "dev.json"), tokenizer, generates),
        tokenizer=tokenizer,
        compute_metrics=partial(score_texts, tokenizer=tokenizer) if generates else compute_metrics_not_do_generation,
        do_generation=generates,
        data_collator=collator,
    )
    result = trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model(merge_tensor_parallel=args.tensor_parallel_degree > 1)
    trainer.log_metrics("train", result.metrics)
    trainer.save_metrics("train", result.metrics)
    trainer.save_state()

    scores = trainer.evaluate()
    trainer.log_metrics("test", scores)
    trainer.save_metrics("eval", scores)
    return trainer


if __name__ == "__main__":
    main()
