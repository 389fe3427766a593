"""The fast path against the stock one."""

import numpy as np
import pytest

from paddle_trainers import add_lora, load_model
from paddle_trainers.data.batching.batches import Collator
from paddle_trainers.framework import paddle
from paddle_trainers.runners import causal_lm
from paddle_trainers.runners.choice import choose_path
from paddle_trainers.runners.options import ForwardOptions
from tests import tiny
from tests.references.model_cases import TINY
from tests.runs import curve, finetune, json_lines, scores
from tests.trainers.support import assert_same_gradients, gradients_of

BATCH = Collator(0)(tiny.token_rows([2, 60, 7, 1, 15]))


def with_random_lora(model, **options):
    add_lora(model, 3, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_B"):
            parameter.set_value(np.random.RandomState(len(name)).normal(0, 0.1, parameter.shape).astype("float32"))
    return model


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("case", ["tied", "untied", "llama3_5", "linear_4"])
def test_sums_and_gradients_agree_in_groups_and_chunks(tmp_path, monkeypatch, case, lora, recompute):
    monkeypatch.setattr("paddle_trainers.runners.options.CPU_GROUP_TOKENS", 40)
    monkeypatch.setattr("paddle_trainers.runners.token_loss.CPU_LOGITS", 258 * 16)
    folder = tiny.write_model(tmp_path, **TINY[case])
    found = []
    for run in (causal_lm.run_fast, causal_lm.run_stock):
        model = with_random_lora(load_model(folder)) if lora else load_model(folder)
        totals, _ = run(model, BATCH, ForwardOptions(0.1, smoothing=0.1, recompute=recompute))
        found.append((totals, gradients_of(model)))
    (fast, fast_gradients), (stock, stock_gradients) = found
    assert [fast.objective, fast.nll, fast.correct, fast.flops] == pytest.approx(
        [stock.objective, stock.nll, stock.correct, stock.flops]
    )
    assert (fast.padded_tokens, stock.padded_tokens) == (0, (BATCH["attention_mask"] == 0).sum())
    assert_same_gradients(fast_gradients, stock_gradients)
    assert all("lora_" in name for name in fast_gradients) == lora


def peak_bytes(model, options):
    stats = paddle.base.core
    causal_lm.run_fast(model, BATCH, options)  # which makes the gradients' buffers
    stats.host_memory_stat_reset_peak_value("Allocated", 0)
    before = stats.host_memory_stat_current_value("Allocated", 0)
    causal_lm.run_fast(model, Collator(0)(tiny.token_rows([400])), options)
    return stats.host_memory_stat_peak_value("Allocated", 0) - before


def test_recompute_and_frozen_weights_keep_fewer_activations(tmp_path):
    folder = tiny.write_model(tmp_path, num_hidden_layers=12)
    everything = peak_bytes(load_model(folder), ForwardOptions(1.0))
    assert peak_bytes(load_model(folder), ForwardOptions(1.0, recompute=True)) < 0.4 * everything
    assert (
        peak_bytes(add_lora(load_model(folder), 1, target_modules=["q_proj"]), ForwardOptions(1.0)) < 0.85 * everything
    )


def test_recompute_repeats_the_dropout_mask(tiny_llama):
    found = []
    for recompute in (False, True):
        model = with_random_lora(load_model(tiny_llama), dropout=0.5)
        model.train()
        np.random.seed(0)
        causal_lm.run_fast(model, BATCH, ForwardOptions(1.0, recompute=recompute))
        found.append(gradients_of(model))
    assert_same_gradients(*found)


@pytest.mark.parametrize("run", [causal_lm.run_fast, causal_lm.run_stock])
def test_joined_rows_cannot_see_each_other(tiny_llama, run):
    def second_rows_loss(first):
        item = {"input_ids": [*first, 9, 8, 7], "labels": [-100] * 4 + [8, 7, 6], "position_ids": [0, 1, 2, 3, 0, 1, 2]}
        return run(
            model, Collator(0)([{**item, "attn_mask_startend_row_indices": [4] * 4 + [7] * 3}]), ForwardOptions()
        )[0].nll

    model = load_model(tiny_llama)
    alone = run(model, Collator(0)([{"input_ids": [9, 8, 7], "labels": [8, 7, 6]}]), ForwardOptions())[0].nll
    assert second_rows_loss([20, 21, 22, 23]) == second_rows_loss([99, 3, 50, 4]) == pytest.approx(alone, abs=1e-5)


def test_a_changed_model_is_not_taken_for_a_plain_llama(tiny_llama):
    model = load_model(tiny_llama)
    assert choose_path(model).fast
    hook = model.llama.layers[1].mlp.register_forward_post_hook(lambda layer, inputs, output: output * 2)
    assert "llama.layers.1.mlp has a hook" in choose_path(model).stock_reason
    hook.remove()
    model.llama.layers[0].mlp.up_proj = paddle.nn.Sequential(model.llama.layers[0].mlp.up_proj)
    assert "is a Sequential" in choose_path(model).stock_reason


@pytest.mark.parametrize("case", ["qwen2", "mistral"])
def test_the_stock_path_of_other_families_does_not_depend_on_the_batch(job, tmp_path, capsys, case):
    settings = {**job, "model_name_or_path": tiny.write_model(tmp_path / "model", **TINY[case])}
    settings |= {"do_eval": True, "eval_with_do_generation": True, "fast_path": False}
    first = finetune(settings, per_device_eval_batch_size=1)
    second = finetune(
        settings, output_dir=tmp_path / "second", per_device_train_batch_size=4, gradient_accumulation_steps=1
    )
    assert "fast_path is false" in capsys.readouterr().out
    assert curve(first, "loss") == pytest.approx(curve(second, "loss"), abs=1e-4)
    assert scores(first) == pytest.approx(scores(second), rel=1e-4)
    assert json_lines(first / "generated_output.json") == json_lines(second / "generated_output.json")


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_float32_on_both_paths(job, tmp_path, precision):
    settings = {**job, "model_name_or_path": tiny.write_model(tmp_path / "model", hidden_size=128), "scale_loss": 128}
    expected = curve(finetune(settings), "loss")
    for fast in (True, False):
        run = finetune(
            {**settings, precision: True}, fp16_opt_level="O2", fast_path=fast, output_dir=tmp_path / str(fast)
        )
        assert curve(run, "loss") == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(("lora", "expected"), [(False, [720]), (True, [360, 360])])
def test_a_wide_model_runs_fewer_tokens_at_once_if_it_is_frozen(lora, expected, tmp_path, monkeypatch):
    model = load_model(tiny.write_model(tmp_path, hidden_size=1024, num_hidden_layers=1))
    sizes = []
    run_group = causal_lm._run_group

    def counting(model, rows, options):
        sizes.append(int(rows.lengths.sum()))
        return run_group(model, rows, options)

    monkeypatch.setattr(causal_lm, "_run_group", counting)
    ids = np.full((12, 60), 5)
    causal_lm.run_fast(add_lora(model) if lora else model, {"input_ids": ids, "labels": ids}, ForwardOptions(1.0))
    assert sizes == expected
