"""A tiny model of each family in llama.cpp. No norm or bias has its default, so a wrong order or scale shows."""

import re

import numpy as np
import pytest
from gguf import GGUFReader

from paddle_trainers import UserError, export, load_model
from paddle_trainers.checkpoint.export.llama_cpp.architecture import gguf_model_types
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.models.families import model_types
from paddle_trainers.models.family import ModelKind
from tests import tiny, tiny_seq2seq
from tests.checkpoint.export import llama_cpp
from tests.checkpoint.export.support import gguf_keys, logits, lora_run
from tests.references import family_cases, task_cases

RECORDED = family_cases.recorded()
TEXT = "The old mill by the river is now a pub, and it serves soup"
PRINTABLE = np.arange(2, 96)  # the tokens of ! to ~. llama-server refuses to send random bytes
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 100.0}
NO_WINDOWS = {"use_sliding_window": False, "sliding_window": None, "layer_types": None}
GEMMA3 = {"query_pre_attn_scalar": 12, "num_hidden_layers": 6, "layer_types": None, "sliding_window_pattern": 6}
SMOLLM3 = {**NO_WINDOWS, "num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]}
LONGROPE = {**RECORDED["phi4_mini"]["config"]["rope_parameters"], "original_max_position_embeddings": 256}
PHI4 = {"max_position_embeddings": 1024, "original_max_position_embeddings": 256, "rope_parameters": LONGROPE}
# A recorded case, and the changes with which llama.cpp computes it.
CASES = {
    "llama": ("llama", {}),
    "llama with biases and yarn": ("llama_with_biases", {"hidden_act": "silu", "rope_parameters": YARN}),
    "llama with linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3, "rope_theta": 50}}),
    "llama 3": ("llama3_with_head_dim", {}),
    "mistral": ("mistral", {}),
    "mistral with head_dim and yarn": ("mistral_with_window", {"sliding_window": None, "rope_parameters": YARN}),
    "qwen2": ("qwen2", {}),
    "qwen2 with yarn": ("qwen2_with_yarn", NO_WINDOWS),
    "qwen3 with yarn": ("qwen3", {**NO_WINDOWS, "rope_parameters": YARN}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 12}),
    "gemma2 as deep as its largest": (
        "gemma2",
        {"query_pre_attn_scalar": 8, "num_hidden_layers": 46, "layer_types": None},
    ),
    "gemma3": ("gemma3", GEMMA3),
    "phi3": ("phi3", {"sliding_window": None}),
    "phi4 mini": ("phi4_mini", PHI4),
    "smollm3 with yarn": ("smollm3", {**SMOLLM3, "rope_parameters": YARN}),
    "granite": ("granite", {}),
    "olmo2": ("olmo2", {}),
    "olmo2 tied": ("olmo2", {"tie_word_embeddings": True}),
    "ernie4_5": ("ernie4_5", {"use_bias": False}),
    "gpt2": ("gpt2", {}),
}


def write_model(folder, case, changes):
    """With the weights that the changed config has."""
    config = {**RECORDED[case]["config"], **changes}
    shapes = dict(RECORDED[case]["shapes"])
    for layer in range(changes.get("num_hidden_layers", 0)):
        shapes |= {name.replace(".0.", f".{layer}."): shape for name, shape in shapes.items() if ".0." in name}
    if changes.get("use_bias") is False:
        shapes = {name: shape for name, shape in shapes.items() if not name.endswith(".bias")}
    if changes.get("tie_word_embeddings"):
        del shapes["lm_head.weight"]
    return family_cases.write_folder(folder, config, shapes)


def distance(first, second):
    return np.sqrt(np.square(first - second).mean())


def test_every_causal_family_is_offered_and_has_a_case():
    tested = {RECORDED[case]["config"]["model_type"] for case, _ in CASES.values()}
    assert tested == set(gguf_model_types()) == set(model_types(ModelKind.DECODER))


