import hashlib
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models import safetensors_file, tensors
from paddle_trainers.models.tensors import assign, to_array
from paddle_trainers.models.weights import read_weights, same_values, sample_digest, write_weights

BF16 = ml_dtypes.bfloat16


def stored(folder, array):
    path = folder / "model.safetensors"
    write_weights(path, {"before": np.ones(3, np.float32), "matrix": array})
    return dict(read_weights([path], mapped=True))["matrix"]


def lazy_parameter(shape, dtype):
    with paddle.LazyGuard():
        return paddle.nn.Layer().create_parameter(list(shape), dtype=dtype)


@pytest.fixture
def small_strips(monkeypatch):
    monkeypatch.setattr(safetensors_file, "STRIP_BYTES", 1000)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("stored_type", [np.float32, BF16, np.float16])
def test_a_stored_matrix_arrives_converted_and_transposed(tmp_path, small_strips, stored_type, dtype, transposed):
    values = np.random.RandomState(0).normal(size=(75, 41)).astype(stored_type)
    view = stored(tmp_path, values)
    expected = (values.T if transposed else values).astype(dtype)
    parameter = lazy_parameter(expected.shape, dtype)
    assign(parameter, view.T if transposed else view)
    assert to_array(parameter).tobytes() == expected.tobytes()


def test_a_digest_is_of_evenly_spaced_values(tmp_path, small_strips):
    values = np.random.RandomState(0).normal(size=(175, 141)).astype(BF16)
    sample = values.T.ravel()[:: values.size // 1021 + 1].astype(np.float32)
    assert sample_digest(stored(tmp_path, values).T) == hashlib.sha256(sample.tobytes()).digest()


def test_same_values_sees_the_last_one(tmp_path, small_strips):
    values = np.random.RandomState(0).normal(size=(75, 41)).astype(BF16)
    view = stored(tmp_path, values)
    assert same_values(view.T, values.T.copy())
    values[-1, -1] += 1
    assert not same_values(view, values)


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's counters")
@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_matrix_costs_only_its_own_memory(tmp_path, transposed):
    view = stored(tmp_path, np.ones((100_000, 1024), BF16))
    view = view.T if transposed else view
    parameter = lazy_parameter(view.shape, "bfloat16")
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    before = peak_bytes()
    sample_digest(view)
    assign(parameter, view)
    assert peak_bytes() - before < 1.15 * view.nbytes


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:20], lambda data: b"", bytes.swapcase])
def test_a_damaged_file_is_refused(tmp_path, damage):
    path = tmp_path / "model.safetensors"
    write_weights(path, {"a": np.ones(3, np.float32)})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match="Cannot read the weights"):
        list(read_weights([path]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_peeking_makes_no_copy_and_cannot_write(dtype):
    tensor = paddle.ones([2, 3], dtype)
    array = tensors.peek(tensor)
    assert array.ctypes.data == tensor.data_ptr() != tensors.to_array(tensor).ctypes.data
    assert not array.flags.writeable
