"""Models by their names on the Hub, which a server on the loopback interface stands in for."""

import json
import os
import shutil
from unittest import mock

import numpy as np
import pytest
from huggingface_hub import constants, file_download, snapshot_download

from paddle_trainers import UserError, load_model, load_tokenizer
from paddle_trainers.cli.main import main
from paddle_trainers.framework import paddle
from paddle_trainers.models import downloads
from tests import runs, tiny
from tests.faults import assert_same_run, stop_at
from tests.models.fake_hub import FakeHub

NAME = "org/tiny"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = FakeHub()
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    assert file_download.hf_hub_url(NAME, "config.json").startswith(server.url)
    monkeypatch.setattr(downloads, "cache_folder", lambda name: tmp_path / "ours" / name)
    monkeypatch.setattr(downloads, "RETRY_WAITS", (0, 0, 0))
    monkeypatch.setattr(downloads, "TIMEOUT_IF_CACHED", 1)
    monkeypatch.chdir(tmp_path)
    yield server
    server.close()


@pytest.fixture
def first(hub, tiny_llama):
    return hub.push(NAME, tiny_llama)


@pytest.fixture
def push_second(hub, tmp_path):
    def push():
        downloads._asked.clear()  # as in another process
        return hub.push(NAME, tiny.write_model(tmp_path / "second", seed=1))

    return push


def logits(model):
    return model(paddle.to_tensor([[5, 6, 7]]))[0].numpy()


def test_a_cached_model_loads_with_no_request(hub, first, push_second, tiny_llama, capsys):
    model = load_model(NAME)
    assert (model.base_name, model.base_revision) == (NAME, first)
    np.testing.assert_array_equal(logits(model), logits(load_model(tiny_llama)))
    push_second()
    hub.requests.clear()
    assert load_model(NAME).base_revision == load_model(NAME, revision=first).base_revision == first
    assert load_tokenizer(NAME).eos_token == "</s>"
    assert hub.requests == []
    assert capsys.readouterr().err == ""


def test_a_branch_moves_on_only_with_its_weights(hub, first, push_second):
    load_model(NAME)
    second = push_second()
    load_tokenizer(NAME, revision="main")
    assert load_model(NAME).base_revision == first
    assert load_model(f"{NAME}@main").base_revision == second
    assert load_model(NAME).base_revision == second


def test_a_stalled_hub_does_not_hold_up_a_cached_model(hub, first, push_second, capsys):
    snapshot_download(NAME, endpoint=hub.url)  # as another program leaves the cache
    capsys.readouterr()
    hub.requests.clear()
    hub.faults = ["stall"] * 9
    assert load_model(NAME).base_revision == first
    assert len(hub.requests) == 1
    assert capsys.readouterr().err == ""
    assert load_model(NAME, revision="main").base_revision == first
    assert f"the cached commit is used: {first}" in capsys.readouterr().err


def test_files_that_another_program_left_out_are_fetched(hub, first):
    snapshot_download(NAME, endpoint=hub.url, allow_patterns=["config.json", "*.safetensors"])
    assert load_tokenizer(NAME).eos_token == "</s>"


@pytest.mark.parametrize("answered", [0, 1], ids=["the list", "a file"])
@pytest.mark.parametrize("fault", [(429, {"Retry-After": "0"}), (503, {})], ids=str)
def test_a_passing_fault_is_tried_again(hub, first, fault, answered):
    hub.faults = [None] * answered + [fault] * 2
    assert load_model(NAME).base_revision == first
    assert not hub.faults


GATED = {"X-Error-Code": "GatedRepo", "X-Error-Message": "You are not in the authorized list."}


