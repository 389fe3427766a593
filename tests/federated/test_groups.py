"""FedAvg within groups, with and without the heads, and the variants of ATC."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_trainers import UserError
from paddle_trainers.cli.federate import parse
from paddle_trainers.data.io.cache import digest
from paddle_trainers.federated.client.handler import Client
from paddle_trainers.federated.messages import Message, Rejected, RequestValues
from paddle_trainers.federated.model import ATCModel
from paddle_trainers.models.head_spec import HeadSpec
from tests import tiny
from tests.federated.support import COLOURS, at, federate, final_weights, rows, server_models, write_config
from tests.runs import json_lines

GROUPS = {"paint": ["paint", "no_blue"], "writer": ["writer", "scribe"], "asker": ["asker"]}


@pytest.fixture
def grouped(settings, tmp_path):
    """Two groups of two, and a client by itself. `no_blue` has 7 rows, of two of the three classes."""
    paint, asker, writer = ({**client, "group": client["name"]} for client in settings["clients"])
    without_blue = [row for row in rows("classification", 10, 30) if row["label"] != "blue"]
    data = tiny.write_data(tmp_path / "no_blue", without_blue, rows("classification", 5, 11), [])
    no_blue = {**paint, "name": "no_blue", "dataset_name_or_path": str(data)}
    clients = [paint, no_blue, asker, writer, {**writer, "name": "scribe"}]
    return {**settings, "method": "fedavg", "rounds": 1, "clients": clients}


@pytest.mark.parametrize("share_heads", [False, True])
def test_each_group_keeps_the_mean_of_its_own_clients_models(grouped, bert, capsys, share_heads):
    wire = federate(grouped, share_heads=share_heads, labels=COLOURS)
    requests, replies = wire.find("train", "tune", 1)
    models = server_models(wire.output)
    assert [replies[name].values["examples"] for name in GROUPS["paint"]] == [8, 7]
    for first, group in GROUPS.items():
        examples = [replies[name].values["examples"] for name in group]
        for key, array in requests[first].group("weights").items():
            mean = np.average([array + replies[name].group("delta")[key] for name in group], 0, examples)
            assert all(np.allclose(models[name][key], mean, atol=1e-6) for name in group)
    assert "Client asker is the only one of its group" in capsys.readouterr().err

    parts = {name: {key.split(".")[0] for key in models[name]} - {"encoder"} for name in GROUPS}
    heads = {"paint": {"classifier"}, "writer": {"decoder"}, "asker": {"classifier"}}
    assert parts == (heads if share_heads else dict.fromkeys(GROUPS, set()))
    files = final_weights(wire.output)
    paint, no_blue = (files[f"clients/{name}/model/model.safetensors"] for name in GROUPS["paint"])
    assert (paint == no_blue) is share_heads
    if share_heads:
        head = HeadSpec("single_label", depth=1, pooling="cls", labels=tuple(COLOURS))
        own_start = ATCModel(str(bert), head, parts=[], seed=grouped["seed"]).arrays()
        sent = requests["no_blue"].group("weights")
        assert sent.keys() == own_start.keys()
        assert all(np.array_equal(sent[key], own_start[key]) for key in sent)
        assert not re.search(r"\b(red|green|blue)\b", json.dumps([reply.values for *_, reply in wire.log]))


def test_a_group_that_is_away_stays_as_it_was_and_a_resumed_run_keeps_its_groups(grouped):
    grouped |= {"clients": grouped["clients"][:3], "share_heads": True, "labels": COLOURS, "rounds": 2}
    wire = federate(grouped, lambda name, request, _: name == "asker" and at(request, "train", "tune", 1) and "away")
    before, after = (wire.find("train", "tune", number)[0]["asker"].arrays for number in (1, 2))
    assert all(np.array_equal(array, after[key]) for key, array in before.items())

    paint, no_blue, asker = grouped["clients"]
    with pytest.raises(UserError, match="task was 'span_qa with group=asker' and is now 'span_qa'"):
        federate(grouped, clients=[paint, no_blue, {**asker, "group": None}])
    with pytest.raises(UserError, match="method was 'fedavg with share_heads=True' and is now 'fedavg'"):
        federate(grouped, share_heads=False)


def test_heads_are_shared_only_between_clients_of_one_task_and_the_same_labels(grouped):
    paint, no_blue, asker, *_ = grouped["clients"]
    grouped |= {"share_heads": True, "clients": [paint, no_blue]}
    with pytest.raises(UserError, match="paint and no_blue have different labels"):
        federate(grouped)
    with pytest.raises(UserError, match="paint and no_blue have different labels"):  # as many, under other names
        federate(grouped, clients=[paint, {**no_blue, "labels": ["green", "red", "yellow"]}])
    with pytest.raises(UserError, match="Client paint: train has labels that the key labels lacks: 'blue'"):
        federate(grouped, labels=["red", "green"])
    with pytest.raises(UserError, match="paint has classification while asker has span_qa"):
        federate(grouped, clients=[paint, {**asker, "group": "paint"}])


def test_without_the_contrastive_term_no_states_are_sent_and_its_head_stays(whole, settings):
    settings |= {"atc_load_from": str(whole.output), "contrast_weight": 0, "rounds": 2}
    stopped = federate(settings, lambda name, request, _: name == "paint" and at(request, "train", "tune", 1) and "no")
    resumed = federate(settings)
    kinds = {key.split("/")[0] for _, request, reply in stopped.log + resumed.log for key in request.arrays}
    kinds |= {key.split("/")[0] for *_, reply in stopped.log if not isinstance(reply, str) for key in reply.arrays}
    assert kinds == {"weights", "delta"}
    events = json_lines(resumed.output / "metrics.jsonl")
    assert not any("contrastive_loss" in event for event in events)
    assert [len(event["group"]) for event in events if event["round"] == 2] == [2, 2, 2]
    head = "contrast_head.1.weight"
    first, last = (
        load_file(str(resumed.output / f"clients/writer/tune/checkpoint-{number}/private.safetensors"))[head]
        for number in (1, 2)
    )
    assert np.array_equal(first, last)


def test_neighbours_follow_the_updates_only_in_the_regrouping_rounds(whole, settings):
    def steer(name, request, reply):
        """paint's update is that of asker in round 1, and that of writer in round 2."""
        if request.values["action"] != "train":
            return None
        step = 1e-3 if name in ("paint", ("asker", "writer")[request.values["round"] - 1]) else -1e-3
        return Message(reply.values, {key: np.full_like(array, step) for key, array in reply.arrays.items()})

    keys = {"atc_load_from": str(whole.output), "rounds": 2, "eval_rounds": 2, "regroup_rounds": 1}
    events = json_lines(federate(settings, steer, **keys).output / "metrics.jsonl")
    assert [event["group"][1] for event in events if event["client"] == "paint"] == ["asker", "asker"]


