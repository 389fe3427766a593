import pytest

from tests.references import adapter_cases as cases


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """The folder of each tiny model."""
    return {kind: write(tmp_path_factory.mktemp(kind) / "tiny") for kind, write in cases.MODELS.items()}
