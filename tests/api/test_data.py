"""`load_data`, and trainers that are given paths and rows of text, train as the command does."""

import json

import datasets
import pytest

import paddle_trainers as pt
from paddle_trainers import UserError, load_data
from tests import runs, tiny, tiny_chat, tiny_preferences, tiny_seq2seq, tiny_tasks
from tests.trainers.support import collate, make_trainer

KEYS = {"per_device_train_batch_size": 4, "max_steps": 2, "learning_rate": 3e-3, "logging_steps": 1}
KEYS |= {"threads": 1, "report_to": "none"}
CHATS = [
    {"messages": [{"role": "user", "content": row["src"]}, {"role": "assistant", "content": row["tgt"]}]}
    for row in tiny.text_rows(6)
]
VERDICTS = [
    {"prompt": row["src"], "completion": row["tgt"], "label": number % 2 == 0}
    for number, row in enumerate(tiny.text_rows(6))
]
# By task: the trainer, the rows, and keys that must take effect.
CASES = {
    "causal_lm": ("LlamaTrainer", CHATS, {"lora": True, "lora_rank": 2, "additional_special_tokens": ["river"]}),
    "seq2seq": ("Seq2SeqTrainer", tiny.text_rows(6), {"prompt_template": "Q {src}", "lora": True}),
    "dpo": ("DPOTrainer", tiny_preferences.text_pairs(6), {"max_pair_length": 60}),
    "kto": ("KTOTrainer", VERDICTS, {"max_length": 40}),
    "classification": ("TaskTrainer", tiny_tasks.rows("single_label", 9), {"max_length": 8, "lora": True}),
    "embedding": ("TaskTrainer", tiny_tasks.rows("group", 6), {"max_negatives": 1, "loss_temperature": 0.5}),
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_tasks.write_encoder(tmp_path_factory.mktemp("bert"))


@pytest.mark.parametrize("task", CASES)
def test_a_trainer_on_rows_of_text_equals_the_command_on_their_file(task, tiny_llama, bert, tmp_path):
    name, rows, keys = CASES[task]
    keys = {**KEYS, **keys, "task": task}
    folder = bert if name == "TaskTrainer" else tiny_llama
    if task == "seq2seq":
        folder = tiny_seq2seq.write_model(tmp_path / "t5", "t5")
    data = tiny.write_data(tmp_path / "data", rows, rows[:3], rows[:3])
    paths = {"model_name_or_path": folder, "dataset_name_or_path": data, "output_dir": tmp_path / "command"}
    expected = runs.finetune(keys | paths, do_train=True, do_eval=True)

    model = pt.load_model(folder)
    if task == "classification":
        train = load_data(rows, folder, task=task)["train"]
        model = pt.add_head(model, train.kind, train.labels, seed=42)
    elif task == "embedding":
        model = pt.add_head(model, "embedding")
    args = pt.FinetuneArguments(output_dir=tmp_path / "python", **keys)
    trainer = getattr(pt, name)(model=model, args=args, train_dataset=rows, eval_dataset=data / "dev.json")
    trainer.train()
    trainer.save_model()
    assert runs.curve(tmp_path / "python", "loss") == pytest.approx(runs.curve(expected, "loss"), rel=1e-5)
    assert runs.weight_gap(tmp_path / "python", expected) < 1e-5
    for file in ("tokenizer.json", "generation_config.json"):
        assert runs.contents(tmp_path / "python").get(file) == runs.contents(expected).get(file)
    loss = pytest.approx(runs.results(expected)["eval_loss"], rel=1e-5)
    assert trainer.evaluate()["eval_loss"] == loss
    assert trainer.evaluate(datasets.Dataset.from_list(rows[:3]))["eval_loss"] == loss
    assert trainer.predict(data).metrics["test_loss"] == loss
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] > 0


def test_a_run_keeps_the_template_and_the_keys_of_its_loaded_data(tiny_llama, tmp_path, capsys):
    tokenizer = pt.load_tokenizer(tiny_llama)
    keys = {"prompt_template": "Q: {src}", "chat_template": "default", "dev_fraction": 0.3}
    data = load_data(tiny.text_rows(10), tokenizer, **keys)
    assert {name: len(dataset) for name, dataset in data.items()} == {"train": 7, "dev": 3}
    assert "Q: " in tokenizer.decode(data["train"][0]["input_ids"].tolist())

    args = pt.FinetuneArguments(output_dir=tmp_path, eval_with_do_generation=True, tgt_length=2, **KEYS)
    model = pt.load_model(tiny_llama)
    trainer = pt.LlamaTrainer(
        model=model, args=args, tokenizer=tokenizer, train_dataset=data["train"], eval_dataset=data["dev"]
    )
    trainer.save_model(tmp_path)
    assert tokenizer.chat_template is None
    assert pt.load_tokenizer(tmp_path).chat_template is not None
    assert json.loads((tmp_path / "training_args.json").read_text())["prompt_template"] == "Q: {src}"
    scores = trainer.evaluate()
    held_out = [{"src": row["src"], "tgt": row["tgt"]} for row in runs.json_lines(tmp_path / "generated_output.json")]
    assert "eval_rouge1" in scores
    assert trainer.evaluate({"again": held_out})["eval_again_loss"] == scores["eval_loss"]
    assert trainer.predict([{"src": "no answer"}]).predictions.shape == (1, 2)
    assert "tokenised" not in capsys.readouterr().err
    with pytest.raises(UserError, match="keeps no prompts"):
        trainer.evaluate(data["train"])