@llama_cpp.needed
@pytest.mark.parametrize("name", CASES)
def test_llama_cpp_has_the_same_tokens_logits_and_greedy_text(name, tmp_path, capsys):
    base = write_model(tmp_path / "base", *CASES[name])
    run = lora_run(base, tmp_path / "run")
    path = export(run, tmp_path / "out", format="gguf").path
    assert (capsys.readouterr().err == "") == (name != "phi4 mini")

    model = load_model(run)
    tokenizer = TextTokenizer.from_folder(base)
    ids = tokenizer.encode(TEXT)
    has_gelu = name.startswith(("gemma", "gpt2"))  # which llama.cpp looks up in a table of float16
    assert distance(llama_cpp.logits(path, TEXT), logits(model, ids)) < (1e-2 if has_gelu else 2e-5)
    with llama_cpp.server(path) as post:
        assert post("tokenize", content=TEXT, add_special=True)["tokens"] == ids
        banned = [[token, False] for token in range(258) if token not in PRINTABLE]
        text = post("completion", prompt=TEXT, n_predict=8, temperature=0, logit_bias=banned)["content"]
    # It is our greedy text if each of its tokens is the likeliest after those before it.
    written = tokenizer.encode(text)
    likeliest = PRINTABLE[logits(model, ids + written)[-9:-1, PRINTABLE].argmax(axis=1)]
    assert written == likeliest.tolist()


@llama_cpp.needed
@pytest.mark.parametrize(("dtype", "name"), [("f16", "F16"), ("bf16", "BF16"), ("Q8_0", "Q8_0")])
def test_each_dtype_runs_and_is_about_as_far_off_as_its_gap_says(dtype, name, tmp_path):
    base = tiny.write_model(tmp_path / "base", hidden_size=64, tie_word_embeddings=False)
    result = export(base, tmp_path / "out", format="gguf", dtype=dtype)
    types = {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(result.path).tensors}
    assert (types["token_embd.weight"], types["blk.1.attn_q.weight"], types["output.weight"]) == (name,) * 3
    assert types["output_norm.weight"] == "F32"
    assert types["blk.0.ffn_down.weight"] == ("F16" if dtype == "Q8_0" else name)  # whose rows have 70 numbers

    ours = logits(load_model(base), TextTokenizer.from_folder(base).encode(TEXT))
    gap = distance(llama_cpp.logits(result.path, TEXT), ours)
    assert 0.8 < gap / result.logit_gap < 2.5  # llama.cpp rounds each product's input too


def test_the_context_ends_where_a_window_that_llama_cpp_lacks_would_begin(tmp_path, capsys):
    result = export(write_model(tmp_path / "base", "mistral_with_window", {}), tmp_path / "out", format="gguf")
    assert gguf_keys(result.path)["llama.context_length"] == 11
    assert "context length is 11 tokens" in capsys.readouterr().err
    assert "context length is 11 tokens" in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize(
    ("case", "changes", "feature"),
    [
        ("llama_with_biases", {}, "the activation gelu"),
        ("llama_with_biases", {"hidden_act": "silu"}, "YaRN with beta_fast=4"),
        ("ernie4_5", {}, "biases"),
        ("qwen2", {"head_dim": 16}, "head_dim=16"),
        ("olmo2", {"rope_parameters": YARN}, "RoPE scaling of type 'yarn'"),
        ("gemma2", {}, "query_pre_attn_scalar=5"),
        ("gemma2", {"query_pre_attn_scalar": 12, "attn_logit_softcapping": None}, "no attn_logit_softcapping"),
        ("gemma2", {"query_pre_attn_scalar": 12, "tie_word_embeddings": False}, "a head that is not tied"),
        ("gemma3", {"query_pre_attn_scalar": 12}, "sliding windows in other layers than 5 of every 6"),
        ("smollm3", {}, "no RoPE in other layers"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights=False"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused_from_the_config(case, changes, feature, tmp_path):
    base = family_cases.write_model(tmp_path / "base", case, **changes)
    (base / "model.safetensors").unlink()
    with pytest.raises(UserError, match=f"has {re.escape(feature)}.*llama.cpp"):
        export(base, tmp_path / "out", format="gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


def test_a_gemma2_whose_run_untied_its_head_is_refused(tmp_path):
    base = write_model(tmp_path / "base", *CASES["gemma2"])
    run = lora_run(base, tmp_path / "run", target_modules=["lm_head"])
    with pytest.raises(UserError, match="a head that is not tied"):
        export(run, tmp_path / "out", format="gguf")


def test_other_kinds_of_model_are_refused_by_name(tmp_path):
    with pytest.raises(UserError, match="A 't5' model cannot be written as GGUF; those of type ernie4_5, gemma2"):
        export(tiny_seq2seq.write_model(tmp_path / "t5", "t5"), tmp_path / "out", format="gguf")
    with pytest.raises(UserError, match="holds a task's head"):
        export(task_cases.MODELS["llama_span"](tmp_path / "span"), tmp_path / "out", format="gguf")
