import pytest

from paddle_trainers import UserError, chat, generate
from paddle_trainers.framework import paddle
from paddle_trainers.generation.stock_decoders import StockDecoder
from paddle_trainers.parallel import process
from paddle_trainers.runners.transformer import TransformerStack
from tests import runs, tiny_chat, tiny_seq2seq
from tests.data.support import turns
from tests.references import family_cases
from tests.tiny_chat import ids_of

FEW = {"tgt_length": 6, "min_new_tokens": 6, "threads": 1}
SAMPLED = {**FEW, "top_k": 0, "seed": 3}  # which, unlike a greedy text, shows small faults of the logits
QUESTIONS = ["red", "by the river", "old pub"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_chat.write_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def computed(monkeypatch):
    """The ids of each pass of a model, on either path."""
    passes = []

    def noting(original):
        def method(self, ids, *others):
            passes.append(ids.ravel().tolist())
            return original(self, ids, *others)

        return method

    monkeypatch.setattr(TransformerStack, "embed", noting(TransformerStack.embed))
    monkeypatch.setattr(StockDecoder, "_step", noting(StockDecoder._step))
    return passes


def assert_answers_as_generate(model, questions=QUESTIONS, **keys):
    """Returns the details of the answers."""
    session = chat(model, **keys)
    conversations = []
    answers = []
    details = []
    for question in questions:
        conversations.append([*session.messages, {"role": "user", "content": question}])
        answers.append(session.send(question))
        details.append(session.last_answer)
    assert answers == generate(model, conversations, **keys)
    assert [ids_of(answer) for answer in answers] == [each.token_ids for each in details]
    assert session.messages == [*conversations[-1], {"role": "assistant", "content": answers[-1]}]
    return details


@pytest.mark.parametrize(
    "keys",
    [
        FEW,
        {**SAMPLED, "system": "S", "prompt_template": "Q: {src}", "no_repeat_ngram_size": 2},
        {**SAMPLED, "fast_path": False},
        {**SAMPLED, "weight_quantize_algo": "nf4"},
        {**FEW, "dtype": "bfloat16"},
    ],
    ids=["greedy", "sampled", "stock", "nf4", "bf16"],
)
def test_each_answer_is_that_of_generate(model, keys, capsys):
    first, second, third = assert_answers_as_generate(model, **keys)
    assert [each.cached_tokens for each in (second, third)] == [first.prompt_tokens + 5, second.prompt_tokens + 5]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "stock"])
def test_a_later_turn_computes_only_its_own_tokens(model, fast, computed):
    session = chat(model, fast_path=fast, **SAMPLED)
    first = session.send("red")
    computed.clear()
    second = session.send("blue")
    assert computed == [ids_of(f"{first[-1]}</s>[user]blue</s>[assistant]"), *map(ids_of, second[:-1])]


def test_a_template_may_rewrite_earlier_turns(model):
    heading = "[{{ turn.role }}]"
    marks_the_last = tiny_chat.TEMPLATE.replace(heading, heading + "{{ '*' if loop.last }}")
    _, second, third = assert_answers_as_generate(model, chat_template=marks_the_last, **SAMPLED)
    assert second.cached_tokens == len("[user]")
    assert third.cached_tokens == len(ids_of("[user]red</s>[assistant]123456</s>[user]"))


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "stock"])
def test_longrope_reads_the_conversation_again_as_an_answer_makes_it_long(tmp_path, fast):
    folder = tiny_chat.with_tokenizer(family_cases.write_model(tmp_path, "phi4_mini"))
    first, second = assert_answers_as_generate(folder, ["red", "blue"], fast_path=fast, **SAMPLED)
    assert first.prompt_tokens < 24 < first.prompt_tokens + 5 == second.cached_tokens


def test_a_quantized_lora_run_chats_beyond_its_max_length_and_without_its_beams(model, job, capsys):
    keys = {"lora": True, "weight_quantize_algo": "nf4", "num_beams": 2, "length_penalty": 2, "max_length": 64}
    run = runs.finetune(job, model_name_or_path=model, max_steps=2, learning_rate=0.1, **keys)
    capsys.readouterr()
    session = chat(run, threads=1)
    assert "beam search is off" in capsys.readouterr().err
    question = "river " * 20
    answer = session.send(question)
    assert session.last_answer.prompt_tokens > len(question)
    assert [answer] == generate(run, question, num_beams=1, max_length=512, threads=1)
    assert [answer] != generate(model, question, tgt_length=job["tgt_length"], threads=1)


