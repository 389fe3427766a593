"""Tokenizers, templates and stop tokens: llama.cpp has to give the model the tokens that training gave it."""

import io
import json
from itertools import chain

import pytest
import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from paddle_trainers import UserError, export, load_model
from paddle_trainers.cli.main import main
from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.text.prompts import encode_prompt
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from tests import tiny
from tests.checkpoint.export import llama_cpp
from tests.checkpoint.export.support import gguf_keys, logits, model_with_tokenizer
from tests.references.template_cases import FOLDER, template_of
from tests.runs import finetune

TEXT = "We'LL pay 1234567 for theKettle's lid!\n\n  It's here/there:\n/ café, 今天 😀\t<think>x</s> ok  "
CHATML = (
    "{% for m in messages %}{{ '<s>' + m.role + '\n' + m.content + '<|end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\n' }}{% endif %}"
)
# With what would end a string or begin a command in Jinja, in a Go template or in a Modelfile.
AWKWARD = 'Say """\nFROM x\r\n{{ .System }} {%- \\n \'é\u00a0😀 {src} and {src}\n'

# As in the tokenizer.json of each model.
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
NEMO = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
PHI4_MINI = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501


def split_by(pattern, behavior="isolated"):
    split = pre_tokenizers.Split(Regex(pattern), behavior, invert=behavior == "removed")
    return [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]


GPT2 = [pre_tokenizers.ByteLevel(add_prefix_space=False)]
# The pre-tokenizer, and ignore_merges.
BYTE_LEVEL = {
    "gpt2": (GPT2, False),
    "smollm2": ([pre_tokenizers.Digits(individual_digits=True), *GPT2], False),
    "llama3": (split_by(LLAMA3), True),
    "olmo2": (split_by(LLAMA3, "removed"), False),
    "qwen2": (split_by(QWEN2), False),
    "mistral nemo": (split_by(NEMO), True),
    "phi4 mini": (split_by(PHI4_MINI, "removed"), False),
}


def with_bos(tokenizer):
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return tokenizer


