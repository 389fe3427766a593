import math

from paddle_trainers import PrecisionCheck, doctor
from paddle_trainers.framework import paddle
from paddle_trainers.parallel import process
from tests import tiny


def test_it_returns_the_facts_that_it_prints(tiny_llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("paddle_trainers.kernels.rate.matmul_rate", lambda dtype: 1e9)  # which takes seconds
    with process.using_threads(process.default_threads() + 1):
        found = doctor(tiny_llama)
        assert process.threads_in_use() == found.threads + 1
    assert (found.fast_path, found.stock_reason, found.ranks, found.checks, found.ok) == (True, None, 1, [], True)
    assert paddle.__version__ in found.versions.values()
    assert f"threads           {found.threads}\n" in capsys.readouterr().out
    found = doctor(tiny.write_model(tmp_path, alibi=True))
    assert (found.fast_path, found.stock_reason) == (False, "the model's config sets alibi")


def test_a_gap_that_is_no_number_fails():
    check = PrecisionCheck("float32", {"loss": 0.1, "gradient": 0.3, "resume": math.nan}, 0.2, 1, 1)
    assert check.failures == ["gradient", "resume"]
