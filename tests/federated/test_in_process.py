"""Whole runs in one process, seen through their messages and their files."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_trainers import UserError, load_model, load_tokenizer
from paddle_trainers.cli.main import main
from paddle_trainers.federated.messages import Message
from paddle_trainers.federated.model import ATCModel
from paddle_trainers.federated.stored import read_state
from paddle_trainers.framework import paddle
from paddle_trainers.metrics import TextScores
from tests.federated.support import TASKS, at, federate, final_weights, rows, server_models, write_config
from tests.runs import finetune, json_lines, results

PRIVATE = {"assign": ["classifier"], "tune": ["classifier", "encoder.pooler", "decoder", "contrast_head"]}
SAMPLE = Path(__file__).parent / "format_1"


def events(output, stage, number):
    log = json_lines(output / "metrics.jsonl")
    return {event["client"]: event for event in log if (event["stage"], event["round"]) == (stage, number)}


def assert_same_run(first, second):
    assert final_weights(first) == final_weights(second) != {}
    assert json_lines(first / "metrics.jsonl") == json_lines(second / "metrics.jsonl")
    assert results(first) == results(second)


def test_no_private_parameter_and_no_text_is_in_any_message(whole):
    last = {name: whole.output / "clients" / name / "tune/checkpoint-3/private.safetensors" for name in TASKS}
    private = [array for path in last.values() for array in load_file(str(path)).values()]
    assert {name.split(".")[0] for name in load_file(str(last["paint"]))} == {
        part.split(".")[0] for part in PRIVATE["tune"]
    }
    kinds = set()
    for _, request, reply in whole.log:
        for message in (request, reply):
            assert not re.search(r"\b(red|green|blue|pub|river)\b", json.dumps(message.values))
            for name, array in message.arrays.items():
                kinds.add((request.values["action"], message is reply, name.split("/")[0]))
                assert not any(part in name for part in PRIVATE[request.values["stage"]]), name
                if request.values["stage"] == "tune" and array.any():  # nor under another name
                    assert not any(np.array_equal(array, secret) for secret in private), name
    from_clients = {(action, kind) for action, is_reply, kind in kinds if is_reply}
    assert from_clients == {("train", "delta"), ("hand_over", "states"), ("prepare", "vectors")}


@pytest.mark.parametrize(("stage", "logged"), [("assign", "assign"), ("tune", "contrast")])
def test_the_next_rounds_weights_follow_from_the_messages(whole, stage, logged):
    requests, replies = whole.find("train", stage, 2)
    following, _ = whole.find("train", stage, 3)
    flat = {name: np.concatenate([x.ravel() for x in reply.arrays.values()]) for name, reply in replies.items()}
    cosines = {
        (a, b): flat[a] @ flat[b] / np.linalg.norm(flat[a]) / np.linalg.norm(flat[b])
        for a in flat
        for b in flat
        if a != b
    }
    for name, event in events(whole.output, logged, 2).items():
        pair = max((pair for pair in cosines if stage == "assign" or pair[0] == name), key=cosines.get)
        group = event["group"]
        assert set(group) == (set(pair) if name in pair else {name})
        for key, array in requests[name].group("weights").items():
            mix = np.mean([replies[other].group("delta")[key] for other in group], axis=0)
            assert np.allclose(following[name].group("weights")[key], array + mix, atol=1e-6)


def test_assign_gives_all_clients_one_task_a_round(whole):
    tasks = [{x.values["task"] for x in whole.find("train", "assign", number)[0].values()} for number in (1, 2, 3)]
    assert tasks[0] == {"mlm"}
    assert {"denoise"} in tasks
    assert all(len(task) == 1 for task in tasks)


def test_the_synthetic_set_is_sent_once_and_follows_from_the_assign_models(whole, bert):
    handed, replies = whole.find("hand_over", "assign", 1)
    first, _ = whole.find("train", "tune", 1)
    assert [request.values["round"] for _, request, _ in whole.log if request.group("synthetic")] == [1, 1, 1]
    model = ATCModel(str(bert))
    synthetic = first["paint"].group("synthetic")
    model.load_arrays(handed["paint"].group("weights"))
    ids = load_tokenizer(bert)(rows("classification", 1, 0)[0]["text"])["input_ids"]
    encoded = model.encoder(paddle.to_tensor([ids]), use_cache=False, return_dict=False)[0][0].numpy()
    states = replies["paint"].arrays["states"]
    assert len(states) == 8
    assert np.allclose(states[0, : len(ids)], encoded, atol=1e-5)
    assert not states[0, len(ids) :].any()
    firsts = np.array([reply.arrays["states"][0, 0] for reply in replies.values()])
    assert any(np.allclose(synthetic["states"][0, 0], (firsts.sum(axis=0) + own) / 4, atol=1e-6) for own in firsts)
    heads = [name for name in handed["paint"].group("weights") if name.startswith("mlm_head")]
    model.load_arrays({name: np.mean([x.group("weights")[name] for x in handed.values()], axis=0) for name in heads})
    assert (
        model.mlm_head(paddle.to_tensor(synthetic["states"][3])).argmax(axis=1).numpy() == synthetic["tokens"][3]
    ).all()


def test_contrast_starts_from_assign_on_both_sides(whole):
    for name, request in whole.find("train", "tune", 1)[0].items():
        assigned = load_file(str(whole.output / "assign" / f"{name}.safetensors"))
        assert all(np.array_equal(array, assigned[key]) for key, array in request.group("weights").items())
        if name != "writer":  # the contrastive term does not reach the decoder's own head
            own = load_file(str(whole.output / "clients" / name / "tune/checkpoint-3/private.safetensors"))
            assert np.array_equal(own["decoder.head.bias"], assigned["decoder.head.bias"])
            assert own["decoder.head.bias"].any()


def test_peers_are_the_last_rounds_neighbours_and_the_rest(whole):
    assert not whole.find("prepare", "tune", 1)[0]
    assert all("contrastive_loss" not in event for event in events(whole.output, "contrast", 1).values())
    vectors = {name: reply.arrays["vectors"] for name, reply in whole.find("prepare", "tune", 3)[1].items()}
    for name, request in whole.find("train", "tune", 3)[0].items():
        _, near = events(whole.output, "contrast", 2)[name]["group"]
        (far,) = set(TASKS) - {name, near}
        peers = request.group("peers")
        assert np.array_equal(peers["positives"], [vectors[near]])
        assert np.array_equal(peers["negatives"], [vectors[far]])
        assert events(whole.output, "contrast", 3)[name]["contrastive_loss"] > 0


def test_results_line_files_and_the_report(whole):
    found = results(whole.output)
    output = whole.output
    lines = {
        (kind, name): (output / kind / f"{name}.txt").read_text().splitlines()
        for kind in ("pred", "src", "tgt")
        for name in TASKS
    }
    assert list(found["clients"]) == list(TASKS)
    assert {len(texts) for texts in lines.values()} == {5}
    assert lines["src", "paint"] == [" ".join(row["text"].split()) for row in rows("classification", 5, 11)]
    for name, score in (("paint", "eval_accuracy"), ("asker", "eval_exact_match")):
        assert found["clients"][name][score] == np.mean(np.array(lines["pred", name]) == lines["tgt", name])
    scores = TextScores("auto", True)
    for pair in zip(lines["pred", "writer"], lines["tgt", "writer"], strict=True):
        scores.add(*pair)
    assert found["clients"]["writer"]["eval_rouge1"] == scores.result()["rouge1"]
    assert "[" not in "".join(lines["pred", "writer"])
    for name in TASKS:
        own = [entry for entry in whole.log if entry[0] == name and entry[1].values["action"] != "describe"]
        assert found["bytes_sent"][name] == sum(reply.size for *_, reply in own) > 50_000
        assert found["bytes_received"][name] == sum(request.size for _, request, _ in own)
    page = (output / "report.html").read_text()
    for text in ("classification: eval_accuracy", "span_qa: eval_f1", "seq2seq: eval_rougel", "Contrastive loss"):
        assert len(re.search(rf'<b>{text}</b>.*?points="(.*?)"', page, re.DOTALL)[1].split()) == (
            2 if "loss" in text else 3
        )
    cells = re.search(r"<td>contrast round 2</td>(.*?)</tr>", page)[1]
    assert re.findall("<td>(.*?)</td>", cells)[:3] == [x["group"][1] for x in events(output, "contrast", 2).values()]
    assert f"<td>{found['bytes_sent']['paint'] / 1e3:.4g} kB</td>" in page
    assert "<script" not in page


def test_a_clients_model_serves_the_other_commands(whole, settings, tmp_path):
    for client in settings["clients"][:2]:
        given = {key: client[key] for key in ("task", "dataset_name_or_path")} | {"do_eval": True, "threads": 1}
        run = finetune(
            given,
            model_name_or_path=whole.output / "clients" / client["name"] / "model",
            output_dir=tmp_path / client["name"],
        )
        assert results(run)["eval_loss"] == pytest.approx(
            results(whole.output)["clients"][client["name"]]["eval_loss"], rel=1e-5
        )
    folder = whole.output / "clients/writer"
    own = server_models(whole.output)["writer"]
    own |= load_file(str(folder / "tune/checkpoint-3/private.safetensors"))
    loaded = ATCModel(str(folder / "model"), parts=["decoder"]).arrays()
    assert all(np.array_equal(array, own[name]) for name, array in loaded.items())
    assert not load_model(folder / "model").heads


def test_a_run_stopped_again_and_again_ends_as_the_unbroken_one(whole, settings):
    stops = [("train", "assign", 1), ("train", "assign", 3), ("hand_over", "assign", 1), ("train", "tune", 1)]
    for stop in [*stops, ("prepare", "tune", 2), ("evaluate", "tune", 2), ("evaluate", "tune", 3)]:

        def interrupt(name, request, reply, stop=stop):
            if name == "asker" and at(request, *stop):
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            federate(settings, interrupt)
    wire = federate(settings)
    assert {request.values["action"] for _, request, _ in wire.log} == {"describe", "evaluate"}
    assert_same_run(wire.output, whole.output)
    federate(settings, lambda name, *_: name == "paint" and "it is away")
    assert results(wire.output)["clients"] == results(whole.output)["clients"]


def test_a_run_that_stores_few_rounds_repeats_the_others_and_ends_the_same(whole, settings):
    def interrupt(name, request, reply):
        if name == "asker" and at(request, "train", "tune", 3):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        federate(settings, interrupt, save_rounds=5)
    output = Path(settings["output_dir"])
    stored = sorted(str(path.relative_to(output)) for path in output.glob("clients/paint/*/checkpoint-*"))
    assert stored == [
        f"clients/paint/{name}" for name in ("assign/checkpoint-3", "tune/checkpoint-0", "tune/checkpoint-3")
    ]
    wire = federate(settings, save_rounds=2)
    assert wire.find("train", "tune", 1)[0]
    assert not wire.find("train", "assign", 3)[0]
    assert_same_run(output, whole.output)


def test_contrast_alone_from_an_earlier_assign_run(whole, settings, tmp_path):
    assigned = federate(settings, rounds=0).output
    assert set(results(assigned)["clients"]["paint"]) == {"loss", "accuracy"}
    later = {**settings, "output_dir": str(tmp_path / "later"), "atc_load_from": str(assigned)}
    with pytest.raises(UserError, match="encoder_layers was 'unset' and is now 1"):
        federate(later, encoder_layers=1)
    wire = federate(later)
    assert not wire.find("train", "assign", 1)[0]
    assert final_weights(wire.output) == final_weights(whole.output)


def test_the_private_lists_are_settings(settings, tmp_path):
    short = {**settings, "assign_rounds": 1, "assign_tasks": ["denoise"], "rounds": 2, "eval_rounds": 2}
    wire = federate(short, private=["classifier"], contrast_length=4)
    assert wire.find("hand_over", "assign", 1)[1]["paint"].arrays["states"].shape == (8, 4, 16)
    assert wire.find("train", "tune", 2)[1]["paint"].group("delta")["contrast_head.1.weight"].any()
    assert {name.split(".")[0] for name in wire.find("prepare", "tune", 2)[0]["paint"].group("weights")} == {
        "decoder",
        "contrast_head",
    }
    assert not wire.find("evaluate", "tune", 1)[0]
    wire = federate(short, output_dir=str(tmp_path / "own"), assign_private=["classifier", "decoder"], rounds=1)
    assert not any("decoder" in name for _, *pair in wire.log for message in pair for name in message.arrays)
    before, after = (
        load_file(str(wire.output / f"clients/paint/{stage}/checkpoint-1/private.safetensors"))
        for stage in ("assign", "tune")
    )
    assert np.array_equal(before["decoder.head.bias"], after["decoder.head.bias"])
    assert after["decoder.head.bias"].any()


def test_bf16_follows_float32(settings, tmp_path):
    settings |= {"method": "fedavg", "rounds": 1}
    exact = federate(settings)
    rounded = federate(settings, bf16=True, output_dir=str(tmp_path / "bf16"))
    exact, rounded = (
        [line["eval_loss"] for line in json_lines(wire.output / "metrics.jsonl") if "eval_loss" in line]
        for wire in (exact, rounded)
    )
    assert len(exact) == len(TASKS)
    assert rounded == pytest.approx(exact, rel=0.01)
    assert rounded != exact


def test_fedavg_keeps_one_model_even_for_a_client_that_is_away(settings):
    wire = federate(
        settings,
        lambda name, request, _: name == "asker" and at(request, "train", "tune", 2) and "it is away",
        method="fedavg",
        rounds=2,
    )
    requests, replies = wire.find("train", "tune", 2)
    models = server_models(wire.output)
    assert {request.values["action"] for _, request, _ in wire.log} == {"describe", "train", "evaluate"}
    for key, array in requests["paint"].group("weights").items():
        mean = np.mean([array + replies[name].group("delta")[key] for name in ("paint", "writer")], axis=0)
        assert key.startswith("encoder.e")
        assert all(np.allclose(model[key], mean, atol=1e-6) for model in models.values())


def test_isolated_sends_no_array_and_does_not_depend_on_the_others(settings, tmp_path):
    together = federate(settings, method="isolated", do_predict=True)
    alone = federate(settings, method="isolated", clients=settings["clients"][2:], output_dir=str(tmp_path / "alone"))
    assert not any(message.arrays for _, *pair in together.log for message in pair)
    assert final_weights(alone.output).items() < final_weights(together.output).items()
    assert "test_f1" in results(together.output)["clients"]["asker"]
    assert (together.output / "tgt/paint.txt").read_text() == "green\nblue\nred\n"


KEY = "delta/encoder.embeddings.layer_norm.bias"
BAD_UPDATES = {
    f"it lacks {KEY}": lambda m: Message(m.values, {name: x for name, x in m.arrays.items() if name != KEY}),
    "it holds the unknown delta/<b>": lambda m: Message(m.values, {**m.arrays, "delta/<b>": m.arrays[KEY]}),
    "is float32 [1], and must be float32 [16]": lambda m: Message(m.values, {**m.arrays, KEY: m.arrays[KEY][:1]}),
    "is int64 [16]": lambda m: Message(m.values, {**m.arrays, KEY: np.arange(16)}),
    "not finite": lambda m: Message(m.values, {**m.arrays, KEY: np.full(16, np.nan, "f")}),
    "examples must be a whole number from 1 to 4": lambda m: Message({**m.values, "examples": 5}, m.arrays),
    "its score loss is not a finite number": lambda m: Message({**m.values, "scores": {"loss": np.inf}}, m.arrays),
}


def test_a_bad_update_is_rejected_by_name_and_leaves_no_trace(settings, tmp_path, capsys):
    short = {**settings, "method": "fedavg", "rounds": len(BAD_UPDATES) + 1, "local_steps": 1, "eval_rounds": 99}
    short["clients"] = settings["clients"][:2]
    spoilers = dict(enumerate(BAD_UPDATES.values(), 1))

    def spoil(name, request, reply):
        if name == "asker" and request.values["action"] == "train" and request.values["round"] in spoilers:
            return spoilers[request.values["round"]](reply)

    rejected = federate(short, spoil).output
    lines = [line for line in capsys.readouterr().out.splitlines() if "left out" in line]
    assert all("client asker" in line and text in line for text, line in zip(BAD_UPDATES, lines, strict=True))
    silent = federate(short, lambda *entry: spoil(*entry) and "it is away", output_dir=str(tmp_path / "silent")).output
    assert final_weights(rejected) == final_weights(silent)
    assert results(rejected)["rounds_missed"] == {"paint": 0, "asker": len(BAD_UPDATES)}
    assert "delta/&lt;b&gt;" in (rejected / "report.html").read_text()


def test_a_client_can_miss_any_exchange_and_return(settings):
    missed = {"paint": ("train", "assign", 2), "asker": ("hand_over", "assign", 1), "writer": ("prepare", "tune", 2)}
    wire = federate(settings, lambda name, request, _: at(request, *missed[name]) and "it was late", fresh=True)
    assert results(wire.output)["rounds_missed"] == {"paint": 1, "asker": 1, "writer": 1}
    before, after = (wire.find("train", "assign", number)[0]["paint"] for number in (2, 3))
    assert after.values["last"] == 1
    assert all(np.array_equal(x, after.arrays[name]) for name, x in before.arrays.items())
    assert wire.find("hand_over", "assign", 2)[1]["asker"].arrays == {}
    assert {name: bool(x.group("synthetic")) for name, x in wire.find("train", "tune", 2)[0].items()} == {
        "paint": False,
        "asker": True,
    }
    assert events(wire.output, "contrast", 2)["writer"]["left_out"] == "prepare: it was late"
    assert all(
        "eval_loss" in event and len(event["group"]) == 2 for event in events(wire.output, "contrast", 3).values()
    )


def test_a_round_without_any_client_stops_the_run(settings):
    with pytest.raises(UserError, match="No client took part in assign round 1.*resume"):
        federate(settings, lambda _, request, reply: request.values["action"] == "train" and "it is away")


def test_another_runs_folder_is_kept_unless_overwriting_is_asked_for(whole, settings, capsys):
    output = Path(shutil.copytree(whole.output, settings["output_dir"]))
    for change, text in (
        (["--local_steps", "3"], "local_steps was 2 and is now 3"),
        (["--max_train_samples", "9"], "train_data was"),
    ):
        assert main(["federate", write_config(settings), *change]) == 2
        assert text in capsys.readouterr().err
    shutil.rmtree(output / "clients/paint")
    assert main(["federate", write_config(settings)]) == 2
    assert re.search("Client paint: Its stored state .* is missing", capsys.readouterr().err)
    assert results(output) == results(whole.output)
    federate(settings, method="isolated", rounds=1, overwrite_output_dir=True)
    assert sorted(str(path.relative_to(output)) for path in output.glob("**/checkpoint-*")) == [
        "checkpoint-1",
        *(f"clients/{name}/tune/checkpoint-1" for name in sorted(TASKS)),
    ]
    assert not (output / "assign").exists()


def test_a_federation_replaces_no_input_and_no_file_of_the_users(whole, settings, tmp_path):
    copy = shutil.copytree(whole.output, tmp_path / "copy")
    model = copy / "clients/paint/model"
    with pytest.raises(UserError, match="would replace the model"):
        federate(settings, output_dir=str(copy), model_name_or_path=str(model), overwrite_output_dir=True)
    (tmp_path / "mine/src").mkdir(parents=True)
    (tmp_path / "mine/src/paint.txt").write_text("mine")
    with pytest.raises(UserError, match=r"paint\.txt is not from a run"):
        federate(settings, output_dir=str(tmp_path / "mine"))
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    with pytest.raises(UserError, match="does not match its checksum"):
        load_model(model)


def test_a_run_stored_in_format_1_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLE, tmp_path / "sample"))
    assert main(["federate", "run.json"]) == 0
    for name, scores in json.loads((SAMPLE / "scores.json").read_text()).items():
        assert results(Path("run"))["clients"][name]["eval_loss"] == pytest.approx(scores["eval_loss"], rel=1e-3)
    (tmp_path / "federation.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="newer paddle-trainers"):
        read_state(tmp_path)


def test_a_client_may_mix_sources(settings, tmp_path):
    first, *others = settings["clients"]
    sources = [{"path": first["dataset_name_or_path"], "name": name, "weight": len(name)} for name in ("a", "bb")]
    run = federate(settings, method="fedavg", rounds=1, clients=[{**first, "dataset_name_or_path": sources}, *others])
    scores = results(run.output)["clients"][first["name"]]
    assert scores["eval_a_loss"] == scores["eval_bb_loss"] == pytest.approx(scores["eval_loss"])