def test_a_stop_token_ends_the_answer_and_is_not_shown(model, tmp_path):
    (whole,) = generate(model, "red", **FEW)
    stop = max(whole, key=whole.index)
    session = chat(tiny_chat.write_model(tmp_path, eos_token_id=ids_of(stop)), tgt_length=6, threads=1)
    assert list(session.stream("red")) == list(whole.partition(stop)[0]) != []
    assert session.last_answer.finish_reason == "stop"


def test_an_answer_is_kept_as_far_as_it_was_read(model):
    session = chat(model, **SAMPLED)
    session.stream("never read")
    pieces = session.stream("red")
    start = next(pieces) + next(pieces)
    assert paddle.is_grad_enabled()
    assert session.messages == turns("red", start)
    assert session.last_answer.finish_reason is None

    answer = session.send("blue")
    assert list(pieces) == []
    assert [answer] == generate(model, turns("red", start, "blue"), **SAMPLED)
    assert session.last_answer.finish_reason == "length"


@pytest.mark.parametrize("passes_before", [0, 2])
def test_an_interrupted_pass_spoils_no_later_answer(model, passes_before, monkeypatch):
    session = chat(model, **SAMPLED)
    session.send("red")
    passes = iter(range(passes_before))
    embed = TransformerStack.embed

    def interrupted(*arguments):
        if next(passes, None) is None:
            raise KeyboardInterrupt
        return embed(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TransformerStack, "embed", interrupted)
        session.send("blue")
    assert len(session.messages) == (4 if passes_before else 2)
    answer = session.send("blue")
    assert [answer] == generate(model, session.messages[:-1], **SAMPLED)


def test_a_full_context_is_an_error_and_reset_makes_room(tmp_path):
    session = chat(tiny_chat.write_model(tmp_path, max_position_embeddings=64), system="S", **FEW)
    first = session.send("red")
    with pytest.raises(UserError, match="has 65 tokens, and the model's context holds 64"):
        session.send("x" * 9)
    assert session.messages == turns("red", first, system="S")
    with pytest.raises(UserError, match="cut off, since it has filled the model's context of 64"):
        session.send("x" * 6)
    assert len(session.messages[-1]["content"]) == 3
    assert session.last_answer.finish_reason == "context"

    session.reset()
    assert session.messages == turns(system="S")
    assert session.send("red") == first


def test_each_answer_has_the_sessions_threads_and_the_caller_keeps_its_own(model, monkeypatch):
    in_passes = set()
    embed = TransformerStack.embed
    session = chat(model, **FEW)
    monkeypatch.setattr(
        TransformerStack, "embed", lambda *given: in_passes.add(process.threads_in_use()) or embed(*given)
    )
    with process.using_threads(2):
        assert {process.threads_in_use() for _ in session.stream("red")} == {2}
        assert (in_passes, process.threads_in_use()) == ({1}, 2)


def test_each_session_gives_its_notices_once(tmp_path, capsys):
    drops_system = tiny_chat.TEMPLATE.replace("in messages", "in messages if turn.role != 'system'")
    model = tiny_chat.write_model(tmp_path, drops_system)
    for _ in range(2):
        session = chat(model, system="S", **FEW)
        session.send("red")
        session.send("pub")
        assert capsys.readouterr().err.count("system text is put before the user's") == 1


def test_mistakes(model, tmp_path):
    for folder, keys, message in [
        (model, {"num_beams": 2}, "which beams do not"),
        (model, {"max_length": 99}, "'max_length' is not a setting of chat"),
        (tiny_chat.write_model(tmp_path / "base", template=None), {}, "chat needs a chat template"),
        (tiny_seq2seq.write_model(tmp_path / "t5", "t5"), {}, "is an encoder-decoder"),
    ]:
        with pytest.raises(UserError, match=message):
            chat(folder, **keys)
    session = chat(model, **FEW)
    for text in (" ", None, turns("a"), "\udcff"):
        with pytest.raises(UserError):
            session.stream(text)
    assert session.messages == []