def test_an_adapter_trainer_takes_a_path_with_stock_arguments(tiny_llama, tiny_data, tmp_path):
    model = pt.train_adapter(pt.add_adapter(pt.load_model(tiny_llama), "a", "seq_bn"), "a")
    given = {"data_collator": None, "eval_dataset": None}
    trainer, _ = make_trainer(model, tmp_path, tiny_data, cls=pt.AdapterTrainer, trainer=given, max_steps=1)
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (11, 5)
    assert trainer.train().global_step == 1


def test_rows_of_text_stay_as_they_are_for_the_users_collator(tiny_llama, tmp_path):
    tokens = tiny.token_rows([3, 4])

    def by_number(rows):
        return collate([tokens[int(row["text"])] for row in rows])

    trainer, _ = make_trainer(
        tiny_llama, tmp_path, [{"text": "0"}, {"text": "1"}], trainer={"data_collator": by_number}
    )
    assert trainer.evaluate()["eval_loss"] == make_trainer(tiny_llama, tmp_path, tokens)[0].evaluate()["eval_loss"]


@pytest.mark.parametrize("field", ["text", "number"], ids=["a known shape", "no known shape"])
@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list], ids=["list", "table"])
def test_a_collator_that_is_assigned_later_gets_the_rows_as_they_were_given(tiny_llama, tmp_path, field, form):
    tokens = tiny.token_rows([3, 4])
    rows = form([{field: "0"}, {field: "1"}])
    keys = {"max_steps": 1, "remove_unused_columns": False}
    trainer, _ = make_trainer(tiny_llama, tmp_path / "late", rows, trainer={"data_collator": None}, **keys)
    trainer.data_collator = lambda batch: collate([tokens[int(row[field])] for row in batch])
    assert trainer.train_dataset is rows
    assert trainer.tokenizer is None
    expected, _ = make_trainer(tiny_llama, tmp_path / "tokens", tokens, **keys)
    assert trainer.train().training_loss == expected.train().training_loss
    assert trainer.evaluate()["eval_loss"] == expected.evaluate()["eval_loss"]


def test_rows_that_cannot_be_read_stop_the_training_before_its_first_step(tiny_llama, tmp_path):
    given = {"data_collator": None, "eval_dataset": [{"number": 1}]}
    trainer, _ = make_trainer(tiny_llama, tmp_path, CHATS, trainer=given, max_steps=1)
    for call in (trainer.train, trainer.evaluate):
        with pytest.raises(UserError, match=r"dev data in memory.*no known shape"):
            call()
    assert trainer.state.global_step == 0
    trainer.train_dataset = tiny.token_rows([3, 4])
    assert trainer.train().global_step == 1


def test_the_cache_shows_other_users_no_rows_that_they_could_not_read(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_CACHE", str(tmp_path / "cache"))
    file = tiny.write_data(tmp_path / "data") / "train.json"
    file.chmod(0o644)
    shared = load_data(file, tiny_llama)["train"].store.folder
    assert shared.stat().st_mode == shared.parent.stat().st_mode
    file.chmod(0o600)
    stores = [load_data(data, tiny_llama)["train"].store.folder for data in (file, CHATS)]
    (copy,) = (tmp_path / "cache/rows").iterdir()
    assert [path.stat().st_mode & 0o077 for path in (*stores, copy)] == [0, 0, 0]


def test_data_that_was_loaded_for_another_tokenizer_is_refused(tiny_llama, tmp_path):
    rows = load_data(CHATS, tiny_chat.write_model(tmp_path / "other"))["train"]
    with pytest.raises(UserError, match="another tokenizer"):
        make_trainer(tiny_llama, tmp_path / "run", rows, trainer={"tokenizer": pt.load_tokenizer(tiny_llama)})


def test_a_head_must_have_the_labels_of_its_data(bert, tmp_path):
    rows = tiny_tasks.rows("single_label", 9)
    args = pt.FinetuneArguments(output_dir=tmp_path, **KEYS)
    cases = [
        (["red", "green"], rows, "train has the labels 'blue'"),
        (["red", "green", "blue"], load_data(rows, bert, task="classification")["train"], "The data is for a"),
        (["red", "green"], load_data(tiny_tasks.rows("pair", 4), bert, task="embedding")["train"], "made for task="),
    ]
    for labels, train, message in cases:
        with pytest.raises(UserError, match=message):
            model = pt.add_head(pt.load_model(bert), "single_label", labels)
            pt.TaskTrainer(model, args=args, train_dataset=train).train()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_lenght": 9}, "Did you mean 'max_length'"),
        ({"lora": True}, "Give it to FinetuneArguments"),
        ({"splits": ["validation"]}, "splits must be some of"),
        ({"model": None}, "Give its name or folder"),
        ({"task": "seq2seq", "zero_padding": True}, "zero_padding is for task=causal_lm"),
    ],
)
def test_a_mistake_is_a_user_error(tiny_llama, change, message):
    with pytest.raises(UserError, match=message):
        load_data(CHATS, **{"model": tiny_llama} | change)


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("single_label", "classification"),
        ("group", "reranker or to embedding"),
        ("pair", "embedding"),
        ("question", "span_qa"),
    ],
)
def test_labelled_rows_name_their_task(kind, task, tiny_llama):
    with pytest.raises(UserError, match=f"Set task to {task}\\."):
        load_data(tiny_tasks.rows(kind, 3), tiny_llama)


def test_each_call_says_why_it_uses_the_default_template(tiny_llama, capsys):
    for _ in range(2):
        load_data([{"question": "red", "answer": "blue"}], tiny_llama)
        assert "no chat template to set the prompts apart from the answers" in capsys.readouterr().err
