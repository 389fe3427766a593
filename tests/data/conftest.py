import pytest

from paddle_trainers import console


@pytest.fixture(autouse=True)
def fresh_cache_and_notices(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(console, "_noticed", set())
