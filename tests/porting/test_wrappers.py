"""PaddleNLP's LoRAModel and PrefixModelForCausalLM, beyond the settings of its example."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from paddle_trainers import AdapterTrainer, LlamaTrainer, UserError, add_adapter, add_lora, load_model, train_adapter
from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.framework import paddle
from paddle_trainers.generation.generator import Generator
from paddle_trainers.runners import causal_lm, seq2seq
from paddle_trainers.runners.choice import choose_path
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.trainers import ported, split
from tests import tiny, tiny_seq2seq
from tests.porting.record_format_1 import SAMPLES, prefix_trainer
from tests.porting.support import greedy, logits, with_lora, with_prefix
from tests.trainers.support import assert_same_gradients, collate, gradients_of, make_trainer

# isort: split
from paddlenlp.peft import VeRAConfig, VeRAModel
from paddlenlp.peft.prefix import llama_postprocess_past_key_value
from paddlenlp.transformers import AutoModelForCausalLM

ROWS = tiny.token_rows([3, 9, 5])
QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "tie_word_embeddings": False}
OUR_CLASS = {"hidden_act": "gelu"}  # which PaddleNLP's Llama does not compute


def own_forward(model):
    """The loss and the gradients that the wrapper gives by itself."""
    model.clear_gradients(set_to_zero=False)
    loss = model(**collate(ROWS))[0]
    loss.backward()
    gradients = gradients_of(model)
    model.clear_gradients(set_to_zero=False)
    return float(loss), gradients


def first_step(model, folder, **arguments):
    trainer, recorder = make_trainer(model, folder, ROWS, max_steps=1, **arguments)
    trainer.train()
    return recorder.column("loss")[0], recorder.gradients[0]


@pytest.mark.parametrize(
    ("changes", "lora"),
    [
        ({}, {}),
        ({}, {"rslora": True, "use_quick_lora": True, "trainable_modules": [r".*norm\.weight"]}),
        (QWEN2, {"trainable_bias": "all", "target_modules": ".*[qv]_proj"}),
        (OUR_CLASS, {}),
    ],
)
def test_the_fast_path_gives_the_lora_models_own_loss_and_gradients(changes, lora, tmp_path, capsys):
    model = with_lora(load_model(tiny.write_model(tmp_path / "base", **changes)), **lora)
    wanted_loss, wanted_gradients = own_forward(model)
    loss, gradients = first_step(model, tmp_path / "run")
    assert "Running the fast path" in capsys.readouterr().out
    assert loss == pytest.approx(wanted_loss, rel=1e-5)
    assert_same_gradients(gradients, wanted_gradients)


def fast_loss(model):
    assert choose_path(model).fast
    with paddle.no_grad():
        totals, _ = causal_lm.run_fast(model, collate(ROWS), ForwardOptions())
    return float(totals.nll) / sum(label != -100 for row in ROWS for label in row["labels"])


def test_lora_dropout_has_paddlenlps_distribution_in_training_and_is_off_in_evaluation(tiny_llama):
    model = with_lora(load_model(tiny_llama), lora_dropout=0.5)
    batch = collate(ROWS)
    np.random.seed(0)
    model.train()
    fast = [fast_loss(model) for _ in range(100)]
    with paddle.no_grad():
        own = [float(model(**batch)[0]) for _ in range(100)]
    assert np.mean(fast) == pytest.approx(np.mean(own), abs=0.5 * np.std(own))
    assert np.std(fast) == pytest.approx(np.std(own), rel=0.3)
    model.eval()
    assert fast_loss(model) == pytest.approx(float(model(**batch)[0]), rel=1e-5)


@pytest.mark.parametrize("switch", ["merge", "disable_lora"])
def test_the_fast_path_adds_no_term_that_is_merged_or_disabled(switch, tiny_llama):
    model = with_lora(load_model(tiny_llama))
    getattr(model, switch)()
    assert fast_loss(model) == pytest.approx(float(model(**collate(ROWS))[0]), rel=1e-5)


@pytest.mark.parametrize("variant", ["pissa", "use_mora", "lora_use_mixer"])
def test_a_variant_of_lora_takes_the_stock_path(variant, tiny_llama):
    assert choose_path(with_lora(load_model(tiny_llama), **{variant: True})).stock_reason == f"its LoRA sets {variant}"


def test_a_hook_on_the_wrapper_takes_the_stock_path(tiny_llama):
    model = with_lora(load_model(tiny_llama))
    model.register_forward_post_hook(lambda layer, inputs, outputs: outputs)
    assert not choose_path(model).fast


def test_an_encoder_decoder_is_fast_unless_its_head_has_lora(tmp_path):
    folder = tiny_seq2seq.write_model(tmp_path, "flan")
    model = with_lora(load_model(folder), target_modules=[r".*\.(q|v|wo)"])
    model.eval()
    batch = {"input_ids": np.array([[5, 9, 7, 1]]), "labels": np.array([[8, 6, 1]])}
    batch |= {"attention_mask": np.ones((1, 4), "int64"), "decoder_input_ids": np.array([[0, 8, 6]])}
    assert choose_path(model).fast
    totals, _ = seq2seq.run_fast(model, batch, ForwardOptions())
    own = model(**{name: paddle.to_tensor(array) for name, array in batch.items()})[0]
    assert float(totals.nll) / 3 == pytest.approx(float(own), rel=1e-5)
    with_head = with_lora(load_model(folder), target_modules=["lm_head"])
    assert choose_path(with_head).stock_reason == "its head has PaddleNLP's LoRA"


@pytest.mark.parametrize("wrap", [with_lora, with_prefix])
def test_a_new_wrapper_trains_the_model_inside_in_training_mode(wrap, tiny_llama, tmp_path):
    model = wrap(load_model(tiny_llama))
    first_step(model, tmp_path)
    assert model.model.llama.layers[0].self_attn.training


@pytest.mark.parametrize("changes", [{}, OUR_CLASS])
def test_a_prefix_has_the_same_gradient_with_recompute(changes, tmp_path):
    model = with_prefix(load_model(tiny.write_model(tmp_path / "base", num_hidden_layers=3, **changes)))
    wanted_loss, wanted_gradients = own_forward(model)
    loss, gradients = first_step(model, tmp_path / "run", recompute=True)
    assert loss == pytest.approx(wanted_loss, rel=1e-5)
    assert_same_gradients(gradients, wanted_gradients)


def saved(model, folder):
    trainer, _ = make_trainer(model, folder)
    trainer.save_model()
    return folder


@pytest.mark.parametrize("changes", [{}, QWEN2, MISTRAL, OUR_CLASS])
def test_a_prefix_generates_at_the_positions_that_it_was_trained_at(changes, tmp_path):
    base = tiny.write_model(tmp_path / "base", **changes)
    run = saved(with_prefix(load_model(base)), tmp_path / "run")
    prompts = [[5, 9, 21, 7], [30]]
    generator = Generator(load_model(run, frozen=True), GenerationSettings(tgt_length=8), seed=0)
    untouched = with_prefix(load_model(base))
    assert generator.generate(prompts, [0]) == [greedy(untouched, prompt, 8, 0) for prompt in prompts]
    for prompt in (prompts[0], [*prompts[0], 11, 3]):  # as the turns of a chat
        assert list(generator.stream(prompt, [0])) == greedy(untouched, prompt, 8, 0)


@pytest.mark.parametrize("wrap", [with_lora, with_prefix, add_lora])
def test_a_model_from_paddlenlps_loader_is_found_again(wrap, tiny_llama, tmp_path):
    base = saved(load_model(tiny_llama), tmp_path / "base")
    model = wrap(AutoModelForCausalLM.from_pretrained(str(base)))
    np.testing.assert_allclose(logits(load_model(saved(model, tmp_path / "run"))), logits(model), atol=1e-5)
    with pytest.raises(UserError, match="would replace the adapter's base model"):
        saved(model, base)


@pytest.mark.parametrize("wrap", [with_lora, with_prefix])
def test_a_base_that_the_script_changed_is_not_taken_for_its_folders(wrap, tiny_llama, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(str(saved(load_model(tiny_llama), tmp_path / "base")))
    model.llama.norm.weight.set_value(model.llama.norm.weight * 2)
    with pytest.raises(UserError, match="trained on other weights"):
        load_model(saved(wrap(model), tmp_path / "run"))


def test_a_base_of_unknown_origin_is_mentioned_unless_the_config_names_it(tiny_llama, tmp_path, capsys):
    def built_by_hand():
        loaded = load_model(tiny_llama)
        model = type(loaded)(loaded.config)
        model.set_state_dict(loaded.state_dict())
        return model

    named = with_lora(built_by_hand(), base_model_name_or_path=str(tiny_llama))
    np.testing.assert_allclose(logits(load_model(saved(named, tmp_path / "named"))), logits(named), atol=1e-5)
    assert "notice" not in capsys.readouterr().err
    for file, model in {
        "lora": with_lora(built_by_hand()),
        "prefix": with_prefix(with_lora(load_model(tiny_llama)).model),
    }.items():
        run = saved(model, tmp_path / file)
        assert f"set base_model_name_or_path in its {file}_config.json" in capsys.readouterr().err
        with pytest.raises(UserError, match="names no base model"):
            load_model(run)


def test_a_prefix_with_the_users_own_layout_is_left_to_paddlenlp(tiny_llama, tmp_path):
    model = with_prefix(load_model(tiny_llama), lambda states: llama_postprocess_past_key_value(2 * states))
    with pytest.raises(UserError, match="your own function"):
        load_model(saved(model, tmp_path))


def test_a_run_with_another_alpha_does_not_resume(tiny_llama, tmp_path):
    first_step(with_lora(load_model(tiny_llama)), tmp_path, save_strategy="steps", save_steps=1)
    trainer, _ = make_trainer(with_lora(load_model(tiny_llama), lora_alpha=8), tmp_path, ROWS, max_steps=2)
    with pytest.raises(UserError, match=r"lora_scale was 1\.5 and is now 2\.0"):
        trainer.train(resume_from_checkpoint=True)


@pytest.mark.parametrize(("wrap", "kind"), [(with_lora, "lora"), (with_lora, "adapter"), (with_prefix, "lora")])
def test_our_weights_train_and_resume_in_a_wrapper_and_do_not_load_without_it(tiny_llama, tmp_path, capsys, wrap, kind):
    def train(name, resume=None):
        model = wrap(load_model(tiny_llama), **{"target_modules": [".*v_proj"]} if wrap is with_lora else {})
        if kind == "lora":
            add_lora(model, 4, target_modules="q_proj")
        else:
            train_adapter(add_adapter(model, "a"), "a")
        cls = LlamaTrainer if kind == "lora" else AdapterTrainer
        trainer, _ = make_trainer(
            model, tmp_path / name, ROWS, cls=cls, max_steps=2, save_strategy="steps", save_steps=1
        )
        before = logits(model)
        trainer.train(resume)
        assert np.abs(logits(model) - before).max() > 1e-4
        return logits(model)

    np.testing.assert_allclose(train("whole"), train("resumed", tmp_path / "whole/checkpoint-1"), atol=1e-5)
    assert "cannot rebuild it" in capsys.readouterr().err
    with pytest.raises(UserError, match="names no base model"):
        load_model(tmp_path / "whole/checkpoint-2")


def test_a_prefix_on_a_split_model_is_told_how_to_keep_its_result(tiny_llama, tmp_path, capsys):
    model = with_prefix(load_model(tiny_llama))
    trainer, _ = make_trainer(load_model(tiny_llama), tmp_path)
    trainer.args.tensor_parallel_degree = 2
    ported.prepare_wrapper(model, trainer.args, trainer.settings)
    split.prepare_model(model, trainer.args, trainer.settings)
    assert "Set paddlenlp_checkpoints, or keep" in capsys.readouterr().err


def test_what_a_wrapper_cannot_do_is_named(tiny_llama, tmp_path, capsys):
    with pytest.raises(UserError, match="takes no adapter"):
        add_adapter(with_prefix(load_model(tiny_llama)), "a")
    with pytest.raises(UserError, match="neftune"):
        make_trainer(with_prefix(load_model(tiny_llama)), tmp_path, own={"neftune": True})
    make_trainer(VeRAModel(load_model(tiny_llama), VeRAConfig(target_modules=[".*q_proj"], r=2)), tmp_path)
    assert "save_pretrained" in capsys.readouterr().err


def test_stored_prefixes_load_and_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "copy"))
    trainer = prefix_trainer("run")
    trainer.train(resume_from_checkpoint="whole_model")
    for name, model in {"whole_model": trainer.model, "prefix": load_model("prefix")}.items():
        recorded = json.loads(Path(f"{name}_logits.json").read_text())
        np.testing.assert_allclose(logits(model)[-1, :16], recorded, atol=1e-4)