@pytest.mark.parametrize(
    ("name", "faults", "message"),
    [
        (NAME, [(429, {})] * 4, "limits your requests"),
        (NAME, ["stall"] * 4, "timed out.*Check the name and the network"),
        (NAME, [None, *[(403, GATED)] * 9], r"not in the authorized list\.\)\. It is gated\. Accept its licence"),
        (NAME, [None, *[(401, GATED)] * 9], "It is gated.*set HF_TOKEN"),
        (f"{NAME}@v9", [], "does not have the revision 'v9'"),
        ("org/absent", [], "Check the name; a private model needs HF_TOKEN"),
    ],
)
def test_a_refusal_keeps_its_reason(hub, first, monkeypatch, name, faults, message):
    if "stall" in faults:
        monkeypatch.setattr(downloads, "TIMEOUT", 0.1)
    hub.faults = list(faults)
    with pytest.raises(UserError, match=message):
        load_model(name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "qwen3_moe", "num_experts": 4}, "a mixture of experts"),
        ({"model_type": "falcon"}, "'falcon' model.*Choose a model of one of these types"),
        ({"hidden_act": "xielu"}, "asks for hidden_act='xielu'"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_fetched(hub, tmp_path, settings, message):
    folder = tiny.write_model(tmp_path / "other")
    (folder / "config.json").write_text(json.dumps({**tiny.CONFIG, **settings, "transformers_version": "5.0"}))
    hub.push(NAME, folder)
    with pytest.raises(UserError, match=message):
        load_model(NAME)
    assert not any(path.endswith(".safetensors") for path in hub.requests)


def test_a_mistyped_local_path_does_not_go_to_the_hub(hub, tiny_llama, tmp_path):
    commit = hub.push("output/mnie", tiny_llama)
    (tmp_path / "output" / "mine").mkdir(parents=True)
    with pytest.raises(UserError, match="'output/mnie' does not exist.*Did you mean 'output/mine'"):
        load_model("output/mnie")
    assert hub.requests == []
    assert load_model("output/mnie@main").base_revision == commit


def test_a_revision_for_a_local_model_is_refused(tiny_llama):
    with pytest.raises(UserError, match="is for a model on the Hub"):
        load_model(tiny_llama, revision="main")
    with pytest.raises(UserError, match="not a branch, a tag or a commit"):
        load_model(NAME, revision="../../elsewhere")


def test_pdparams_load_and_bin_files_are_explained(hub, tiny_llama, tmp_path):
    model = load_model(tiny_llama)
    model.save_pretrained(str(tmp_path / "paddle"))
    hub.push("org/paddle", tmp_path / "paddle")
    np.testing.assert_array_equal(logits(load_model("org/paddle")), logits(model))

    folder = tiny.write_model(tmp_path / "pickled")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    hub.push("org/pickled", folder)
    with pytest.raises(UserError, match="are pickles and are not read"):
        load_model("org/pickled")
    assert not any(path.endswith(".bin") for path in hub.requests)


@pytest.mark.parametrize("trained", [{}, {"lora": True}, {"adapter": "seq_bn"}], ids=["whole", "lora", "adapter"])
def test_a_run_records_its_commit_and_loads_by_its_own_name_on_the_hub(hub, first, push_second, job, trained, tmp_path):
    run = runs.finetune(job | trained, model_name_or_path=NAME, max_steps=2, save_steps=1)
    assert json.loads((run / "training_args.json").read_text())["revision"] == first
    expected = logits(load_model(run))
    hub.push("me/tuned", run)
    push_second()
    shutil.rmtree(constants.HF_HUB_CACHE)
    np.testing.assert_array_equal(logits(load_model("me/tuned")), expected)
    assert not any("checkpoint-" in path for path in hub.requests)
    assert main(["generate", "me/tuned", "--prompt", "a"]) == 0
    if "adapter" not in trained:  # transformers lacks their layers
        assert main(["export", "me/tuned", "--to", str(tmp_path / "exported")]) == 0
        np.testing.assert_allclose(logits(load_model(tmp_path / "exported")), expected, atol=1e-5)


def test_a_run_resumes_on_its_own_commit_on_another_machine(hub, first, push_second, job, tmp_path):
    job |= {"model_name_or_path": NAME, "lora": True}
    whole = runs.finetune(job, output_dir=tmp_path / "whole")
    stop_at(2, job)
    push_second()
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert_same_run(runs.finetune(job), whole)


def test_a_run_of_a_branch_resumes_on_its_own_commit(hub, first, push_second, job, tmp_path, capsys):
    job |= {"model_name_or_path": NAME, "revision": "main", "lora": True}
    whole = runs.finetune(job, output_dir=tmp_path / "whole")
    stop_at(2, job)
    push_second()
    assert_same_run(runs.finetune(job), whole)
    assert f"resumes on the commit that it began with, {first}. main is another" in capsys.readouterr().err
    assert load_model(NAME).base_revision == first


def test_a_run_of_a_branch_moves_the_cache_to_its_newest_commit(hub, first, push_second, job):
    load_model(NAME)
    second = push_second()
    runs.finetune(job, model_name_or_path=NAME, revision="main", max_steps=1)
    assert load_model(NAME).base_revision == second


def test_revision_names_the_base_of_a_lora_run_that_records_none(hub, first, push_second, job, tmp_path):
    run = runs.finetune(job, model_name_or_path=NAME, lora=True, max_steps=1)
    expected = logits(load_model(run))
    assert main(["export", str(run), "--to", "peft", "--adapter"]) == 0
    settings = json.loads((tmp_path / "peft" / "adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == (NAME, first)

    push_second()
    with pytest.raises(UserError, match=f"Use the model that it was trained on: {NAME}@{first}"):
        load_model(run, revision="main")

    settings = json.loads((run / "lora_config.json").read_text())
    del settings["revision"]
    (run / "lora_config.json").write_text(json.dumps(settings))
    load_model(NAME, revision="main")
    with pytest.raises(UserError, match="trained on other weights"):
        load_model(run)
    np.testing.assert_array_equal(logits(load_model(run, revision=first)), expected)


def test_a_hub_cache_that_cannot_be_written_gives_way_to_ours(hub, first, tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "file/hf"))
    with mock.patch.dict(os.environ, PADDLE_TRAINERS_CACHE=""), pytest.raises(UserError, match="Set HF_HOME"):
        load_model(NAME)
    with mock.patch.dict(os.environ, PADDLE_TRAINERS_CACHE=str(tmp_path / "ours")):
        model = load_model(NAME)
    np.testing.assert_array_equal(logits(model), logits(load_model(tiny_llama)))
