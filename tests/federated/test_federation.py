import shutil
from pathlib import Path

import pytest

from paddle_trainers.cli.federate import parse
from paddle_trainers.cli.main import main
from tests.federated.support import write_config
from tests.runs import ROOT, flags, results

REFUSED = [
    ("--method fedavgg", "Did you mean 'fedavg'?"),
    ("--round 3", "Did you mean 'rounds'?"),
    ("--clients x", "clients must be a list such as"),
    ("--clients []", "needs at least 2 client(s)"),
    ("--method fedavg --rounds 0", "rounds must be at least 1"),
    ("--assign_tasks mlm clm", "must be one of mlm, denoise"),
    ("--assign_clusters 4", "there are 3 clients"),
    ("--neighbours 4", "neighbours of paint is 4"),
    ("--contrast_temperature 0", "must be above 0"),
    ("--private classifier decodr", "Did you mean 'decoder'?"),
    ("--private decoder", "Add classifier to private"),
    ("--private classifier coder contrast_head", "leaves no parameter to share"),
    ("--assign_private classifier mlm_head", "Take it out of assign_private"),
    ("--assign_private classifier embeddings", "Add it to private"),
    ("--encoder_layers 3", "the model has 2"),
    ("--atc_load_from nowhere", "holds no finished Assign stage"),
    ("--atc_load_from x --method fedavg", "is for method=atc"),
    ("--client paint", "needs both connect and client"),
    ("--client pant --connect 127.0.0.1:1", "Did you mean 'paint'?"),
    ("--listen 8000", "must be HOST:PORT"),
    ("--listen 127.0.0.1:1 --insecure --node_keys paint=a.pub", "node_keys needs TLS"),
]


@pytest.mark.parametrize(("words", "message"), REFUSED)
def test_bad_settings_get_one_line_before_any_training(settings, capsys, words, message):
    assert main(["federate", write_config(settings), *words.split()]) == 2
    error = capsys.readouterr().err
    (line,) = (line for line in error.splitlines() if not line.startswith("notice: Without effect"))
    assert message in line
    assert not list(Path(settings["output_dir"]).glob("**/checkpoint-*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "../x"}, "name must be up to 64 letters"),
        ({"name": "PAINT"}, "another client has this name"),
        ({"task": "embedding"}, "Client asker: task must be one of"),
        ({"num_beams": 2}, "Client asker: num_beams is for task=seq2seq"),
        ({"rounds": 2}, "client 2, 'rounds' is not a setting"),
        ({"dataset_name_or_path": None}, "Client asker: dataset_name_or_path is not set"),
    ],
)
def test_a_bad_client_entry_is_named(settings, capsys, change, message):
    first, second, third = settings["clients"]
    assert main(["federate", write_config(settings, clients=[first, {**second, **change}, third])]) == 2
    assert message in capsys.readouterr().err


def test_the_last_clients_bad_row_stops_the_run_before_the_first_trains(settings, tmp_path, capsys):
    *others, last = settings["clients"]
    data = shutil.copytree(last["dataset_name_or_path"], tmp_path / "data")
    with (data / "dev.json").open("a") as file:
        file.write('{"src": ["red"], "tgt": {}}\n')
    assert (
        main(["federate", write_config(settings, clients=[*others, {**last, "dataset_name_or_path": str(data)}])]) == 2
    )
    error = capsys.readouterr().err
    assert error.startswith("error: Client writer:")
    assert "dev.json, line 6" in error
    assert not (tmp_path / "run/clients").exists()


def test_a_model_that_is_no_bert_is_refused(settings, tiny_llama, capsys):
    assert main(["federate", write_config(settings, model_name_or_path=tiny_llama)]) == 2
    assert "needs a BERT" in capsys.readouterr().err


def test_top_level_keys_reach_the_clients_that_read_them_and_idle_keys_are_named(settings, capsys):
    clients = parse(
        [write_config(settings), "--num_beams", "4", "--label_smoothing", "0.3", "--method", "fedavg"]
    ).clients
    assert (clients["writer"].num_beams, clients["writer"].label_smoothing, clients["paint"].label_smoothing) == (
        2,
        0.3,
        0.1,
    )
    assert "Without effect with method=fedavg: assign_rounds" in capsys.readouterr().err


@pytest.mark.hub
def test_the_shipped_config_runs_quietly_on_its_samples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    short = {"rounds": 1, "local_steps": 1, "encoder_layers": 1, "max_eval_samples": 2, "threads": 1}
    assert main(["federate", "llm/config/federated.json", *flags({**short, "output_dir": tmp_path})]) == 0
    assert capsys.readouterr().err == ""
    losses = [scores["eval_loss"] for scores in results(tmp_path)["clients"].values()]
    assert losses == [losses[0]] * 3 + [losses[3]] * 3  # each group ends with one model