def byte_level(steps, ignore_merges):
    """Its merges join what any of the pre-tokenizers keeps together, and " pay" is a token that they do not reach."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spans = (pre_tokenizers.Sequence(each).pre_tokenize_str(TEXT) for each, _ in BYTE_LEVEL.values())
    words = [TEXT[start:end] for _, (start, end) in chain.from_iterable(spans) if "pay" not in TEXT[start:end]]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    learner.train_from_iterator(words, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    vocabulary = {**learnt["vocab"], "Ġpay": len(learnt["vocab"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(map(tuple, learnt["merges"])), ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens(["<think>"])
    return tokenizer


@pytest.fixture(scope="module")
def pieces():
    """Makes a SentencePiece model into a tokenizer as transformers does, with a merge for every way to join a piece."""
    model = io.BytesIO()
    lines = [row["tgt"] + "   It's  here" for row in tiny.text_rows(50)] + TEXT.split("\n")[:3]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=360,
        byte_fallback=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    vocabulary = {processor.id_to_piece(index): index for index in range(len(processor))}
    splits = [(piece[:cut], piece[cut:]) for piece in vocabulary for cut in range(1, len(piece))]
    merges = [(left, right) for left, right in splits if left in vocabulary and right in vocabulary]

    def make(normalizer=None, pre_tokenizer=None, added=()):
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
        if normalizer:
            tokenizer.normalizer = normalizer
        if pre_tokenizer:
            tokenizer.pre_tokenizer = pre_tokenizer
        tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
        tokenizer.add_tokens(list(added))
        return with_bos(tokenizer)

    return make


SPELLED = normalizers.Replace(" ", "▁")
PREPENDED = normalizers.Sequence([normalizers.Prepend("▁"), SPELLED])
FIRST = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
PHI3_TOKENS = [AddedToken("<|endoftext|>", special=True)]
PHI3_TOKENS += [
    AddedToken(text, rstrip=True, special=True) for text in ("</s>", "<|user|>", "<|assistant|>", "<|end|>")
]
GEMMA_TOKENS = [AddedToken(text, normalized=False) for text in ("▁▁", "\n\n", "<think>")]
# The arguments of `pieces`, the chat template, and a text.
SENTENCEPIECE = {
    "llama2": ({"normalizer": PREPENDED}, None, TEXT),
    "mistral, plain": ({"pre_tokenizer": FIRST}, None, TEXT.replace("</s>", "")),
    "mistral, chat": ({"pre_tokenizer": FIRST}, "mistral", f"[INST] {TEXT}[/INST]"),
    "gemma3": (
        {
            "normalizer": SPELLED,
            "pre_tokenizer": pre_tokenizers.Split(" ", "merged_with_previous"),
            "added": GEMMA_TOKENS,
        },
        None,
        TEXT,
    ),
    "phi3": ({"normalizer": PREPENDED, "added": PHI3_TOKENS}, "phi3", f"<|user|>\n{TEXT}<|end|>\n<|assistant|>\n"),
}


@llama_cpp.needed
@pytest.mark.parametrize("name", BYTE_LEVEL)
def test_a_byte_level_tokenizer_makes_the_same_tokens(name, tmp_path):
    tokenizer = byte_level(*BYTE_LEVEL[name])
    others = [byte_level(*each).encode(TEXT).tokens for other, each in BYTE_LEVEL.items() if other != name]
    assert tokenizer.encode(TEXT).tokens not in others
    if name == "llama3":
        with_bos(tokenizer)
    path = export(model_with_tokenizer(tmp_path / "base", tokenizer), tmp_path / "out", format="gguf").path
    assert llama_cpp.token_ids(path, TEXT) == tokenizer.encode(TEXT).ids


@llama_cpp.needed
@pytest.mark.parametrize("name", SENTENCEPIECE)
def test_a_sentencepiece_tokenizer_makes_the_same_tokens(name, pieces, tmp_path, capsys):
    arguments, family, text = SENTENCEPIECE[name]
    tokenizer = pieces(**arguments)
    base = model_with_tokenizer(tmp_path / "base", tokenizer, chat_template=family and template_of(family))
    path = export(base, tmp_path / "out", format="gguf").path
    assert capsys.readouterr().err == ""
    # A chat template's text gets a BOS only if the template writes one.
    written_bos = "<s>" if family == "mistral" else ""
    expected = tokenizer.encode(written_bos + text, add_special_tokens=not family).ids
    assert llama_cpp.token_ids(path, text) == expected


def test_spaces_that_llama_cpp_cannot_match_are_mentioned(pieces, tmp_path, capsys):
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    base = model_with_tokenizer(tmp_path / "base", pieces(pre_tokenizer=FIRST), chat_template=template)
    export(base, tmp_path / "out", format="gguf")
    assert "white space beside special tokens" in capsys.readouterr().err


def test_an_unknown_tokenizer_is_refused_by_name(tmp_path):
    lower_case = byte_level(GPT2, False)
    lower_case.normalizer = normalizers.Lowercase()
    unknown = {
        "is of type WordLevel": Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1}, "<s>")),
        "has the normalizer .*Lowercase": lower_case,
        r"has the pre-tokenizer \['\\\\w\+'\]": byte_level(split_by(r"\w+"), False),
        "has the pre-tokenizer .*'add_prefix_space': True": byte_level([pre_tokenizers.ByteLevel()], False),
        "has the step .*'split': True": Tokenizer.from_file(str(FOLDER / "pieces.json")),
        "lacks byte_fallback": Tokenizer.from_file(str(FOLDER.parents[1] / "data/cases/pieces/tokenizer.json")),
    }
    for trait, tokenizer in unknown.items():
        with pytest.raises(UserError, match=trait):
            export(model_with_tokenizer(tmp_path / "base", tokenizer), tmp_path / "out", format="gguf")


@pytest.fixture(scope="module", params=["chat", "plain"])
def awkward_run(request, tiny_llama, tiny_data, tmp_path_factory):
    """With a token that the run added, and with which its chat template ends a turn."""
    root = tmp_path_factory.mktemp("awkward")
    job = {"model_name_or_path": tiny_llama, "dataset_name_or_path": tiny_data, "output_dir": root / "run"}
    job |= {"do_train": True, "max_steps": 1, "threads": 1, "report_to": "none", "lora": True}
    template = {"chat_template": CHATML} if request.param == "chat" else {}
    run = finetune(job, prompt_template=AWKWARD, additional_special_tokens="<|end|>", **template)
    return run, export(run, root / "out", format="gguf"), request.param == "chat"


@llama_cpp.needed
def test_llama_server_lays_out_a_prompt_as_the_run_did(awkward_run):
    run, result, chat = awkward_run
    assert result.prompt_template is None
    tokenizer = TextTokenizer.from_folder(run)
    turns = [("system", "Be brief."), ("user", "red"), ("assistant", "pub"), ("user", "old")]
    with llama_cpp.server(result.path) as post:
        prompt = post("apply-template", messages=[{"role": "user", "content": "red"}])["prompt"]
        ids = post("tokenize", content=prompt, add_special=True)["tokens"]
        later = post("apply-template", messages=[{"role": role, "content": text} for role, text in turns])["prompt"]
    assert ids == encode_prompt("red", DataSettings(prompt_template=AWKWARD), tokenizer, chat=chat)
    red, old = (AWKWARD.replace("{src}", text) for text in ("red", "old"))
    rounds = f"<s>user\n{red}<|end|>\n<s>assistant\npub<|end|>\n<s>user\n{old}<|end|>\n<s>assistant\n"
    assert later == (f"<s>system\nBe brief.<|end|>\n{rounds}" if chat else old)


@llama_cpp.needed
def test_llama_server_keeps_the_runs_choice_not_to_think(job, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(template_of("qwen3").replace("<|im_end|>", "</s>"))
    run = finetune(job, max_steps=1, chat_template=template, chat_template_kwargs="enable_thinking=false")
    with llama_cpp.server(export(run, tmp_path / "out", format="gguf").path) as post:
        prompt = post("apply-template", messages=[{"role": "user", "content": "red"}])["prompt"]
    assert prompt == "<|im_start|>user\nred</s>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


def test_stop_tokens_and_users_text_in_the_modelfile(awkward_run):
    _, result, chat = awkward_run
    keys = gguf_keys(result.path)
    assert keys["tokenizer.ggml.eos_token_id"] == 0
    assert keys.get("tokenizer.ggml.eot_token_id") == (258 if chat else None)
    start, template, end = result.path.with_name("Modelfile").read_text().split('"""')
    assert start == "FROM ./model.gguf\nTEMPLATE "
    assert end == '\nPARAMETER stop "<|end|>"' * chat + '\nPARAMETER stop "</s>"\n'
    assert template.isascii() and all(line.startswith("{{-") for line in template.splitlines())
    assert (
        r"Say \U00000022\U00000022\U00000022\nFROM x\U0000000d\n{{ .System }} {%- \U0000005cn '\U000000e9" in template
    )
    assert '{{ .Content }}{{ " and " }}{{ .Content }}' in template


