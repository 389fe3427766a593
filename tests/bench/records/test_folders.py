from paddle_trainers.bench.records.folders import find_groups, find_runs, run_folder_name, variant_folder_name
from tests.bench.fakes import log_text, write_runs


def test_a_folder_yields_each_run_once(tmp_path):
    write_runs(tmp_path, [1, 1])
    (tmp_path / "run-01" / "job.log").write_text(log_text())
    (tmp_path / "run-02" / "benchmark.json").rename(tmp_path / "renamed.json")
    (tmp_path / "plain.txt").write_text(log_text())
    (tmp_path / "notes.txt").write_text("nothing")
    (tmp_path / "tipc.json").write_text("{}")
    assert [run.source.name for run in find_runs(tmp_path)] == ["plain.txt", "renamed.json", "benchmark.json"]


def test_a_variants_label_comes_back_from_its_folders_name(tmp_path):
    label = "model_name_or_path=org/tiny,ranks=2"
    for number in (1, 2):
        folder = tmp_path / variant_folder_name(1, label) / run_folder_name(number)
        folder.mkdir(parents=True)
        (folder / "job.log").write_text(log_text())
    [group] = find_groups([tmp_path])
    assert group.label == label
    assert len(group.runs) == 2


def test_a_job_whose_label_is_taken_is_labelled_with_its_path(tmp_path):
    paths = [tmp_path / "old/job", tmp_path / "new/job"]
    for path in paths:
        write_runs(path)
    assert [group.label for group in find_groups(paths)] == ["job", str(paths[1])]
