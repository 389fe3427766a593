"""Models in PaddleNLP's wrappers."""

import numpy as np

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.peft import LoRAConfig, LoRAModel, PrefixConfig, PrefixModelForCausalLM
from paddlenlp.peft.prefix import llama_postprocess_past_key_value, mistral_postprocess_past_key_value

IDS = [[5, 9, 21, 7, 30, 12, 4]]


def with_lora(model, **settings):
    """With B matrices that are not zero, so that every weight has a gradient."""
    paddle.seed(0)
    model = LoRAModel(model, LoRAConfig(**{"target_modules": [".*_proj"], "r": 4, "lora_alpha": 6, **settings}))
    for name, weight in model.named_parameters():
        if name.endswith("lora_B"):
            weight.set_value(np.random.RandomState(len(name)).normal(0, 0.2, weight.shape).astype("float32"))
    return model


def with_prefix(model, layout=None, **settings):
    paddle.seed(0)
    config = model.config
    prefix = PrefixConfig(
        num_prefix_tokens=3,
        num_attention_heads=config.num_attention_heads,
        multi_query_group_num=config.num_key_value_heads,
        num_hidden_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        **settings,
    )
    usual = mistral_postprocess_past_key_value if config.model_type == "mistral" else llama_postprocess_past_key_value
    model = PrefixModelForCausalLM(model, prefix, layout or usual)
    table = model.prefix_encoder[0].weight
    table.set_value(np.random.RandomState(0).normal(0, 2, table.shape).astype("float32"))
    return model


def logits(model, ids=IDS):
    model.eval()
    ids = paddle.to_tensor(ids)
    return model(input_ids=ids, attention_mask=paddle.ones_like(ids), return_dict=True).logits.numpy()[0]


def greedy(model, prompt, length, stop_id):
    """With no cache and no padding."""
    ids = list(prompt)
    while len(ids) < len(prompt) + length and ids[len(prompt) :][-1:] != [stop_id]:
        ids.append(int(logits(model, [ids])[-1].argmax()))
    return ids[len(prompt) :]
