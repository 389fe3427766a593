import shutil
from pathlib import Path

from paddle_trainers import data
from paddle_trainers.data.io import cache


def test_a_change_to_any_module_of_data_gives_another_cache_entry(tmp_path, monkeypatch):
    def build(writer):
        writer.add(values=[1])
        return {}

    def entry():
        return cache.cached_rows("key", {"values": "q"}, build).folder

    package = Path(data.__file__).parent
    assert package == cache._DATA_PACKAGE
    copy = shutil.copytree(package, tmp_path / "data", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache, "_DATA_PACKAGE", copy)
    entries = {entry()}
    assert entry() in entries
    modules = list(copy.rglob("*.py"))
    for module in modules:
        module.write_bytes(module.read_bytes() + b"\n")
        entries.add(entry())
    assert len(entries) == len(modules) + 1
