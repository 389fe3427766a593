import numpy as np
import pytest

from paddle_trainers import UserError, add_lora, load_model
from paddle_trainers.adapters.lora import lora_layers
from paddle_trainers.framework import paddle
from tests.runs import curve, finetune, results, weights


@pytest.mark.parametrize(
    ("options", "scale"), [({}, 2), ({"alpha": 2}, 0.5), ({"rslora": True}, 2), ({"rslora": True, "alpha": 6}, 3)]
)
def test_a_layer_computes_the_formula(tiny_llama, options, scale):
    layer = add_lora(load_model(tiny_llama), 4, **options).llama.layers[0].mlp.up_proj
    assert not layer.lora_B.numpy().any() and layer.lora_A.numpy().std() == pytest.approx((3 * 48) ** -0.5, rel=0.2)
    layer.lora_B.set_value(paddle.randn([4, 70]))
    x, (weight, a, b) = paddle.randn([5, 48]), (p.numpy() for p in (layer.weight, layer.lora_A, layer.lora_B))
    np.testing.assert_allclose(layer(x).numpy(), x.numpy() @ (weight + scale * a @ b), atol=1e-4)


def test_targets_are_names_or_patterns(tiny_llama):
    assert len(lora_layers(add_lora(load_model(tiny_llama)))) == 14
    chosen = lora_layers(add_lora(load_model(tiny_llama), target_modules=["q_proj", r".*\.1\.mlp\.up.*"]))
    assert [path.removeprefix("llama.layers.") for path in chosen] == [
        "0.self_attn.q_proj",
        "1.self_attn.q_proj",
        "1.mlp.up_proj",
    ]
    with pytest.raises(UserError, match="Did you mean 'q_proj'"):
        add_lora(load_model(tiny_llama), target_modules=["q_prj"])


def test_both_paths_train_alike_and_only_the_lora_weights_are_saved(job, tmp_path):
    settings = {**job, "lora": True, "do_eval": True, "max_steps": 20, "save_steps": 20}
    fast = finetune(settings)
    for name, change in {"stock": {"fast_path": False, "recompute": True}, "recomputed": {"recompute": True}}.items():
        assert curve(finetune(settings, output_dir=tmp_path / name, **change), "loss") == pytest.approx(
            curve(fast, "loss"), abs=1e-4
        )
    assert curve(fast, "loss")[-1] < curve(fast, "loss")[0] - 0.5
    for folder in (fast, fast / "checkpoint-20"):
        assert len(weights(folder)) == 28 and all("lora_" in name for name in weights(folder))
    # The saved adapter on the untouched base gives the run's own score, so the base never changed.
    again = {**job, "do_train": False, "do_eval": True}
    for name, source in {"path": {"lora_path": fast}, "run": {"model_name_or_path": fast}}.items():
        assert results(finetune(again, output_dir=tmp_path / name, **source))["eval_loss"] == results(fast)["eval_loss"]


def test_lora_plus_multiplies_the_rate_of_b(job):
    # Adam's first step moves each weight by the rate.
    trained = weights(finetune(job, lora=True, max_steps=1, lora_plus_scale=4))
    assert max(abs(array).max() for name, array in trained.items() if name.endswith("B")) == pytest.approx(
        4 * 3e-3, rel=1e-3
    )


@pytest.mark.parametrize("fast", [True, False])
def test_dropout_is_seeded_and_changes_training(job, tmp_path, fast):
    settings = {**job, "lora": True, "fast_path": fast, "learning_rate": 0.03}
    plain, first, second = (
        curve(finetune(settings, lora_dropout=p, output_dir=tmp_path / str(i)), "loss")
        for i, p in enumerate([0, 0.5, 0.5])
    )
    assert first == second and first[0] == plain[0] and abs(first[-1] - plain[-1]) > 1e-3
