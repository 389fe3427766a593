"""`federate` from Python, and each client's gain over a run in which it trained alone."""

import json
import re
import shutil

import pytest

from paddle_trainers import UserError, federate
from tests.federated.support import rows, write_config, write_model
from tests.runs import results

MAIN_SCORES = {"paint": "eval_accuracy", "asker": "eval_f1", "writer": "eval_rougel"}


@pytest.fixture(scope="module")
def keys(shared_settings):
    names = ("model_name_or_path", "clients", "threads", "per_device_train_batch_size")
    return {name: shared_settings[name] for name in names} | {"rounds": 1, "local_steps": 2, "learning_rate": 1e-6}


@pytest.fixture(scope="module")
def alone(keys, tmp_path_factory):
    return federate(**keys, method="isolated", output_dir=tmp_path_factory.mktemp("alone"))


def test_the_result_the_report_and_the_output_show_each_clients_gain(keys, alone, tmp_path, capsys):
    config = write_config(keys, output_dir=tmp_path / "run", method="isolated")
    found = federate(config, method="fedavg", baseline=alone.output_dir, local_steps=20, learning_rate=0.02)
    stored = results(tmp_path / "run")
    assert (found.scores, found.bytes_sent) == (stored["clients"], stored["bytes_sent"])
    assert found.rounds_missed == dict.fromkeys(MAIN_SCORES, 0)
    assert alone.gains == {}
    assert any(gain.gain for gain in found.gains.values())

    out = capsys.readouterr().out
    table = re.search('id="gains".*?</section>', (found.output_dir / "report.html").read_text(), re.DOTALL)[0]
    for name, score in MAIN_SCORES.items():
        before = alone.scores[name][score]
        after = found.scores[name][score]
        assert vars(found.gains[name]) == {"score": score, "alone": before, "federated": after, "gain": after - before}
        points = f"{100 * (after - before):+.1f}"
        cells = re.findall("<td>(.*?)</td>", re.search(f"<td>{name}</td>(.*?)</tr>", table)[1])
        assert cells[1:] == [f"{before:.1%}", f"{after:.1%}", points, "2, 1e-06", "20, 0.02"]
        assert f"  {name}: {points} " in out
    assert "Gain over" not in (alone.output_dir / "report.html").read_text()


def refuses(message, keys, output_dir, **changes):
    with pytest.raises(UserError, match=message):
        federate(**{**keys, "method": "fedavg", "output_dir": output_dir, **changes})
    assert not list(output_dir.glob("**/checkpoint-*"))


def test_a_baseline_that_measures_something_else_is_refused_before_training(keys, alone, tmp_path):
    paint, asker, writer = keys["clients"]
    keys = {**keys, "baseline": alone.output_dir}
    for message, changes in {
        "paint had other training rows": {"max_train_samples": 9},
        "paint had other dev rows": {"max_eval_samples": 2},
        "writer had other dev rows, or other keys": {"clients": [paint, {**writer, "num_beams": 3}]},
        "paint had other encoder_layers": {"encoder_layers": 1},
        "paint had another starting model": {"model_name_or_path": write_model(tmp_path / "other", seed=1)},
        "another copy_cross_attention": {"copy_cross_attention": True},
        "paint had another task": {"clients": [{**writer, "name": "paint"}, asker]},
        "no scores of client third": {"clients": [paint, {**paint, "name": "third"}]},
        "holds no finished run": {"baseline": tmp_path},
        "baseline is output_dir": {"baseline": tmp_path / "run"},
        "With rounds=0 there are no scores": {"method": "atc", "rounds": 0},
    }.items():
        refuses(message, keys, tmp_path / "run", **changes)


def test_a_baseline_must_be_a_whole_isolated_run_and_an_older_one_can_be_completed(keys, alone, tmp_path):
    copy = shutil.copytree(alone.output_dir, tmp_path / "copy")
    stored = results(copy)
    for message, edited in {
        "its method is not isolated": {**stored, "method": "atc"},
        "paint missed some rounds": {**stored, "rounds_missed": {"paint": 1}},
        "Run that run's command again": {name: value for name, value in stored.items() if name != "setups"},
    }.items():
        (copy / "all_results.json").write_text(json.dumps(edited))
        refuses(message, keys, tmp_path / "run", baseline=copy)
    federate(**keys, method="isolated", output_dir=copy)
    assert results(copy) == stored


def test_rows_in_memory_train_as_their_files_do(keys, alone, tmp_path):
    data = {"train": rows("classification", 11, 0), "dev": rows("classification", 5, 11)}
    clients = [{"name": "paint", "task": "classification", "dataset_name_or_path": data}]
    found = federate(keys, clients=clients, method="isolated", output_dir=tmp_path)
    assert found.scores == {"paint": alone.scores["paint"]}


def test_a_mistake_in_the_call_is_named(keys, tmp_path):
    refuses("'round' is not a setting. Did you mean 'rounds'", keys, tmp_path, round=3)
    refuses("clients must be a list such as", keys, tmp_path, clients="paint")


def test_a_baseline_whose_decoder_started_as_under_the_first_release_is_refused(keys, alone, tmp_path):
    copy = shutil.copytree(alone.output_dir, tmp_path / "copy")
    (path,) = copy.glob("checkpoint-*/manifest.json")
    manifest = json.loads(path.read_text())
    del manifest["run"]["decoder_head"]
    path.write_text(json.dumps(manifest))
    federate(**keys, method="isolated", output_dir=copy)
    refuses("writer had a decoder whose head started otherwise", keys, tmp_path / "run", baseline=copy)