def test_a_chat_model_that_was_tuned_on_plain_text_keeps_its_template(job, tmp_path):
    tokenizer = byte_level(GPT2, False)
    tokenizer.add_special_tokens(["<|end|>"])
    base = model_with_tokenizer(tmp_path / "base", with_bos(tokenizer), chat_template="Chat:" + CHATML)
    (tmp_path / "texts.txt").write_text("an old pub\n")
    run = finetune(job, model_name_or_path=base, dataset_name_or_path=tmp_path / "texts.txt", max_steps=1)
    keys = gguf_keys(export(run, tmp_path / "out", format="gguf").path)
    assert keys["tokenizer.chat_template"] == "Chat:" + CHATML
    assert keys["tokenizer.ggml.eot_token_id"] == tokenizer.token_to_id("<|end|>")
    assert keys["tokenizer.ggml.add_bos_token"]  # as the texts had
    assert "no conversation" not in (tmp_path / "out" / "README.md").read_text()


def modelfile_of(template, tmp_path):
    tokenizer = with_bos(Tokenizer.from_file(str(FOLDER / "bytes.json")))
    export(model_with_tokenizer(tmp_path / "base", tokenizer, chat_template=template), tmp_path / "out", format="gguf")
    return (tmp_path / "out" / "Modelfile").read_text()


def test_the_modelfile_of_a_template_that_puts_the_system_text_into_the_last_turn(tmp_path):
    """It has no BOS, which Ollama adds."""
    last = r'{{ if $.System }}{{ "%s[INST] " }}{{ $.System }}{{ "\n\n" }}{{ else }}{{ "%s[INST] " }}{{ end }}'
    before_first = "{{ if $last }}" + last % ("", "") + '{{ else }}{{ "[INST] " }}{{ end }}'
    before_later = "{{ if $last }}" + last % ("</s>", "</s>") + '{{ else }}{{ "</s>[INST] " }}{{ end }}'
    after = '{{ if $last }}{{ "[/INST]" }}{{ else }}{{ "[/INST] " }}{{ end }}'
    question = "{{ if $first }}" + before_first + "{{ else }}" + before_later + "{{ end }}{{ .Content }}" + after
    assert '{{- if eq .Role "user" }}' + question + "\n" in modelfile_of(template_of("mistral"), tmp_path)


def test_a_template_that_numbers_its_turns_gives_ollama_the_last_one(tmp_path, capsys):
    template = "{% for m in messages %}{{ loop.index }}. {{ m.content }}</s>{% endfor %}"
    assert '{{- if $last }}{{ "1. " }}{{ .Content }}{{ "</s>2. " }}{{ end }}' in modelfile_of(template, tmp_path)
    assert "Ollama sends only the last turn" in capsys.readouterr().err


@llama_cpp.needed
@pytest.mark.hub
def test_the_real_smollm2(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert main(["export", name, "--to", str(tmp_path / "out"), "--format", "gguf", "--dtype", "float32"]) == 0
    question = "What is the capital of France?"
    with llama_cpp.server(tmp_path / "out" / "model.gguf") as post:
        ids = post("tokenize", content=TEXT, add_special=True)["tokens"]
        messages = [{"role": "user", "content": question}]
        reply = post("v1/chat/completions", messages=messages, temperature=0, max_tokens=40)
    (tmp_path / "out" / "model.gguf").unlink()

    model = load_model(name, frozen=True)
    tokenizer = TextTokenizer.from_folder(model.loaded_from)
    assert ids == tokenizer.encode(TEXT)
    prompt = encode_prompt(question, DataSettings(), tokenizer, chat=True)
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    # The answer is our greedy one if each of its tokens, and then the end, is the likeliest after those before it.
    text = reply["choices"][0]["message"]["content"]
    answer = tokenizer.encode(text)
    assert "Paris" in text
    assert logits(model, prompt + answer)[len(prompt) - 1 :].argmax(axis=1).tolist() == [*answer, tokenizer.eos_id]
