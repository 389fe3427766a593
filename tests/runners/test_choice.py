from paddle_trainers import add_head, add_lora, load_model
from paddle_trainers.adapters.lora_layers import LoraLinear
from paddle_trainers.framework import paddle
from paddle_trainers.runners.choice import choose_path
from tests import tiny


def test_the_setting_comes_first_and_then_the_callers_reason(tiny_llama):
    model = load_model(tiny_llama)
    assert choose_path(model).fast
    assert choose_path(model, stock_reason="the loss is a custom one").stock_reason == "the loss is a custom one"
    assert choose_path(model, fast_path=False, stock_reason="another").stock_reason == "fast_path is false"


def test_a_model_without_a_config_takes_the_stock_path():
    assert choose_path(paddle.nn.Linear(1, 1)).stock_reason == "the model is a Linear, which no family describes"


def test_a_head_does_not_bring_a_stock_backbone_onto_the_fast_path(tmp_path):
    model = add_head(load_model(tiny.write_model(tmp_path, alibi=True)), "regression")
    assert choose_path(model).stock_reason == "the model's config sets alibi"


def test_a_subclass_with_its_own_forward_takes_the_stock_path(tiny_llama):
    model = load_model(tiny_llama)

    class Louder(type(model)):
        def forward(self, input_ids):
            return 2 * super().forward(input_ids)[0]

    assert choose_path(Louder(model.config)).stock_reason == "Louder has its own forward"


def test_lora_is_fast_and_a_subclass_of_its_layer_is_not(tiny_llama):
    class OwnLora(LoraLinear):
        pass

    model = add_lora(load_model(tiny_llama))
    assert choose_path(model).fast
    model.llama.layers[0].mlp.up_proj.__class__ = OwnLora
    assert choose_path(model).stock_reason == "its layer llama.layers.0.mlp.up_proj is a OwnLora"
