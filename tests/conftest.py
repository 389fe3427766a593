import os

import pytest

from tests import tiny


def pytest_collection_modifyitems(items):
    if marked := [item for item in items if item.get_closest_marker("cuda")]:
        from paddle_trainers.framework import paddle

        if not (paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count()):
            for item in marked:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def fresh_notices():
    """A notice is given once a process, and each test stands for one."""
    from paddle_trainers import console

    console._noticed.clear()


@pytest.fixture(scope="session")
def gpu():
    """Runs work on simulated GPUs. Where they cannot be built the test is skipped, unless they are required."""
    from paddle_trainers.kernels.build import BuildError
    from tests.simulated_device.client import SimulatedGpu

    try:
        device = SimulatedGpu()
    except BuildError as error:
        if os.environ.get("REQUIRE_SIMULATED_DEVICE"):
            raise
        pytest.skip(f"there is no simulated device here: {error}")
    yield device
    device.close()


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny_llama"))


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """11 training rows, 5 dev rows and 3 test rows."""
    return tiny.write_data(tmp_path_factory.mktemp("tiny_data"))


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """The folder of a tiny model of each kind that takes adapters."""
    from tests.references import adapter_cases

    return {kind: write(tmp_path_factory.mktemp(kind) / "tiny") for kind, write in adapter_cases.MODELS.items()}


@pytest.fixture
def job(tiny_llama, tiny_data, tmp_path):
    """The settings of a small run: two epochs of three steps, the last of each short."""
    return {
        "model_name_or_path": tiny_llama,
        "dataset_name_or_path": tiny_data,
        "output_dir": tmp_path / "run",
        "do_train": True,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 3e-3,
        "logging_steps": 1,
        "tgt_length": 8,
        "threads": 1,
        "report_to": "none",
    }
