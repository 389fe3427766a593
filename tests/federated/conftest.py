import pytest

from paddle_trainers.federated.vocabulary import Vocabulary
from tests.federated import support


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return support.write_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def still_bert(tmp_path_factory):
    """The same weights, with no dropout."""
    return support.write_model(tmp_path_factory.mktemp("still_bert"), dropout=0.0)


@pytest.fixture(scope="session")
def vocabulary(bert):
    return Vocabulary.of(str(bert))


@pytest.fixture(scope="session")
def shared_settings(bert, tmp_path_factory):
    """Each client has 11 rows, so a round of 2 steps ends in mid-epoch or with a short step."""
    return {
        "model_name_or_path": str(bert),
        "clients": support.write_clients(tmp_path_factory.mktemp("clients")),
        "assign_rounds": 3,
        "assign_steps": 2,
        "assign_clusters": 2,
        "rounds": 3,
        "local_steps": 2,
        "neighbours": 2,
        "num_contrast": 8,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 2,
        "learning_rate": 1e-2,
        "threads": 1,
        "seed": 1,
    }


@pytest.fixture
def settings(shared_settings, tmp_path):
    return {**shared_settings, "output_dir": str(tmp_path / "run")}


@pytest.fixture(scope="session")
def whole(shared_settings, tmp_path_factory):
    """An unbroken ATC run."""
    return support.federate(shared_settings, output_dir=str(tmp_path_factory.mktemp("whole") / "run"))
