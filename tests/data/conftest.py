import pytest

from paddle_trainers import console
from paddle_trainers.storage import cache_folder


@pytest.fixture(autouse=True)
def fresh_cache_and_notices(tmp_path_factory, monkeypatch):
    """The kernels stay, since they take long to build."""
    kernels = cache_folder("kernels")
    kernels.mkdir(parents=True, exist_ok=True)
    cache = tmp_path_factory.mktemp("cache")
    (cache / "kernels").symlink_to(kernels.resolve())
    monkeypatch.setenv("PADDLE_TRAINERS_CACHE", str(cache))
    monkeypatch.setattr(console, "_noticed", set())