def test_share_heads_is_reported_when_private_keeps_every_head(grouped, capsys):
    for private, is_reported in [(["classifier", "pooler", "decoder"], True), (["classifier"], False)]:
        parse([write_config(grouped, share_heads=True, private=private)])
        assert ("every head: share_heads" in capsys.readouterr().err) is is_reported


@pytest.mark.parametrize(
    ("keys", "action", "stage", "task"),
    [
        ({"method": "isolated"}, "train", "assign", "mlm"),
        ({"method": "fedavg"}, "train", "assign", "denoise"),
        ({"method": "fedavg"}, "hand_over", "assign", None),
        ({"contrast_weight": 0}, "prepare", "tune", None),
        ({"assign_tasks": ["mlm"]}, "train", "assign", "denoise"),
        ({"rounds": 0}, "train", "tune", None),
        ({}, "train", "assign", None),
        ({}, "train", "assign", "seq2seq"),
        ({}, "hand_over", "tune", None),
        ({}, "train", "elsewhere", None),
    ],
)
def test_a_client_refuses_a_request_that_its_settings_do_not_provide_for(settings, keys, action, stage, task):
    federation = parse([write_config(settings, **keys)])
    agreed = digest(federation.run.agreed(federation.clients["writer"]))
    request = RequestValues(action, stage, round=1, last=0, agreed=agreed, model="", task=task)
    with pytest.raises(Rejected, match="its settings do not provide for this request"):
        Client(federation, "writer").handle(request.to_message({}))


def test_a_client_that_is_left_out_between_stored_rounds_goes_on_from_the_last_of_them(grouped):
    def diverge(name, request, reply):
        if name == "paint" and any(at(request, "train", "tune", number) for number in (2, 6)):
            return Message(reply.values, {key: np.full_like(array, np.nan) for key, array in reply.arrays.items()})
        return None

    wire = federate(grouped, diverge, clients=grouped["clients"][:2], rounds=7, save_rounds=4, eval_rounds=7)
    assert [wire.find("train", "tune", number)[0]["paint"].values["last"] for number in (3, 7)] == [0, 4]
    assert [event["round"] for event in json_lines(wire.output / "metrics.jsonl") if event.get("left_out")] == [2, 6]
