"""What a user does with a Llama works with every family, and on the fast path."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from paddle_trainers import UserError, add_adapter, add_head, load_model, train_adapter
from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.data.batching.batches import Collator
from paddle_trainers.framework import paddle
from paddle_trainers.generation.generator import Generator
from paddle_trainers.runners import causal_lm
from paddle_trainers.runners.options import ForwardOptions
from tests import runs, tiny, tiny_tasks
from tests.adapters.support import randomise
from tests.faults import assert_same_run, stop_at
from tests.references import family_cases as cases
from tests.trainers.support import assert_same_gradients, gradients_of

each_case = pytest.mark.parametrize("case", cases.CASES)
DROPOUT = {"gpt2": {"embd_pdrop": 0.1, "attn_pdrop": 0.2, "resid_pdrop": 0.3}, "qwen2": {"attention_dropout": 0.2}}


def loss_and_gradients(model, run, **options):
    model.clear_gradients()
    np.random.seed(0)
    totals, _ = run(model, Collator(0)(cases.ROWS), ForwardOptions(0.01, **options))
    return totals.nll, gradients_of(model)


@each_case
def test_adapters_have_the_same_gradients_on_both_paths_and_when_recomputed(case, tmp_path):
    model = load_model(cases.write_model(tmp_path, case))
    plain_loss, _ = causal_lm.run_fast(model, Collator(0)(cases.ROWS), ForwardOptions())
    train_adapter(randomise(add_adapter(model, "new", "double_seq_bn")), "new")
    stock_loss, stock = loss_and_gradients(model, causal_lm.run_stock)
    fast_loss, fast = loss_and_gradients(model, causal_lm.run_fast, recompute=True)
    assert fast_loss == pytest.approx(stock_loss, rel=1e-5)
    assert fast_loss != pytest.approx(plain_loss.nll, rel=1e-4)
    assert_same_gradients(fast, stock, 5e-4)


@each_case
def test_a_run_resumes_exactly(case, job, tmp_path):
    job |= {"model_name_or_path": cases.write_model(tmp_path / "model", case, **DROPOUT.get(case, {})), "max_steps": 3}
    whole = runs.finetune(job, output_dir=tmp_path / "whole")
    stop_at(2, job)
    assert_same_run(runs.finetune(job), whole)


@pytest.mark.parametrize("case", DROPOUT)
def test_dropout_acts_in_training_alone_and_is_repeated_when_recomputed(case, tmp_path):
    model = load_model(cases.write_model(tmp_path, case, **DROPOUT[case]))
    evaluated, _ = loss_and_gradients(model, causal_lm.run_fast)
    assert evaluated / 104 == pytest.approx(cases.recorded()[case]["loss"], abs=1e-5)
    model.train()
    trained, gradients = loss_and_gradients(model, causal_lm.run_fast)
    assert trained != pytest.approx(evaluated, rel=1e-4)
    assert_same_gradients(loss_and_gradients(model, causal_lm.run_fast, recompute=True)[1], gradients)


@each_case
@pytest.mark.parametrize("task", ["classification", "reranker"])
def test_a_head_trains_alike_on_both_paths(case, task, job, tmp_path, capsys):
    del job["tgt_length"]
    job |= {"model_name_or_path": cases.write_model(tmp_path / "model", case), "task": task, "max_steps": 2}
    job["dataset_name_or_path"] = tiny_tasks.write_data(tmp_path / "data", "group" if task == "reranker" else "pair")
    if task == "reranker":
        job |= {"reranker_head": "yes_no", "yes_no_tokens": ["y", "n"], "pair_template": "{text_a}{text_b}"}
    fast = runs.finetune(job, adam_epsilon=1e-3)
    assert "Running the fast path" in capsys.readouterr().out
    stock = runs.finetune(job, adam_epsilon=1e-3, fast_path=False, output_dir=tmp_path / "stock")
    assert runs.curve(fast, "loss", "grad_norm") == pytest.approx(runs.curve(stock, "loss", "grad_norm"), rel=1e-3)


@pytest.mark.parametrize("case", ["gemma2", "granite", "qwen3"])
def test_a_yes_no_head_gives_the_difference_of_two_logits(case, tmp_path):
    ids = paddle.to_tensor(cases.PROMPTS[:1])
    model = load_model(cases.write_model(tmp_path, case))
    logits = model(ids)[0][0, -1]
    assert add_head(model, "yes_no", tokens=[7, 9])(ids).item() == pytest.approx(float(logits[7] - logits[9]), abs=1e-5)


@pytest.mark.parametrize("case", ["gemma3", "phi4_mini", "gpt2"])
def test_joined_rows_train_as_they_do_apart_on_both_paths(case, job, tmp_path):
    job |= {"model_name_or_path": cases.write_model(tmp_path / "model", case), "max_steps": 1}
    job |= {"per_device_train_batch_size": 11, "gradient_accumulation_steps": 1}
    apart = runs.curve(runs.finetune(job), "loss", "grad_norm")
    for fast in (True, False):
        joined = runs.finetune(job, zero_padding=True, fast_path=fast, recompute=True, output_dir=tmp_path / str(fast))
        assert runs.curve(joined, "loss", "grad_norm") == pytest.approx(apart, rel=1e-4)


@pytest.mark.parametrize("case", ["gemma2", "phi4_mini"])
def test_beams_find_the_same_texts_in_a_batch_and_alone(case, tmp_path):
    model = load_model(cases.write_model(tmp_path, case))

    def search(prompts, fast):
        return Generator(model, GenerationSettings(tgt_length=10, num_beams=3, fast_path=fast), 0).generate(prompts, [])

    assert search(cases.PROMPTS, True) == [search([prompt], False)[0] for prompt in cases.PROMPTS]


def test_our_class_answers_to_paddlenlps_own_calls(tmp_path):
    recorded = cases.recorded()["qwen3"]
    model = load_model(cases.write_model(tmp_path, "qwen3", eos_token_id=None))
    batch = {key: paddle.to_tensor(value) for key, value in Collator(0)(cases.ROWS).items()}
    loss, _ = model(**batch)
    assert float(loss) == pytest.approx(recorded["loss"], abs=1e-5)
    prompt = paddle.to_tensor(cases.PROMPTS[:1])
    ids, _ = model.generate(prompt, max_new_tokens=cases.NEW_TOKENS, decode_strategy="greedy_search", pad_token_id=0)
    assert ids.tolist() == recorded["texts"][:1]


def test_flash_attention_gives_the_stock_paths_loss(tmp_path):
    model = load_model(cases.write_model(tmp_path, "gemma3"), use_flash_attention=True)
    loss, _ = loss_and_gradients(model, causal_lm.run_stock)
    assert loss / 104 == pytest.approx(cases.recorded()["gemma3"]["loss"], abs=1e-5)


@each_case
def test_paddlenlps_class_is_kept_wherever_it_computes_the_model(case, tmp_path):
    model = load_model(cases.write_model(tmp_path, case))
    assert type(model).__module__.startswith("paddlenlp.") == (case in ("llama", "mistral", "qwen2"))


@pytest.mark.parametrize("case", ["qwen2", "qwen3"])
def test_a_config_that_says_tied_never_drops_a_stored_head(case, tmp_path, capsys):
    folder = cases.write_model(tmp_path / "tied", case)
    ids = paddle.to_tensor(cases.PROMPTS[:1])
    tied = load_model(folder)
    weights = runs.weights(folder)
    embedding = weights["model.embed_tokens.weight"]

    def load_with(changes):
        stored = {name: array for name, array in (weights | changes).items() if array is not None}
        save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
        return load_model(folder)

    both = load_with({"lm_head.weight": embedding})
    head_alone = load_with({"lm_head.weight": embedding, "model.embed_tokens.weight": None})
    for model in (both, head_alone):
        assert model.lm_head.weight is model.get_input_embeddings().weight
        np.testing.assert_array_equal(model(ids)[0].numpy(), tied(ids)[0].numpy())
    assert capsys.readouterr().err == ""

    own_head = load_with({"lm_head.weight": 2 * embedding})
    np.testing.assert_allclose(own_head(ids)[0].numpy(), 2 * tied(ids)[0].numpy(), atol=1e-5)
    assert "holds a head that differs from the embedding" in capsys.readouterr().err
    assert own_head.base_digest == tied.base_digest  # so that an adapter from release 0.1.0 still opens


def test_a_mistral_may_name_the_layers_that_slide(tmp_path):
    def loss(**changes):
        model = load_model(cases.write_model(tmp_path, "mistral_with_window", **changes))
        return loss_and_gradients(model, causal_lm.run_fast)[0]

    assert loss(layer_types=["full_attention"] * 2) == loss(sliding_window=None)
    assert loss(layer_types=["sliding_attention"] * 2) == loss() != loss(sliding_window=None)


YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def test_rope_scaling_that_is_added_to_a_config_of_transformers_5_is_applied(tmp_path):
    unscaled = {"rope_type": "default", "rope_theta": 100.0}
    model = load_model(cases.write_model(tmp_path, "qwen2_with_yarn", rope_parameters=unscaled, rope_scaling=YARN))
    loss, _ = loss_and_gradients(model, causal_lm.run_fast)
    count = sum(label != -100 for row in cases.ROWS for label in row["labels"])
    assert loss / count == pytest.approx(cases.recorded()["qwen2_with_yarn"]["loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {"rope_scaling": YARN}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    ],
)
def test_an_override_acts_as_it_would_in_the_config(case, changes, tmp_path):
    def loss(model):
        return loss_and_gradients(model, causal_lm.run_fast)[0]

    plain = cases.write_model(tmp_path / "plain", case)
    edited = cases.write_model(tmp_path / "edited", case, **changes)
    assert loss(load_model(plain, **changes)) == loss(load_model(edited)) != loss(load_model(plain))


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("mistral", {"sliding_window": -1}, "sliding_window must be a positive integer"),
        ("qwen3", {"rope_scaling": {**YARN, "factor": "4"}}, "must be a number above 0, not '4'"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must have an entry for each"),
    ],
)
def test_a_config_that_was_edited_wrongly_is_refused(case, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_model(cases.write_model(tmp_path, case, **changes))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mixtral", "num_local_experts": 8}, "'mixtral' model, a mixture of experts.*dense.*qwen3"),
        ({"model_type": "qwen3_moe", "num_experts": 128}, "'qwen3_moe' model, a mixture of experts"),
        ({"model_type": "ernie4_5_moe", "moe_num_experts": 64}, "a mixture of experts"),
        (
            {"model_type": "gemma3", "vision_config": {}, "text_config": {"model_type": "gemma3_text"}},
            "'gemma3' model, which has a vision tower.*Gemma3ForCausalLM",
        ),
        ({"model_type": "idefics3", "vision_config": {}}, "vision tower.*text-only"),
    ],
)
def test_experts_and_vision_towers_are_refused_before_any_weight_is_read(settings, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**tiny.CONFIG, **settings, "transformers_version": "5.0"}))
    with pytest.raises(UserError, match=message):
        load_model(tmp_path)
