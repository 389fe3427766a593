"""PaddleNLP's wrappers of a model, such as `LoRAModel` and `PrefixModelForCausalLM`, which users' scripts pass in."""

from functools import partial

from paddle_trainers.framework import nn, paddle

# isort: split
from paddlenlp.peft import LoRAModel, PrefixModelForCausalLM
from paddlenlp.peft.lora import LoRALinear
from paddlenlp.transformers import MistralForCausalLM
from paddlenlp.transformers.model_outputs import ModelOutput

from paddle_trainers.adapters.sites import backbone_of, has_foreign_hook
from paddle_trainers.adapters.stand_in import StandIn
from paddle_trainers.kernels.projection import compute_dtype
from paddle_trainers.models.decoder.model import DecoderForCausalLM

_LORA_VARIANTS = ("pissa", "use_mora", "lora_use_mixer")
# Given no position_ids, these number the tokens on from the prefix. Llama and Qwen2 start at 0 all the same.
_COUNT_THE_PREFIX = (DecoderForCausalLM, MistralForCausalLM)


def is_wrapper(model: nn.Layer) -> bool:
    return isinstance(model, LoRAModel | PrefixModelForCausalLM)


def has_prefix(model: nn.Layer) -> bool:
    return isinstance(model, PrefixModelForCausalLM)


def unwrapped(model: nn.Layer) -> nn.Layer:
    return unwrapped(model.model) if is_wrapper(model) else model


def only_passes_on(model: nn.Layer) -> bool:
    """Whether this is a wrapper whose every call is one of the model inside it."""
    return type(model) is LoRAModel and model.forward == model.model.forward and not has_foreign_hook(model)


def lora_layer_reason(path: str, layer: LoRALinear) -> str | None:
    """Why the kernels cannot run this one of PaddleNLP's layers, if they cannot."""
    for variant in _LORA_VARIANTS:
        if getattr(layer, variant):
            return f"its LoRA sets {variant}"
    if path == "lm_head":
        return "its head has PaddleNLP's LoRA"
    if layer.lora_A.dtype != compute_dtype(layer.weight):
        return "its LoRAConfig has another dtype than the model"
    return None


def is_stacked(model: nn.Layer) -> bool:
    """Whether this is a wrapper with LoRA or adapters of ours inside. No one folder holds both kinds of weights."""
    if not is_wrapper(model):
        return False
    return any(isinstance(layer, StandIn) for layer in model.sublayers()) or hasattr(backbone_of(model), "adapters")


def let_prefix_take_a_cache(model: PrefixModelForCausalLM) -> None:
    """Its own `forward` always starts from the prefix, and so cannot go on with a text."""
    model.forward = partial(_prefix_forward, model)


def _prefix_forward(
    model: PrefixModelForCausalLM,
    input_ids: paddle.Tensor,
    attention_mask: paddle.Tensor | None = None,
    past_key_values: object = None,
    **inputs: paddle.Tensor | bool | None,
) -> ModelOutput | tuple[paddle.Tensor, ...]:
    """With `use_cache`, `attention_mask` and `position_ids` are those of the text alone. The cache has the prefix."""
    length = model.prefix_config.num_prefix_tokens
    positions = inputs.get("position_ids")
    if inputs.get("use_cache") and positions is not None and isinstance(unwrapped(model), _COUNT_THE_PREFIX):
        inputs["position_ids"] = positions + length
    if past_key_values is None:
        return type(model).forward(model, input_ids, attention_mask, **inputs)
    if attention_mask is not None:
        sees_prefix = paddle.ones([*attention_mask.shape[:-1], length], attention_mask.dtype)
        attention_mask = paddle.concat([sees_prefix, attention_mask], axis=-1)
    return model.model(input_ids=input_ids, attention_mask=attention_mask, past_key_values=past_key_values, **inputs)
