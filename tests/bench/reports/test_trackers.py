import json

import pytest

from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.reports.trackers import tracker_files
from paddle_trainers.cli.main import main
from tests.bench.fakes import log_text, write_runs


def files_of(folder, label="candidate", ranks=1, **settings):
    config = {"model_name_or_path": "org/tiny", "per_device_train_batch_size": 8, **settings}
    return tracker_files([RunGroup(label, write_runs(folder, [0.5, 1.5], record={"config": config, "ranks": ranks}))])


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"lora": False}, "tiny"),
        ({"lora": True}, "tiny lora"),
        ({"lora": True, "weight_quantize_algo": "nf4"}, "tiny lora nf4"),
        ({"adapter": "seq_bn"}, "tiny seq_bn"),
        ({"lora": True, "label": "lora=true,ranks=1"}, "tiny lora=true,ranks=1"),
    ],
)
def test_each_way_to_train_a_model_has_its_own_series(tmp_path, settings, name):
    files = files_of(tmp_path, **settings)
    assert files["github-memory.json"][0]["name"] == f"{name} peak_memory_mb"
    assert list(files["bencher.json"]) == [name]


def test_bencher_gets_the_same_measures_in_both_versions(tmp_path):
    files = files_of(tmp_path)
    measures = files["bencher.json"]["tiny"]
    assert files["bencher-v1.json"] == {"tiny": [{"parameters": {}, "measures": measures}]}
    assert measures["ips"]["lower_value"] == 0


@pytest.mark.parametrize(
    ("settings", "layout", "mode"),
    [
        ({"tensor_parallel_degree": -1, "sharding": []}, "DP", "DP"),
        ({"tensor_parallel_degree": 2}, "DP2-MP2-PP1", "Collective"),
        ({"sharding": ["stage2"], "sharding_parallel_degree": -1}, "DP1-MP1-PP1-Sharding4", "Collective"),
    ],
)
def test_tipc_names_the_layout(tmp_path, settings, layout, mode):
    result = files_of(tmp_path, ranks=4, **settings)["tipc.json"]
    assert (result["model_name"], result["run_mode"]) == (f"tiny_bs8_fp32_{layout}", mode)


def test_tipc_counts_the_nodes_of_a_record(tmp_path):
    [run] = write_runs(tmp_path, [1], record={"ranks": 32})
    run.record["nodes"] = 4
    assert tracker_files([RunGroup("job", [run])])["tipc.json"]["device_num"] == "N4C32"


def test_a_log_without_memory_gives_no_empty_list(tmp_path):
    (tmp_path / "job.log").write_text(log_text())
    (tmp_path / "github-memory.json").write_text("[]")
    assert main(["bench", "report", str(tmp_path)]) == 0
    assert not (tmp_path / "github-memory.json").exists()
    assert json.loads((tmp_path / "github-speed.json").read_text())[0]["name"] == "training ips"
