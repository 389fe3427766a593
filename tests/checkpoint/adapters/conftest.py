from tests.adapters.conftest import bases

__all__ = ["bases"]
